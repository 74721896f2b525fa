"""Where a client's requests go and on what terms, and how their bodies travel.

The clients use httpx's transports, and not its `Client`. So they follow no redirect, take no proxy
or password from the environment, keep no cookie, and log no line for each request.
"""

from __future__ import annotations

import os
import ssl
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from typing import Any, cast

import httpx2
import numpy as np

from gemmserve.engine.errors import invalid
from gemmserve.engine.tensors.safetensors import Bytes
from gemmserve.service.client.calls import RemoteCall

DEFAULT_URL = "http://127.0.0.1:8000"
SMALL = 1 << 16  # bytes of a body that is sent or read in one go
_SENT_AT_ONCE, _READ_AT_ONCE = 1 << 19, 1 << 18  # httpx copies these, so they should fit the cache
# httpx's pool looks at all its connections for each request, and does not tell if it reused one.
# So a client keeps a stack of transports, each with one connection, for as long as the server will.
ONE_CONNECTION = httpx2.Limits(max_connections=1, keepalive_expiry=None)

Progress = Callable[[int], object]  # told the number of bytes that have been sent


class Endpoint:
    def __init__(self, url: str, api_key: str | None, timeout: float | None, retries: int) -> None:
        self._url = _parse_url(url)
        self.origin = f"{self._url.scheme}://{self._url.netloc.decode()}"
        self.is_tls = self._url.scheme == "https"
        # The system's authorities, and not httpx's own. Plain HTTP need not wait for them to load.
        self.tls = (
            ssl.create_default_context() if self.is_tls else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        )
        self.timeout = timeout
        self.retries = retries
        self._prefix = self._url.raw_path.partition(b"?")[0].rstrip(b"/")
        self._headers = {"Host": self._url.netloc.decode()}
        if key := (api_key or os.environ.get("GEMMSERVE_API_KEY", "")).strip():
            if not key.isprintable():
                raise invalid("api_key", "must be one line of text")
            self._headers["Authorization"] = f"Bearer {key}"
        if timeout is not None:  # the server need not finish what nobody waits for
            self._headers["Gemmserve-Deadline"] = f"{timeout:g}"

    def request(
        self, call: RemoteCall[Any], body: httpx2.AsyncByteStream, timeout: float | None = None
    ) -> httpx2.Request:
        """`timeout` is for each wait on the socket."""
        headers = {**self._headers, **call.headers, "Content-Length": str(call.size)}
        extensions = {
            "target": self._prefix + call.path.encode(),  # saves parsing a URL
            "timeout": httpx2.Timeout(timeout).as_dict(),
        }
        return httpx2.Request(
            call.method,
            self._url,
            headers=httpx2.Headers(headers, encoding="utf-8"),
            stream=body,
            extensions=extensions,
        )


class Body(httpx2.SyncByteStream, httpx2.AsyncByteStream):
    """A request's body. A small one is one chunk, and a large one is never copied whole."""

    def __init__(self, pieces: Sequence[Bytes], progress: Progress | None = None) -> None:
        self._pieces = [b"".join(pieces)] if sum(map(len, pieces)) <= SMALL else pieces
        self._progress = progress

    def __iter__(self) -> Iterator[bytes]:
        sent = 0
        for piece in (memoryview(piece) for piece in self._pieces):
            for start in range(0, len(piece), _SENT_AT_ONCE):
                yield cast(bytes, chunk := piece[start : start + _SENT_AT_ONCE])
                if self._progress:
                    self._progress(sent := sent + len(chunk))

    async def __aiter__(self) -> AsyncIterator[bytes]:
        for chunk in self:
            yield chunk


class Answer:
    """A response, whose body is gathered in one buffer that the results can be views of."""

    def __init__(self, response: httpx2.Response) -> None:
        self.status, self.headers = response.status_code, response.headers
        stated = int(self.headers.get("content-length", 0))
        self._buffer = np.empty(stated, np.uint8)  # NumPy asks for huge pages, which fill sooner
        self._size = 0
        if stated > SMALL:
            _widen_reads(response.extensions["network_stream"])

    def add(self, chunk: bytes) -> None:
        start, self._size = self._size, self._size + len(chunk)
        if self._size > len(self._buffer):  # a proxy has sent it without its length
            self._buffer = np.resize(self._buffer, 2 * self._size)
        self._buffer.data[start : self._size] = chunk

    @property
    def body(self) -> memoryview:
        return self._buffer.data[: self._size]


def _widen_reads(stream: Any) -> None:
    """httpx has no setting for its reads of 64 KiB, with which an answer takes up to 50% longer."""
    stream.read = lambda _, timeout=None: type(stream).read(stream, _READ_AT_ONCE, timeout)


def _parse_url(text: str) -> httpx2.URL:
    try:
        url = httpx2.URL(text if "://" in text else f"http://{text}")
    except httpx2.InvalidURL:
        url = httpx2.URL()
    if url.scheme not in ("http", "https") or not url.host or not 0 < (url.port or 80) < 1 << 16:
        raise invalid("url", "must be like http://localhost:8000")
    return url
