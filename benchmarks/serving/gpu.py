"""What a server sustains on a GPU, beside `Engine`: python -m benchmarks.serving.gpu

The models have seeded weights. Clients run in other processes, send requests that were encoded
beforehand, and wait for each answer. Each must hold the CPU's logits, or one of its vectors.
"""

from __future__ import annotations

import argparse
import multiprocessing
import os
import re
import socket
import tempfile
import time
from base64 import b64encode
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import BinaryIO, NamedTuple

import grpc
import httpx2
import numpy as np
import orjson

from benchmarks.harness import seeded
from benchmarks.harness.server import HOST, Server, free_port, server
from benchmarks.serving.raw_http import http_request
from gemmserve import Engine
from gemmserve.kernels.buffers import Array
from gemmserve.kernels.host import default_threads
from gemmserve.service.client import calls
from gemmserve.service.wire import media

_RESNET, _BERT = "resnet50", "BERT-base"
_PROCESSES, _WARMING = 8, 2.0  # of clients; seconds
_PASSAGE_WORDS = 10, 110
_COLUMNS = "Case | Clients | Servers | Items/s | Engine | Over it | Engine ×3 | Event loop | On GPU"

Call = Callable[[], object]


class Case(NamedTuple):
    model: str
    items: int  # in a request
    transport: str
    clients: int
    servers: int = 1

    def __str__(self) -> str:
        return f"{self.model} × {self.items}, {self.transport} | {self.clients} | {self.servers}"


CASES = [
    *(Case(_RESNET, 64, transport, 8) for transport in ("HTTP", "gRPC")),
    *(Case(_RESNET, 1, transport, 64) for transport in ("HTTP", "gRPC")),
    Case(_BERT, 32, "HTTP", 8),
    *(Case(_RESNET, 1, transport, 64, servers=3) for transport in ("HTTP", "gRPC")),
]


class Request(NamedTuple):
    data: bytes
    expected: bytes  # somewhere in the answer


def inputs_for(case: Case) -> list[Array] | list[list[str]]:
    """Of each request. Passages differ in length, so few runs have a size that came before."""
    rng = np.random.default_rng(0)
    if case.model == _RESNET:
        return [rng.integers(0, 256, (case.items, 224, 224, 3), np.uint8)]
    words, lengths = np.array(seeded.WORDS), rng.integers(*_PASSAGE_WORDS, (400, case.items))
    return [[" ".join(rng.choice(words, length)) for length in row] for row in lengths]


def compute(engine: Engine, data: Array | list[str], device: str) -> Array:
    if isinstance(data, list):
        return engine.embed(_BERT, data, device=device)
    return engine.infer(_RESNET, {seeded.PIXELS: data}, device=device)[seeded.LOGITS].data


def encode(engine: Engine, data: Array | list[str], transport: str) -> Request:
    if isinstance(data, list):  # only the shortest is checked, to spare the CPU
        body = orjson.dumps({"model": _BERT, "input": data, "encoding_format": "base64"})
        vector = compute(engine, [min(data, key=len)], "cpu").tobytes()
        return Request(http_request("POST /v1/embeddings", body), b64encode(vector))
    logits = compute(engine, data, "cpu").tobytes()
    if transport == "HTTP":
        call = calls.run("infer", {"model": _RESNET, "inputs": {seeded.PIXELS: data}})
        body = b"".join(call.body)
        return Request(http_request(f"POST {call.path}", body, media.SAFETENSORS), logits)
    from tritonclient.grpc.service_pb2 import ModelInferRequest

    tensor = {"name": seeded.PIXELS, "datatype": "UINT8", "shape": data.shape}
    message = ModelInferRequest(
        model_name=_RESNET, inputs=[tensor], raw_input_contents=[data.tobytes()]
    )
    return Request(message.SerializeToString(), logits)


def sustain(callers: Sequence[Call], start: float, seconds: float) -> float:
    """Calls a second from `start` on, by a clock that processes share. Each caller has a thread."""

    def count(call: Call) -> int:
        done = 0
        while time.monotonic() < start + seconds:
            call()
            done += start <= time.monotonic() < start + seconds
        return done

    with ThreadPoolExecutor(len(callers)) as threads:
        return sum(threads.map(count, callers)) / seconds


def exchange(connection: socket.socket, reader: BinaryIO, request: bytes) -> bytes:
    """The body of the answer. http.client would take as long as the server."""
    connection.sendall(request)
    head = dict(line.partition(b":")[::2] for line in iter(lambda: reader.readline().strip(), b""))
    return reader.read(int(head[b"content-length"]))


def connect(stack: ExitStack, transport: str, port: int, requests: Sequence[Request]) -> Call:
    """A client with a connection of its own."""
    if transport == "gRPC":
        options = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0)]
        channel = stack.enter_context(grpc.insecure_channel(f"{HOST}:{port}", options))
        send = channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")
    else:
        connection = stack.enter_context(socket.create_connection((HOST, port)))
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        send = partial(exchange, connection, stack.enter_context(connection.makefile("rb")))
    turns = cycle(requests)

    def ask() -> None:
        data, expected = next(turns)
        answer = send(data)
        if not (answer.endswith(expected) or expected in answer):
            raise RuntimeError(f"a wrong answer: {answer[:300]!r}")

    return ask


