"""A server to try out, and a client that costs far less than it does."""

from __future__ import annotations

import asyncio
import re
import socket
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import partial
from multiprocessing import Pipe, Process
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, cast
from urllib.parse import urlsplit

from gemmserve.engine.compile.operator import tensor_fields
from gemmserve.engine.ops import find_operator
from gemmserve.service.wire import media, safetensors
from tests.serving import Served, server_process

MIB = 1 << 20
_LENGTH = re.compile(rb"content-length: (\d+)")


@contextmanager
def scratch_store(within: Path | None = None) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(dir=within) as folder:
        yield Path(folder, "store")


@contextmanager
def server(*flags: str) -> Iterator[Served]:
    with scratch_store() as store, server_process(store, "--devices=cpu", *flags) as served:
        yield served


def pid_of(served: Served) -> int:
    assert served.process
    return served.process.pid


def memory(served: Served, measure: str = "VmRSS") -> float:
    """Resident MiB now, or with `VmHWM` at the peak."""
    status = Path(f"/proc/{pid_of(served)}/status").read_text()
    return int(status.partition(f"{measure}:")[2].split()[0]) / 1024


def forget_peak(served: Served) -> float:
    """Returns the resident MiB, from which the peak starts again."""
    Path(f"/proc/{pid_of(served)}/clear_refs").write_text("5")
    return memory(served)


def http_request(line: str, body: bytes = b"", content_type: str = media.JSON) -> bytes:
    head = f"{line} HTTP/1.1\r\nHost: localhost\r\nContent-Type: {content_type}\r\n"
    return f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body


def binary_request(operator: str, fields: Mapping[str, Any]) -> bytes:
    body = b"".join(safetensors.encode_request(fields, tensor_fields(find_operator(operator))))
    return http_request(f"POST /{operator}", body, media.SAFETENSORS)


def form_request(line: str, parts: Mapping[str, bytes]) -> bytes:
    head = b'--frontier\r\nContent-Disposition: form-data; name="%s"\r\n\r\n'
    body = b"".join(head % name.encode() + content + b"\r\n" for name, content in parts.items())
    return http_request(line, body + b"--frontier--\r\n", f"{media.MULTIPART}; boundary=frontier")


class Line(asyncio.Protocol):
    """A kept connection that sends requests that are already encoded, one at a time."""

    transport: asyncio.Transport
    _answer: asyncio.Future[tuple[int, bytes]] | None = None

    @staticmethod
    async def to(served: Served) -> Line:
        address, loop = urlsplit(served.url), asyncio.get_running_loop()
        _, line = await loop.create_connection(Line, str(address.hostname), address.port or 0)
        return line

    def ask(self, request: bytes) -> asyncio.Future[tuple[int, bytes]]:
        """The status, and the whole answer with its head."""
        self._answer = asyncio.get_running_loop().create_future()
        self._received, self._size = bytearray(), 0
        self.transport.write(request)
        return self._answer

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self._received += data
        if not self._size and (end := self._received.find(b"\r\n\r\n")) >= 0:
            self._size = end + 4 + int(_LENGTH.findall(self._received, 0, end)[0])
        if len(self._received) == self._size and self._answer and not self._answer.done():
            self._answer.set_result((int(self._received[9:12]), bytes(self._received)))

    def connection_lost(self, error: Exception | None) -> None:
        if self._answer and not self._answer.done():
            self._answer.set_result((0, b""))


@contextmanager
def probing(served: Served, keep_alive: bool = False) -> Iterator[list[float]]:
    """Afterwards, the milliseconds that each health probe took."""
    probes: list[float] = []
    (ours, theirs), port = Pipe(), urlsplit(served.url).port
    prober = Process(target=_probe, args=[port, keep_alive, theirs], daemon=True)
    prober.start()
    ours.recv()
    try:
        yield probes
    finally:
        ours.send("stop")
        probes += ours.recv()
        prober.join()


def _probe(port: int, keep_alive: bool, pipe: Connection) -> None:
    """From a process of its own. An orchestrator connects anew each time, and a proxy may not."""
    dial = partial(socket.create_connection, ("127.0.0.1", port), timeout=60)
    kept = nullcontext(dial()) if keep_alive else None

    def once() -> float:
        start = time.perf_counter()
        with kept or dial() as connection:
            connection.sendall(http_request("GET /health/ready"))
            assert connection.recv(4096).startswith(b"HTTP/1.1 200")
        return (time.perf_counter() - start) * 1000

    pipe.send(once())
    probes = [once()]
    while not pipe.poll(0.05):
        probes.append(once())
    pipe.send(probes)
