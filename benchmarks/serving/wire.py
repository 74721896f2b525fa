"""Times gemmserve over HTTP beside other servers: each on one core, and wrk on another."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import orjson
import typer
from numpy.typing import NDArray

from benchmarks.harness import saved
from benchmarks.harness.server import CLIENT_CORE, HOST, SERVER_CORE, server
from benchmarks.harness.timing import time_interleaved
from benchmarks.peers.servers import Servers
from benchmarks.serving.wrk import Target
from gemmserve import Client, Tensor
from gemmserve.engine.compile.operator import tensor_fields
from gemmserve.engine.ops.gemm import Gemm
from gemmserve.kernels.cpu import processor_name
from gemmserve.service.wire import media, safetensors

Figures = dict[str, dict[str, float]]
RNG = np.random.default_rng(0)


def floats(*shape: int) -> NDArray[np.float32]:
    return RNG.standard_normal(shape, np.float32)


def with_weights(servers: Servers, weights: Any, *flags: str) -> str:
    ours = servers.enter_context(server("--threads=1", *flags, core=SERVER_CORE))
    ours.client.weights.put("w", weights)
    return f"{HOST}:{ours.port}"


def binary_target(address: str, **fields: Any) -> Target:
    body = b"".join(safetensors.encode_request(fields, tensor_fields(Gemm)))
    return Target(
        f"http://{address}/gemm",
        body,
        lambda answer: safetensors.decode_results(answer)["output"].data,
        {"Content-Type": media.SAFETENSORS},
    )


def as_json(fields: object) -> bytes:
    return orjson.dumps(fields, option=orjson.OPT_SERIALIZE_NUMPY)


def compare(
    targets: dict[str, Target], expected: NDArray[Any], connections: int, rounds: int
) -> Figures:
    """Contenders take turns, and each keeps its best."""
    turns: dict[str, list[tuple[float, float]]] = {name: [] for name in targets}
    for target in targets.values():
        target.check(expected)
    for _ in range(rounds):
        for name, target in targets.items():
            turns[name].append((target.load(connections, 1)[0], target.load(1, 1)[1]))
    return {
        name: {"per_second": max(t[0] for t in each), "alone_us": min(t[1] for t in each)}
        for name, each in turns.items()
    }


def binary(servers: Servers, rounds: int) -> Figures:
    """1×1024×1024 float32, binary, 8 connections"""
    a, w = floats(1, 1024), floats(1024, 1024)

    def tail(answer: bytes) -> NDArray[np.float32]:
        return np.frombuffer(answer[-a.nbytes :], np.float32)

    targets = {
        "gemmserve": binary_target(with_weights(servers, w), a=a, b="w"),
        "bare ASGI": Target(f"http://{servers.app('bare', w)}/", a.tobytes(), tail),
    }
    if servers.peers:
        described = {"name": "a", "datatype": "FP32", "shape": a.shape}
        inputs = [described | {"parameters": {"binary_data_size": a.nbytes}}]
        outputs = [{"name": "output", "parameters": {"binary_data": True}}]
        head = as_json({"inputs": inputs, "outputs": outputs})
        url = f"http://{servers.triton(w)}/v2/models/gemm/infer"
        headers = {"Content-Type": media.BINARY, "Inference-Header-Content-Length": str(len(head))}
        targets["Triton"] = Target(url, head + a.tobytes(), tail, headers)
    return compare(targets, a @ w, 8, rounds)


def text(servers: Servers, rounds: int) -> Figures:
    """128×384×1536 float32, JSON, 8 connections"""
    a, w = floats(128, 384), floats(384, 1536)
    targets = {
        "gemmserve": Target(
            f"http://{with_weights(servers, w)}/gemm",
            as_json({"a": a, "b": "w"}),
            lambda answer: orjson.loads(answer)["output"]["data"],
        ),
        "FastAPI with lists": Target(
            f"http://{servers.app('lists', w)}/", as_json({"a": a}), lambda t: orjson.loads(t)["a"]
        ),
    }
    if servers.peers:
        inputs = [{"name": "a", "datatype": "FP32", "shape": a.shape, "data": a.ravel()}]
        targets["MLServer"] = Target(
            f"http://{servers.mlserver(w)}/v2/models/gemm/infer",
            as_json({"inputs": inputs}),
            lambda answer: orjson.loads(answer)["outputs"][0]["data"],
        )
    return compare(targets, a @ w, 8, rounds)


def batching(servers: Servers, rounds: int) -> Figures:
    """1×4096×4096 int8, binary, 64 connections"""
    a = RNG.integers(0, 256, (1, 4096), np.uint8)
    w = np.rint(floats(4096, 4096) * 30).clip(-127, 127).astype(np.int8)
    targets = {
        name: binary_target(with_weights(servers, Tensor(w), *flags), a=a, b="w")
        for name, flags in (("gemmserve", []), ("without batching", ["--max-batch=1"]))
    }
    return compare(targets, (a.astype(float) @ w).astype(np.int32), 64, rounds)


def client(servers: Servers, rounds: int) -> Figures:
    """1×64×64 float32 from Python, one call after another"""
    return from_python(servers, floats(1, 64), floats(64, 64), rounds)


def large(servers: Servers, rounds: int) -> Figures:
    """16384×64×64 float32 from Python, 4 MiB each way"""
    return from_python(servers, floats(16384, 64), floats(64, 64), rounds)


def from_python(servers: Servers, a: NDArray[Any], w: NDArray[Any], rounds: int) -> Figures:
    ours = servers.enter_context(Client(with_weights(servers, w)))
    calls: dict[str, Callable[[], Any]] = {"gemmserve": lambda: ours.gemm(a, "w").data}
    if servers.peers:
        import tritonclient.http as triton

        theirs = triton.InferenceServerClient(servers.triton(w))

        def call_triton() -> Any:
            tensor = triton.InferInput("a", a.shape, "FP32")
            tensor.set_data_from_numpy(a)
            return theirs.infer("gemm", [tensor]).as_numpy("output")

        calls["tritonclient and Triton"] = call_triton
    for call in calls.values():
        np.testing.assert_allclose(call(), a @ w, atol=1e-3)
    seconds = time_interleaved(calls, 10 * rounds, threads=1)
    return {name: {"per_second": 1 / one, "alone_us": one * 1e6} for name, one in seconds.items()}


CASES = {case.__name__: case for case in (binary, text, batching, client, large)}


def wire(
    cases: Annotated[list[str] | None, typer.Argument(help=", ".join(CASES))] = None,
    peers: Annotated[
        Path | None, typer.Option(help="A venv with nvidia-pytriton and mlserver.")
    ] = None,
    rounds: int = 3,
    json: Annotated[Path | None, typer.Option(help="Save every figure.")] = None,
) -> None:
    """Requests a second, beside other servers."""
    os.sched_setaffinity(0, {CLIENT_CORE})
    results = []
    for case in (CASES[name] for name in cases or CASES):
        with Servers(peers) as servers:
            figures = case(servers, rounds)
        results.append({"case": case.__doc__, "servers": figures})
        print(f"\n{case.__doc__}\n{'':26}{'requests/s':>11}{'alone, µs':>11}{'our ratio':>11}")
        for name, each in figures.items():
            ratio = figures["gemmserve"]["per_second"] / each["per_second"]
            print(f"{name:26}{each['per_second']:11.0f}{each['alone_us']:11.0f}{ratio:11.2f}")
    if json:
        saved.write(json, {"processor": processor_name()}, results)
