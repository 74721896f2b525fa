"""Where heads and bodies end in what a client sends. httptools judges whether they are valid."""

from __future__ import annotations

import re
import sys
from contextlib import suppress
from typing import NamedTuple

from httptools import HttpParserError, HttpParserUpgrade, HttpRequestParser

from gemmserve.engine.errors import GemmserveError, too_large

_BLANK_LINE = b"\r\n\r\n"  # ends a head, and a chunked body
_FIRST_LINE = re.compile(rb"\S+ +([/*]|https?://)[!-~]* +HTTP/1\.[01]\r\n", re.IGNORECASE)
# Java's client and curl offer HTTP/2 by an upgrade, which we pass over.
_TAKEN_OUT = re.compile(rb"\r\n(content-length|transfer-encoding|upgrade):([^\r]*)", re.IGNORECASE)
_CHUNKED_HEAD = b"POST / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n"
_LONGEST_KEPT = 1024  # bytes of a head


class _Head(NamedTuple):
    sent: bytes
    taken: bytes  # as `take_head` gave it
    length: int


class _Chunks:
    """What httptools finds in a chunked body."""

    def __init__(self) -> None:
        self.data: list[bytes] = []
        self.on_body = self.data.append
        self.is_complete = False
        self.overhead = 0  # bytes since the last data

    def on_message_complete(self) -> None:
        self.is_complete = True


class Framing:
    def __init__(self, longest_head: int) -> None:
        self.held = bytearray()  # what has arrived, and has not been taken
        self.length = 0  # that the last head states for its body
        self.left = 0  # of those bytes
        self._longest_head = longest_head
        self._parser = HttpRequestParser(None)
        self._parsed = 0  # bytes of `held`
        self._chunks: _Chunks | None = None  # while a chunked body lasts
        self._last: _Head | None = None  # clients repeat theirs, which need not be judged again

    @property
    def has_body(self) -> bool:
        """Whether any of it is yet to be taken."""
        return self.left > 0 or self._chunks is not None

    def take_head(self) -> bytes | None:
        """The next, once it is whole. It reads as that of a request without a body."""
        if self.held.startswith((b"\r", b"\n")):  # some clients add a line to a body
            self.held = self.held.lstrip(b"\r\n")
        if (last := self._last) and not self._parsed and self.held.startswith(last.sent):
            self.held = self.held[len(last.sent) :]
            self.length = self.left = last.length
            return last.taken
        is_whole = self._parse()
        self._check_size(self._parsed)
        if not is_whole:
            return None
        parts = _TAKEN_OUT.split(sent := self._take_parsed())
        fields = {parts[at].lower(): parts[at + 1].strip() for at in range(1, len(parts), 3)}
        head, length = b"".join(parts[::3]), fields.get(b"content-length", b"0")
        coding = fields.get(b"transfer-encoding", b"chunked").lower()
        # Of two lines with one name, a proxy in front might have heeded the other.
        is_plain = len(fields) == len(parts) // 3 and length.isdigit() and coding == b"chunked"
        if not (is_plain and _FIRST_LINE.match(head)):
            raise _not_http()
        # HTTP allows any number of leading zeros, and `int` does not.
        self.length = self.left = int(length.lstrip(b"0") or 0)
        if b"transfer-encoding" in fields:
            self._chunks = _Chunks()
            self._parser = HttpRequestParser(self._chunks)
            self._parser.feed_data(_CHUNKED_HEAD)
        elif len(sent) <= _LONGEST_KEPT:
            self._last = _Head(sent, head, self.length)
        return head

    def take_body(self) -> bytes | bytearray:
        """What has arrived of it."""
        if (chunks := self._chunks) is None:
            body, self.held = self.held, self.held[self.left :]
            del body[self.left :]
            self.left -= len(body)
            return body
        try:
            return self._take_chunks(chunks)
        except GemmserveError:
            self.give_up()
            raise

    def give_up(self) -> None:
        """Nothing that follows can be trusted to be a request, so it is all an endless body."""
        self.held, self.left, self._chunks = bytearray(), sys.maxsize, None

    def _take_chunks(self, chunks: _Chunks) -> bytes:
        start = self._parsed
        while self._parse() and not chunks.is_complete:
            pass
        data = b"".join(chunks.data)
        chunks.data.clear()
        chunks.overhead = 0 if data else chunks.overhead + self._parsed - start
        self._check_size(chunks.overhead)  # trailers count as a head
        if chunks.is_complete:
            self._chunks = None
            self._take_parsed()
        else:  # the last bytes may begin a blank line
            self.held = self.held[1 - len(_BLANK_LINE) :]
            self._parsed = len(self.held)
        return data

    def _parse(self) -> bool:
        """Goes on to the next blank line, so never into another request. Tells if there is one."""
        start = self._parsed
        found = self.held.find(_BLANK_LINE, max(start + 1 - len(_BLANK_LINE), 0))
        self._parsed = found + len(_BLANK_LINE) if found >= 0 else len(self.held)
        try:
            with suppress(HttpParserUpgrade):
                self._parser.feed_data(self.held[start : self._parsed])
        except HttpParserError:
            raise _not_http() from None
        return found >= 0

    def _take_parsed(self) -> bytes:
        taken = bytes(self.held[: self._parsed])
        self.held = self.held[self._parsed :]  # a copy, in which a body is aligned
        self._parser, self._parsed = HttpRequestParser(None), 0
        return taken

    def _check_size(self, size: int) -> None:
        if size > self._longest_head:
            error = too_large("the request's head", size, self._longest_head, "max_header_size")
            raise GemmserveError(str(error), "header_too_large")


def _not_http() -> GemmserveError:
    message = "this is not valid HTTP/1.1; check the framing, and http:// against https://"
    return GemmserveError(message, "unreadable")
