"""Times gemmserve over gRPC beside bare grpcio servers: each on one core, the client on another."""

from __future__ import annotations

import asyncio
import os
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import numpy as np
import typer
from numpy.typing import NDArray

from benchmarks.harness.server import CLIENT_CORE, HOST, SERVER_CORE, free_port, running, server

_METHOD = "/inference.GRPCInferenceService/ModelInfer"


def over_grpc(
    width: Annotated[int, typer.Option(help="The product is 1 × width × width.")] = 1024,
    clients: Annotated[int, typer.Option(help="Requests in progress at once.")] = 8,
    rounds: int = 5,
    seconds: Annotated[float, typer.Option(help="For each turn of each server.")] = 1,
) -> None:
    """Small gRPC requests a second, beside bare grpcio servers that do the same product."""
    import uvloop

    os.sched_setaffinity(0, {CLIENT_CORE})
    random = np.random.default_rng(0)
    a, w = (random.standard_normal(shape, np.float32) for shape in ((1, width), (width, width)))
    with ExitStack() as stack:
        port = free_port()
        ours = stack.enter_context(server("--threads=1", f"--grpc-port={port}", core=SERVER_CORE))
        ours.client.models.put("product", _model(w))
        servers = {"gemmserve": (port, ours.pid)}
        np.save(file := Path(stack.enter_context(tempfile.TemporaryDirectory()), "w.npy"), w)
        for style in ("asyncio", "threads"):
            port, ready = free_port(), free_port()
            command = [sys.executable, "-m", "benchmarks.peers.bare_grpc", file, style, port, ready]
            pid = stack.enter_context(running([*map(str, command)], ready, "/", SERVER_CORE))
            servers[f"bare grpcio, {style}"] = port, pid
        turns = [
            {
                name: uvloop.run(_load(*at, a, a @ w, clients, seconds))
                for name, at in servers.items()
            }
            for _ in range(rounds)
        ]
    print("| Server | Requests a second | Its CPU time a request, µs | Our ratio |")
    for name in servers:
        rate, cost = (statistics.median(turn[name][i] for turn in turns) for i in (0, 1))
        ratio = statistics.median(turn["gemmserve"][0] / turn[name][0] for turn in turns)
        print(f"| {name} | {rate:,.0f} | {cost * 1e6:.0f} | {ratio:.2f}× |")


def _model(weights: NDArray[np.float32]) -> bytes:
    from onnx import numpy_helper, parser

    rows = f"float[N, {len(weights)}]"
    text = (
        f'<ir_version: 9, opset_import: ["": 17]> g ({rows} x) => ({rows} y) {{y = MatMul(x, w)}}'
    )
    model = parser.parse_model(text)
    model.graph.initializer.append(numpy_helper.from_array(weights, "w"))
    return bytes(model.SerializeToString())


async def _load(
    port: int,
    pid: int,
    a: NDArray[np.float32],
    y: NDArray[np.float32],
    clients: int,
    seconds: float,
) -> tuple[float, float]:
    """Requests a second, and the server's processor seconds for each. Every answer is checked."""
    import grpc
    from tritonclient.grpc.service_pb2 import ModelInferRequest, ModelInferResponse

    described = {"name": "x", "datatype": "FP32", "shape": a.shape}
    request = ModelInferRequest(
        model_name="product", inputs=[described], raw_input_contents=[a.tobytes()]
    ).SerializeToString()
    async with grpc.aio.insecure_channel(f"{HOST}:{port}", [("grpc.enable_http_proxy", 0)]) as to:
        infer = to.unary_unary(_METHOD)
        first = await infer(request, wait_for_ready=True)
        [product] = ModelInferResponse.FromString(first).raw_output_contents
        np.testing.assert_allclose(np.frombuffer(product, np.float32), y[0], atol=1e-3)

        async def keep_asking(end: float) -> int:
            count = 0
            while time.perf_counter() < end:
                assert await infer(request) == first
                count += 1
            return count

        clock = ~pid << 3 | 2  # Linux's, for the time that this process has run
        start, used = time.perf_counter(), time.clock_gettime(clock)
        count = sum(await asyncio.gather(*(keep_asking(start + seconds) for _ in range(clients))))
        return count / (time.perf_counter() - start), (time.clock_gettime(clock) - used) / count
