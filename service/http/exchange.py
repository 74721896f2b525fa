"""One HTTP request, as a route sees it: its headers, its body, and its call in the pipeline."""

from __future__ import annotations

import asyncio
import time
from contextlib import suppress

from starlette.requests import Request
from starlette.types import Receive, Scope

from gemmserve.engine.errors import GemmserveError, invalid, too_large
from gemmserve.engine.tensors.safetensors import Bytes
from gemmserve.service.http.connection import CONNECTION, Connection
from gemmserve.service.http.errors import head_too_large, stalled
from gemmserve.service.pipeline import memory
from gemmserve.service.pipeline.call import Call
from gemmserve.service.pipeline.pipeline import Pipeline
from gemmserve.service.wire import media
from gemmserve.service.wire.reply import Reply

_PROGRESS = 1 << 16  # bytes of a body that count as not stalling, so that a trickle does
_LONGEST_PAUSE = 5.0  # seconds, in a body that is being thrown away


class Exchange(Request):
    reply: Reply  # what its route returned

    def __init__(self, scope: Scope, receive: Receive, pipeline: Pipeline) -> None:
        super().__init__(scope, receive)
        self.call = pipeline.begin(self._departure)
        # None under another server, such as Ray's.
        self.connection: Connection | None = scope.get("state", {}).get(CONNECTION)
        self.rights: frozenset[str] = frozenset()
        self.fields = _join_repeats(scope["headers"])  # quicker to look up than `headers`
        # HTTP allows any number of leading zeros, and `int` does not.
        self.length = int(self.fields.get(b"content-length", b"").lstrip(b"0") or 0)
        self.has_unread_body = self.length > 0 or b"transfer-encoding" in self.fields
        self.reply_headers: list[tuple[bytes, bytes]] = []  # for any answer, an error's too
        self.received = 0  # bytes of the body
        self._settings = pipeline.settings
        self._waited = 0.0  # seconds, since the body last made progress

    @property
    def has_arrived(self) -> bool:
        """Whether the whole body is known to have come from the client, read or not."""
        return self.connection is not None and not self.connection.in_body

    def header(self, name: bytes) -> str:
        return self.fields.get(name, b"").decode("latin-1")

    def check_head(self) -> None:
        """Raises what is wrong with it, and gives the call its deadline."""
        scope, limit = self.scope, self._settings.max_header_size
        size = len(scope["path"]) + len(scope["query_string"])
        for name, value in scope["headers"]:
            size += len(name) + len(value) + 4
        if size > limit:
            raise head_too_large(size, limit)
        if b"," in self.fields.get(b"host", b""):  # a proxy might heed the other
            raise GemmserveError("the request has more than one Host", "unreadable")
        if (text := self.fields.get(b"gemmserve-deadline")) is not None:
            self.call.deadline = self.call.arrived + _seconds(text)

    def counted_as(self, label: str) -> Call:
        """Its call, which the metrics are to count under this `operator`."""
        self.call.label = label
        return self.call

    def require(self, right: str, purpose: str) -> None:
        if right not in self.rights:
            raise GemmserveError(f"{purpose} needs a key with the right {right}", "forbidden")

    def negotiate(self, usual: str, offered: tuple[str, ...]) -> str:
        self.reply_headers.append((b"vary", b"Accept"))
        return media.negotiate(self.header(b"accept"), usual, offered)

    def check_size(self, size: int, setting: str) -> None:
        if size > (limit := getattr(self._settings, setting)):
            is_json = setting == "max_json_size"
            subject = "the JSON body (safetensors may be larger)" if is_json else "the body"
            raise too_large(subject, size, limit, setting)

    def check_body(self, setting: str) -> None:
        """Raises what the head already tells against the body."""
        if self.fields.get(b"content-encoding", b"identity").lower() != b"identity":
            message = "a compressed body is not understood; send it as it is"
            raise GemmserveError(message, "unsupported_encoding")
        self.check_size(self.length, setting)

    async def read(self, setting: str, growth: int = 1) -> Bytes:
        """The whole body, if within the limit of that name. `growth` times its size is claimed.

        Reading is what sends `100 Continue`, so make every other check first.
        """
        self.check_body(setting)
        self.call.reserve(self.length * growth)
        chunk = await self.next_chunk(setting) if self.has_unread_body else b""
        if not self.length:
            return await self._gather(chunk, setting, growth)
        return await self._fill(chunk) if self.has_unread_body else chunk

    async def next_chunk(self, setting: str) -> bytes:
        """It may be empty."""
        chunk = await (self._receive_chunk() if self.has_arrived else self._await_chunk())
        self.received += len(chunk)
        self.check_size(self.received, setting)
        return chunk

    async def discard_body(self) -> None:
        """Closing a socket with unread input resets it, and the client may lose its answer."""
        with suppress(TimeoutError, GemmserveError):
            async with asyncio.timeout(self._settings.stall_timeout):
                while self.has_unread_body:
                    async with asyncio.timeout(_LONGEST_PAUSE):
                        await self._receive_chunk()

    async def _fill(self, start: bytes) -> Bytes:
        """A body of known size."""
        body = memory.untouched(self.length)
        body[: len(start)] = start

        def keep(chunk: bytes) -> None:
            body[self.received : self.received + len(chunk)] = chunk
            self.received += len(chunk)

        if self.connection:  # by way of ASGI, each chunk is copied twice more and wakes a task
            self.connection.sink = keep
        try:
            while self.has_unread_body:
                keep(await self._await_chunk())
        finally:
            if self.connection and self.connection.sink is keep:
                self.connection.sink = None
        return body

    async def _gather(self, start: bytes, setting: str, growth: int) -> Bytes:
        """A body of unknown size."""
        self.call.reserve(len(start) * growth)
        body = bytearray(start)
        while self.has_unread_body:
            chunk = await self.next_chunk(setting)
            self.call.reserve(len(chunk) * growth)
            body += chunk
        return body

    async def _await_chunk(self) -> bytes:
        """Empty after a while without one. Only the time that is spent here counts as stalling."""
        stall, start, before = self._settings.stall_timeout, time.perf_counter(), self.received
        chunk = b""
        with suppress(TimeoutError):
            async with asyncio.timeout(stall / 8):
                chunk = await self._receive_chunk()
        has_progressed = (self.received + len(chunk)) // _PROGRESS > before // _PROGRESS
        self._waited = 0.0 if has_progressed else self._waited + time.perf_counter() - start
        if self._waited >= stall and self.has_unread_body:
            raise stalled("body", stall)
        return chunk

    async def _receive_chunk(self) -> bytes:
        message = await self.receive()
        if message["type"] != "http.request":
            raise GemmserveError("the client left before its body was complete", "unreadable")
        self.has_unread_body = message.get("more_body", False)
        chunk: bytes = message.get("body", b"")
        return chunk

    async def _departure(self) -> None:
        if self.has_unread_body:  # listening would take it from its reader
            await asyncio.Event().wait()
        while (await self.receive())["type"] != "http.disconnect":
            pass


def _join_repeats(headers: list[tuple[bytes, bytes]]) -> dict[bytes, bytes]:
    """Lines of one name are one list, as if they had been written with commas."""
    fields = dict(headers)
    if len(fields) == len(headers):
        return fields
    lines: dict[bytes, list[bytes]] = {name: [] for name in fields}
    for name, value in headers:
        lines[name].append(value)
    return {name: b", ".join(values) for name, values in lines.items()}


def _seconds(text: bytes) -> float:
    with suppress(ValueError):
        if float(text) >= 0:
            return float(text)
    raise invalid("Gemmserve-Deadline", "must be a number of seconds, such as 0.5")
