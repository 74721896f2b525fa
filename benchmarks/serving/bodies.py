"""The bodies that are hardest to decode, and more large ones than the budget holds."""

from __future__ import annotations

import asyncio
import time
from collections import Counter
from collections.abc import Callable
from typing import Annotated

import numpy as np
import typer
import uvloop

from benchmarks.harness.server import Server, server
from benchmarks.serving.probes import probing
from benchmarks.serving.raw_http import MIB, Connection, binary_request, form_request, http_request
from gemmserve.service.wire import media, npy

_BUDGET = 512  # MiB
_LULL = 5  # seconds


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
    "json-strings": lambda: _json(b'"ab"'),
    "json-objects": lambda: _json(b"{}"),
    "json-nulls": lambda: _json(b"null"),
    "json-quoted-nans": lambda: _json(b'"NaN"'),
    "json-escapes": lambda: http_request("POST /gemm", _filled(b'{"a":"', b"\\n", b'"}')),
    "json-brackets": lambda: http_request("POST /gemm", _filled(b'{"a":', b"[", b"}")),
    "header-lists": lambda: _header(b"[]"),
    "header-strings": lambda: _header(b'"ab"'),
    "form": lambda: _form(b"\0"),
    "form-near-boundaries": lambda: _form(b"\r\n--xyz"),
    "upload": lambda: http_request(
        "PUT /weights/w", b"".join(npy.encode(np.ones(1024 * MIB, np.int8))), media.NPY
    ),
}


def parsing(bodies: Annotated[list[str] | None, typer.Argument()] = None) -> None:
    """Health and memory while the largest bodies are decoded."""
    for name in bodies or _BODIES:
        request = _BODIES[name]()
        with server() as served, probing(served) as health:
            before, start = served.memory(), time.perf_counter()
            [status] = uvloop.run(_flood(served, request, clients=1, each=1))
            seconds, grown = time.perf_counter() - start, served.memory("VmHWM") - before
        worst = max(health)
        print(
            f"{name}: {status} after {seconds:.2f} s; health worst {worst:.0f} ms; "
            f"{grown:.0f} MiB more, {grown * MIB / len(request):.1f} times the body"
        )
        if not 200 <= status < 500:
            raise SystemExit(1)


def _gemm(rows: int, columns: int, value: float = 1, **fields: object) -> bytes:
    return binary_request("gemm", {"a": np.full((rows, columns), value, np.float32), **fields})


def _file(dtype: str) -> bytes:
    return b"".join(npy.encode(np.ones((1 << 18, 64), dtype)))


_FLOODS: dict[str, Callable[[], bytes]] = {
    "binary": lambda: _gemm(1 << 17, 64, b="narrow"),
    "results": lambda: _gemm(1024, 64, b="wide"),
    "misfits": lambda: _gemm(1 << 17, 65, b="narrow"),
    "nans": lambda: _gemm(1 << 17, 64, np.nan, b="int8"),
    "halves": lambda: form_request("POST /gemm", {"a": _file("f2"), "b": b"narrow"}),
    "json": lambda: http_request(
        "POST /gemm",
        _filled(
            b'{"b":"narrow","a":[', b"[%s0]," % (b"0," * 63), b"[%s0]]}" % (b"0," * 63), 8 * MIB
        ),
    ),
    "uploads": lambda: http_request("PUT /weights/w?quantize=int8", _file("f2"), media.NPY),
}


def flood(floods: Annotated[list[str] | None, typer.Argument()] = None) -> None:
    """Memory when 32 clients each send or ask for 32 MiB at once, with a budget of 512 MiB."""
    for name in floods or _FLOODS:
        with server(f"--max-in-flight-size={_BUDGET}MiB") as served:
            served.client.weights.put("narrow", np.ones((64, 1), np.float32))
            served.client.weights.put("int8", np.ones((64, 1), np.float32), quantize="int8")
            served.client.weights.put("wide", np.ones((64, 8192), np.float32))
            before = served.reset_peak_memory()
            statuses = uvloop.run(_flood(served, _FLOODS[name](), clients=32, each=2))
            peak, after = served.memory("VmHWM") - before, served.memory() - before
            time.sleep(_LULL)
            later = served.memory() - before
        print(
            f"{name}: {dict(statuses)}; {peak:.0f} MiB more at the peak, {after:.0f} after, "
            f"{later:.0f} after {_LULL} s"
        )
        if statuses.keys() - {200, 422, 503}:
            raise SystemExit(1)


async def _flood(served: Server, request: bytes, clients: int, each: int) -> Counter[int]:
    statuses = Counter[int]()

    async def send() -> None:
        connection = Connection(served)
        for _ in range(each):
            statuses[(await connection.ask(request)).status] += 1
        connection.close()

    await asyncio.gather(*(send() for _ in range(clients)))
    return statuses
