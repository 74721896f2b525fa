"""Requests that are encoded beforehand, and a client that costs far less than the server."""

from __future__ import annotations

import asyncio
import re
from collections.abc import Mapping
from typing import Any, NamedTuple, cast

from benchmarks.harness.server import HOST, Server
from gemmserve.engine.api.operators import find_operator
from gemmserve.engine.compile.operator import tensor_fields
from gemmserve.service.wire import media, safetensors

MIB = 1 << 20
_HEAD_END = b"\r\n\r\n"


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


class Answer(NamedTuple):
    status: int  # 0 if the connection was cut
    head: bytes  # in lower case
    body: bytes

    def number(self, header: bytes) -> int:
        """The value of a header, or 0 without it."""
        found = re.search(rb"\n%s: (\d+)" % header, self.head)
        return int(found[1]) if found else 0


class Connection:
    """Sends one request at a time, and connects again if the server has closed it."""

    def __init__(self, server: Server) -> None:
        self._port = server.port
        self._reader: _Reader | None = None

    async def ask(self, request: bytes) -> Answer:
        loop = asyncio.get_running_loop()
        if self._reader is None or self._reader.transport.is_closing():
            _, self._reader = await loop.create_connection(_Reader, HOST, self._port)
        self._reader.answer = loop.create_future()
        self._reader.transport.write(request)
        answer = await self._reader.answer
        if b"\nconnection: close" in answer.head:
            self.close()
        return answer

    def close(self) -> None:
        if self._reader:
            self._reader.transport.abort()


class _Reader(asyncio.Protocol):
    transport: asyncio.Transport
    answer: asyncio.Future[Answer] | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport, self._received = cast(asyncio.Transport, transport), bytearray()

    def data_received(self, data: bytes) -> None:
        self._received += data
        if (end := self._received.find(_HEAD_END)) < 0:
            return
        start = Answer(int(self._received[9:12]), bytes(self._received[:end].lower()), b"")
        end += len(_HEAD_END)
        if len(self._received) - end >= start.number(b"content-length"):
            self._finish(start._replace(body=bytes(self._received[end:])))
            self._received.clear()

    def connection_lost(self, error: Exception | None) -> None:
        self._finish(Answer(0, b"", b""))

    def _finish(self, answer: Answer) -> None:
        if self.answer and not self.answer.done():
            self.answer.set_result(answer)
