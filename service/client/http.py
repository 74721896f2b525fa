"""HTTP/1.1 for the clients, short of the sockets: requests, answers, and when to try again.

A general client, such as the standard library's, takes longer over a small call than the server.
"""

from __future__ import annotations

import os
import random
import ssl
from collections.abc import Iterator
from contextlib import suppress
from typing import Any
from urllib.parse import quote, urlsplit

import httptools
import orjson

from gemmserve.engine.errors import GemmserveError, invalid, shorten
from gemmserve.engine.tensors.safetensors import Bytes
from gemmserve.service.client.calls import Call

DEFAULT_URL = "http://127.0.0.1:8000"
BROKEN = (OSError, httptools.HttpParserError)  # what a connection can raise

_PASSING = ("overloaded", "draining", "replaced", "out_of_memory", "unavailable", "timeout")
_NOT_TLS = ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE")  # by the release of OpenSSL
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 2.0
_JOINED_AT_MOST, _CHUNK = 1 << 16, 1 << 22


class Server:
    """Where requests go, and on what terms."""

    def __init__(self, url: str, api_key: str | None, timeout: float | None, retries: int) -> None:
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            self.port = parts.port or (443 if parts.scheme == "https" else 80)
        except ValueError:
            parts = urlsplit("")
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise invalid("url", "must be like http://localhost:8000")
        key = (api_key or os.environ.get("GEMMSERVE_API_KEY", "")).strip()
        if not key.isprintable():
            raise invalid("api_key", "must be one line of text")
        authority = parts.netloc.rpartition("@")[2]
        self.host = parts.hostname
        self.url = f"{parts.scheme}://{authority}"
        self.tls = ssl.create_default_context() if parts.scheme == "https" else None
        self.timeout = timeout
        self.retries = retries
        self._prefix = quote(parts.path.rstrip("/"), safe="/%")
        self._common = f"Host: {authority}\r\n"
        if key:
            self._common += f"Authorization: Bearer {key}\r\n"
        if timeout is not None:  # the server need not finish what nobody waits for
            self._common += f"Gemmserve-Deadline: {timeout:g}\r\n"

    def chunks(self, call: Call[Any]) -> Iterator[Bytes]:
        """The request. A small one is a single chunk, and a large one is never copied."""
        size = sum(map(len, call.body))
        head = (
            f"{call.method} {self._prefix}{call.path} HTTP/1.1\r\n"
            f"{self._common}{call.headers}Content-Length: {size}\r\n\r\n"
        ).encode()
        if size <= _JOINED_AT_MOST:
            yield b"".join([head, *call.body])
            return
        for piece in (memoryview(piece) for piece in (head, *call.body)):
            yield from (piece[start : start + _CHUNK] for start in range(0, len(piece), _CHUNK))


class Answer:
    def __init__(self) -> None:
        self.body = bytearray()  # writable, so that results can be changed in place
        self.headers: dict[bytes, bytes] = {}
        self.status = 0  # until it is complete
        self.keep_alive = False
        self.on_body = self.body.extend
        self.on_header = self.headers.__setitem__
        self._parser = httptools.HttpResponseParser(self)

    def feed(self, data: bytes) -> None:
        """Takes what was received, which is empty once the connection has closed."""
        if not data:
            raise ConnectionResetError("the connection closed before the answer's end")
        self._parser.feed_data(data)
        if self.status:
            del self._parser  # it refers back to this

    def on_message_complete(self) -> None:
        if (status := self._parser.get_status_code()) >= 200:
            self.status, self.keep_alive = status, self._parser.should_keep_alive()

    def retry_after(self) -> float:
        values = [value for name, value in self.headers.items() if name.lower() == b"retry-after"]
        return min(int(values[0][:9]), 30) if values and values[0].isdigit() else 0

    def error(self) -> GemmserveError:
        with suppress(orjson.JSONDecodeError, KeyError, TypeError):
            fields = orjson.loads(self.body)
            cure = "; set GEMMSERVE_API_KEY, or pass api_key" * (self.status == 401)
            return GemmserveError(fields["error"] + cure, fields["code"], fields["field"])
        # Not ours: a proxy's, or another server's.
        text = shorten(self.body[:100].decode(errors="replace"))
        code = "unavailable" if self.status in (502, 503, 504) else "unexpected_answer"
        return GemmserveError(f"the server answered {self.status}: {text}", code)


class Attempts:
    """The tries of one call. Every request of the API can be repeated without harm.

    After a failure, this gives the seconds to pause before the next try, or raises the error.
    """

    def __init__(self, server: Server, method: str) -> None:
        self._server = server
        self._method = method
        self._failures = 0
        self._maybe_done = False

    def succeeded(self, answer: Answer) -> bool:
        if answer.status == 404 and self._method == "DELETE":
            return self._maybe_done  # then it was the answer that got lost
        return answer.status == 200

    def after_refusal(self, answer: Answer) -> float:
        return answer.retry_after() + self._pause(answer.error())

    def after_break(self, cause: Exception, was_idle: bool) -> float:
        url = self._server.url
        if isinstance(cause, TimeoutError):
            message = f"{url} did not answer within {self._server.timeout} s; raise timeout"
            raise GemmserveError(message, "deadline") from None
        if isinstance(cause, ssl.SSLCertVerificationError):
            cure = "name its authority in the variable SSL_CERT_FILE"
            message = f"{url} is not trusted: {cause.verify_message}; {cure}"
            raise GemmserveError(message, "untrusted") from None
        if isinstance(cause, ssl.SSLError) and cause.reason in _NOT_TLS:
            raise invalid(
                "url", f"is {url}, but that port does not speak TLS; use http://"
            ) from None
        self._maybe_done |= not isinstance(cause, ConnectionRefusedError)
        if was_idle:  # the server closes connections that lie idle
            return 0.0
        cure = "is `gemmserve serve` running there?"
        if isinstance(cause, ConnectionResetError) and not self._server.tls:
            cure += " If it serves TLS, use https://"
        return self._pause(GemmserveError(f"cannot reach {url} ({cause}); {cure}", "unavailable"))

    def _pause(self, error: GemmserveError) -> float:
        if error.code not in _PASSING or self._failures >= self._server.retries:
            raise error from None
        self._failures += 1
        return min(_FIRST_PAUSE * (1 << self._failures - 1), _LONGEST_PAUSE) * random.random()