def run_clients(
    transport: str, ports: list[int], requests: list[Request], start: float, seconds: float
) -> float:
    with ExitStack() as stack:
        return sustain([connect(stack, transport, p, requests) for p in ports], start, seconds)


def loop_seconds(started: Server) -> float:
    """The processor time of its main thread."""
    fields = Path(f"/proc/{started.pid}/task/{started.pid}/stat").read_text().rpartition(")")[2]
    return sum(map(int, fields.split()[11:13])) / os.sysconf("SC_CLK_TCK")


def answered(servers: list[tuple[Server, int]]) -> Counter[str]:
    """Their requests so far, by device."""
    counts: Counter[str] = Counter()
    for started, _ in servers:
        text = httpx2.get(f"{started.url}/metrics", trust_env=False).text
        for device, count in re.findall(r'gemmserve_requests_total.*device="(.+?)".* (.+)', text):
            counts[device] += int(float(count))
    return counts


def in_process(engine: Engine, case: Case, threads: int, seconds: float) -> float:
    """Items a second. Single images are sent as batches of 64."""
    case = case._replace(items=64) if case.items == 1 else case
    turns = cycle([partial(compute, engine, data, "opencl:0") for data in inputs_for(case)])
    next(turns)()
    start = time.monotonic() + _WARMING / 4
    return case.items * sustain([lambda: next(turns)()] * threads, start, seconds / 2)


def served(
    pool: Executor, servers: list[tuple[Server, int]], case: Case, requests: list[Request], s: float
) -> tuple[float, float]:
    """Items a second over `s` seconds, and how busy the first server's event loop was."""
    ports = [started.port if case.transport == "HTTP" else other for started, other in servers]
    each = [ports[client % case.servers] for client in range(case.clients)]
    shares = [
        (each[first::_PROCESSES], requests[first::_PROCESSES] or requests)
        for first in range(_PROCESSES)
    ]
    start = time.monotonic() + _WARMING
    rates = [pool.submit(run_clients, case.transport, *share, start, s) for share in shares]
    time.sleep(_WARMING)
    before = loop_seconds(servers[0][0])
    rate = case.items * sum(rate.result() for rate in rates)
    return rate, (loop_seconds(servers[0][0]) - before) / s


def store_models(engine: Engine) -> None:
    with tempfile.TemporaryDirectory() as folder:
        if _RESNET not in (stored := engine.models.list()):
            seeded.write_resnet50(file := Path(folder, "resnet50.onnx"))
            engine.models.put(_RESNET, file)
        if _BERT not in stored:
            (bert := Path(folder, _BERT)).mkdir()
            seeded.write_bert(bert, _BERT)
            engine.models.put(_BERT, bert, precision="int8")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.serving.gpu", description=__doc__)
    parser.add_argument("only", nargs="?", default="", help="a regular expression that picks cases")
    parser.add_argument("--seconds", type=float, default=3.0, help="for each case")
    parser.add_argument("--store", default="build/gpu-store", help="has or gets the models")
    parser.add_argument("--devices", choices=("auto", "cpu,opencl"), default="auto")
    options = parser.parse_args()
    cases = [case for case in CASES if re.search(options.only, str(case))]
    with ExitStack() as stack:
        spawning = multiprocessing.get_context("spawn")  # neither gRPC nor a driver survives a fork
        pool = stack.enter_context(ProcessPoolExecutor(_PROCESSES, spawning))
        pool.map(time.sleep, [1] * _PROCESSES)  # which starts them all
        engine = stack.enter_context(Engine(devices=options.devices, store=options.store))
        store_models(engine)

        def start(among: int) -> tuple[Server, int]:
            flags = [f"--devices={options.devices}", f"--preload={_BERT}"]
            flags += [f"--grpc-port={(port := free_port())}"]
            flags += [f"--threads={max(default_threads() // among, 1)}"]
            started = stack.enter_context(server(*flags, store=options.store))
            started.client.embed(_BERT, "this waits for the GPU to start", device="opencl:0")
            return started, port

        with ThreadPoolExecutor() as threads:
            starting = {n: threads.map(start, [n] * n) for n in {case.servers for case in cases}}
        groups = {count: list(servers) for count, servers in starting.items()}
        print(engine.devices()["devices"][1]["name"], f"\n| {_COLUMNS} |")
        own: dict[str, list[float]] = {}
        for case in cases:
            if case.model not in own:
                own[case.model] = [in_process(engine, case, n, options.seconds) for n in (1, 3)]
            requests = [encode(engine, data, case.transport) for data in inputs_for(case)]
            servers = groups[case.servers]
            if case.items == 1:  # a first pass, in which servers compile for each size of batch
                served(pool, servers, case, requests, 1.0)
            before = answered(servers)
            rate, busy = served(pool, servers, case, requests, options.seconds)
            counts = answered(servers) - before
            alone, together = own[case.model]
            cells = f"{rate:,.0f} | {alone:,.0f} | {rate / alone:.2f}× | {together:,.0f}"
            shares = f"{busy:.0%} | {counts['opencl:0'] / counts.total():.0%}"
            print(f"| {case} | {cells} | {shares} |", flush=True)


if __name__ == "__main__":
    main()
