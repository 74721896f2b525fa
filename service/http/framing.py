"""Requests' heads and chunked bodies, as httptools reads them, and answers' heads."""

from __future__ import annotations

import re
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from http import HTTPStatus
from typing import Any, NamedTuple
from urllib.parse import unquote

import httptools

from gemmserve.engine.errors import GemmserveError, too_large

Headers = list[tuple[bytes, bytes]]

END_OF_HEAD = re.compile(rb"\n\r?\n")  # the parser refuses one without the returns
_START_OF_HEAD = re.compile(rb"[A-Z_-]{0,16}( |\Z)")
_REMEMBERED_SIZE = 1024  # of a head, which mostly repeats
_STATUS_LINES = {int(s): f"HTTP/1.1 {s.value} {s.phrase}".encode() for s in HTTPStatus}


class Head(NamedTuple):
    scope: Mapping[str, Any]  # its part of the ASGI scope
    length: int | None  # of the body, unless that is chunked
    keep_alive: bool
    expects_continue: bool


def read_head(text: bytes) -> Head:
    return _remembered_head(text) if len(text) <= _REMEMBERED_SIZE else _parse_head(text)


def check_start(text: bytes) -> None:
    """Of a head. Another protocol's client would wait for an answer without ever ending it."""
    if not _START_OF_HEAD.match(text):
        raise _not_http()


def write_head(status: int, headers: Headers, keep_alive: bool = True) -> bytes:
    last = () if keep_alive else (b"connection: close",)
    lines = [_STATUS_LINES[status], *map(b": ".join, headers), *last, b"", b""]
    head = b"\r\n".join(lines)
    if not head.count(b"\r") == head.count(b"\n") == len(lines) - 1:
        raise ValueError("a header holds a line break")
    return head


def head_too_large(size: int, limit: int) -> GemmserveError:
    error = too_large("the request's head", size, limit, "max_header_size")
    return GemmserveError(str(error), "header_too_large")


class Chunks:
    """Decodes one chunked body."""

    def __init__(self, head_limit: int) -> None:
        self.overran = False  # whether the start of another request was fed too, and so is lost
        self._head_limit = head_limit
        self._framing = 0  # bytes since the body last grew, such as trailers
        self._found = _Body()
        self._parser = httptools.HttpRequestParser(self._found)
        self._parser.feed_data(b"POST / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n")

    @property
    def complete(self) -> bool:
        return self._found.complete

    def decode(self, data: bytes) -> bytes:
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserError:
            if not self.complete:
                raise _not_http() from None
            self.overran = True
        body = b"".join(self._found.pieces)
        self._found.pieces.clear()
        self._framing = 0 if body else self._framing + len(data)
        if self._framing > self._head_limit:
            raise head_too_large(self._framing, self._head_limit)
        return body


class _Body:
    """The parser's callbacks."""

    def __init__(self) -> None:
        self.pieces: list[bytes] = []
        self.on_body = self.pieces.append
        self.complete = False

    def on_message_begin(self) -> None:
        if self.complete:
            raise StopIteration

    def on_message_complete(self) -> None:
        self.complete = True


class _Fields:
    """The parser's callbacks."""

    def __init__(self) -> None:
        self.url = b""
        self.headers: Headers = []
        self.heads = 0

    def on_url(self, url: bytes) -> None:
        self.url += url

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers.append((name.lower(), value.rstrip(b" \t")))

    def on_headers_complete(self) -> None:
        self.heads += 1


def _parse_head(text: bytes) -> Head:
    parser = httptools.HttpRequestParser(fields := _Fields())
    try:
        with suppress(httptools.HttpParserUpgrade):  # Java's client and curl may offer HTTP/2
            parser.feed_data(text)
        url = httptools.parse_url(fields.url)
        path = unquote((url.path or b"/").decode("ascii"))
    except (httptools.HttpParserError, UnicodeDecodeError):
        raise _not_http() from None
    method, version = parser.get_method().decode(), parser.get_http_version()
    named = dict(fields.headers)
    codings = [value.lower() for name, value in fields.headers if name == b"transfer-encoding"]
    closes = any(b"close" in v.lower() for name, v in fields.headers if name == b"connection")
    if fields.heads != 1 or method == "CONNECT" or codings not in ([], [b"chunked"]):
        raise _not_http()
    if sum(name == b"host" for name, _ in fields.headers) > 1:  # a proxy might heed the other
        raise GemmserveError("the request has more than one Host header", "unreadable")
    scope = {
        "method": method,
        "http_version": version,
        "path": path,
        "raw_path": url.path,
        "query_string": url.query or b"",
        "headers": tuple(fields.headers),
    }
    return Head(
        scope,
        None if codings else int(named.get(b"content-length", b"").lstrip(b"0") or 0),
        keep_alive=version == "1.1" and not closes,
        expects_continue=version == "1.1" and named.get(b"expect", b"").lower() == b"100-continue",
    )


_remembered_head = lru_cache(maxsize=256)(_parse_head)


def _not_http() -> GemmserveError:
    return GemmserveError(
        "this is not valid HTTP/1.1; check the framing, and http:// against https://", "unreadable"
    )
