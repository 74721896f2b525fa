"""Ten times the work that a server can do, and the bodies that are hardest to decode."""

from __future__ import annotations

import asyncio
import os
import resource
import socket
import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing import Pipe, Process
from multiprocessing.connection import Connection
from typing import Annotated
from urllib.parse import urlsplit

import numpy as np
import typer
import uvloop

from benchmarks.endurance.harness import (
    MIB,
    Line,
    binary_request,
    http_request,
    memory,
    server,
)
from gemmserve.service.wire import media
from tests.serving import Served

_CLIENTS = 64  # enough to reach the peak
_SETTLING = 1.0  # seconds of each load that are not counted
# M, K and N of an int8 product, and whether requests arrive by the clock or from waiting clients.
_LOADS = {
    "long": (256, 1024, 4096, True),
    "medium": (32, 1024, 2048, False),
    "large-body": (1024, 1024, 256, False),
    "tiny": (1, 64, 64, False),
}


def overload(
    loads: Annotated[list[str] | None, typer.Argument()] = None, seconds: float = 5
) -> None:
    """Useful throughput, refusals, memory and health at ten times capacity, on one core."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    server_core, client_core = sorted(os.sched_getaffinity(0))[:2]
    for name in loads or _LOADS:
        m, k, n, by_clock = _LOADS[name]
        os.sched_setaffinity(0, [server_core])
        with server() as served:
            os.sched_setaffinity(0, [client_core])
            served.client.weights.put("w", np.ones((k, n), np.int8))
            request = binary_request("gemm", {"a": np.ones((m, k), np.uint8), "b": "w", "top_k": 1})
            peak = uvloop.run(_load(served, request, _CLIENTS, None, seconds))[200] / seconds
            with _probing(served) as health:
                clients, rate = (0, 10 * peak) if by_clock else (10 * _CLIENTS, None)
                answers = uvloop.run(_load(served, request, clients, rate, seconds))
            useful = answers[200] / seconds
            print(
                f"{name}: peak {peak:.0f}/s; overloaded {useful:.0f}/s ({useful / peak:.0%}), "
                f"{answers[503] / seconds:.0f} refusals/s; health median "
                f"{statistics.median(health):.0f} ms, worst {max(health):.0f} ms; "
                f"peak memory {memory(served, 'VmHWM'):.0f} MiB"
            )
            if answers.keys() - {200, 503}:
                raise SystemExit(f"unexpected answers: {answers}")


async def _load(
    served: Served, request: bytes, clients: int, rate: float | None, seconds: float
) -> Counter[int]:
    """Nobody heeds Retry-After. Each client asks again at once, and others arrive at a `rate`."""
    answers: Counter[int] = Counter()
    start = time.perf_counter()
    lines: list[Line] = []
    idle: list[Line] = []

    async def connect() -> Line:
        lines.append(line := await Line.to(served))
        return line

    async def ask(line: Line) -> None:
        status, answer = await line.ask(request)
        if time.perf_counter() > start + _SETTLING:
            answers[status if status != 503 or b"retry-after" in answer else -503] += 1

    async def keep_asking() -> None:
        line = await connect()
        while not line.transport.is_closing():
            await ask(line)

    async def ask_once() -> None:
        await ask(line := idle.pop() if idle else await connect())
        idle.append(line)

    tasks = [asyncio.create_task(keep_asking()) for _ in range(clients)]
    while (now := time.perf_counter() - start) < _SETTLING + seconds:
        while rate and len(tasks) < now * rate:
            tasks.append(asyncio.create_task(ask_once()))
        await asyncio.sleep(0.002)
    for task in tasks:
        task.cancel()
    for line in lines:
        line.transport.abort()
    await asyncio.sleep(0.3)  # for the server to drop their work
    return answers


def _filled(start: bytes, item: bytes, end: bytes, size: int = 32 * MIB) -> bytes:
    return start + item * ((size - len(start) - len(end)) // len(item)) + end


def _json(item: bytes, last: bytes = b"") -> bytes:
    body = _filled(b'{"input":[', item + b",", (last or item) + b"]}")
    return http_request("POST /requantize/validate", body)


def _header(item: bytes) -> bytes:
    text = _filled(b'{"a":[', item + b",", b"0]}", 32 * MIB - 8)
    return http_request("POST /gemm", len(text).to_bytes(8, "little") + text, media.SAFETENSORS)


def _form(item: bytes) -> bytes:
    start = b'--xy\r\nContent-Disposition: form-data; name="a"; filename="a.npy"\r\n\r\n'
    body = _filled(start, item, b"\r\n--xy--\r\n", 256 * MIB)
    return http_request("POST /gemm", body, f"{media.MULTIPART}; boundary=xy")


_BODIES: dict[str, Callable[[], bytes]] = {
    "json-floats": lambda: _json(b"-0.12345678"),
    "json-digits": lambda: _json(b"0"),
    "json-rows": lambda: _json(b"[0]"),
    "json-nans": lambda: _json(b"NaN"),
    "json-one-nan": lambda: _json(b"0", b"NaN"),
    "header-lists": lambda: _header(b"[]"),
    "header-strings": lambda: _header(b'"ab"'),
    "form": lambda: _form(b"\0"),
    "form-near-boundaries": lambda: _form(b"\r\n--xyz"),
}


def parsing(bodies: Annotated[list[str] | None, typer.Argument()] = None) -> None:
    """Health and memory while the largest bodies are decoded."""
    for name in bodies or _BODIES:
        request = _BODIES[name]()
        with server() as served, _probing(served) as health:
            before, start = memory(served), time.perf_counter()
            status = uvloop.run(_ask(served, request))
            seconds, grown = time.perf_counter() - start, memory(served, "VmHWM") - before
        print(
            f"{name}: {status} after {seconds:.2f} s; health worst {max(health):.0f} ms; "
            f"{grown:.0f} MiB more, {grown * MIB / len(request):.1f} times the body"
        )
        if not 200 <= status < 500:
            raise SystemExit(1)


async def _ask(served: Served, request: bytes) -> int:
    line = await Line.to(served)
    status, _ = await line.ask(request)
    line.transport.abort()
    return status


@contextmanager
def _probing(served: Served) -> Iterator[list[float]]:
    """Afterwards, the milliseconds of each probe. They come from a process of their own."""
    milliseconds: list[float] = []
    (ours, theirs), port = Pipe(), urlsplit(served.url).port
    prober = Process(target=_probe, args=[port, theirs], daemon=True)
    prober.start()
    ours.recv()
    yield milliseconds
    ours.send("stop")
    milliseconds += ours.recv()
    prober.join()


def _probe(port: int, pipe: Connection) -> None:
    """Each on a new connection, as an orchestrator's are."""

    def once() -> float:
        start = time.perf_counter()
        with socket.create_connection(("127.0.0.1", port), timeout=60) as connection:
            connection.sendall(http_request("GET /health/ready"))
            assert connection.recv(4096).startswith(b"HTTP/1.1 200")
        return (time.perf_counter() - start) * 1000

    pipe.send(once())
    milliseconds = [once()]
    while not pipe.poll(0.05):
        milliseconds.append(once())
    pipe.send(milliseconds)
