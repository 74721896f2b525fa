"""One HTTP request, as a route sees it: its headers, its body, and its call in the pipeline."""

from __future__ import annotations

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from functools import partial

from starlette.requests import Request
from starlette.types import Receive, Scope

from gemmserve.engine.errors import GemmserveError, invalid, too_large
from gemmserve.engine.tensors.safetensors import Bytes
from gemmserve.service.http import compression
from gemmserve.service.http.connection import CONNECTION, Connection
from gemmserve.service.http.errors import has_left, stalled
from gemmserve.service.pipeline.call import Call
from gemmserve.service.pipeline.pipeline import Pipeline
from gemmserve.service.wire import media
from gemmserve.service.wire.reply import Reply

_PROGRESS = 1 << 16  # bytes of a body that count as not stalling, so that a trickle does


class Exchange(Request):
    reply: Reply  # what its route returned

    def __init__(self, scope: Scope, receive: Receive, pipeline: Pipeline) -> None:
        super().__init__(scope, receive)
        self.call = pipeline.begin()
        # None under another ASGI server, such as Ray's.
        self.connection: Connection | None = scope.get("state", {}).get(CONNECTION)
        self.rights: frozenset[str] = frozenset()
        self.fields = _join_repeats(scope["headers"])  # quicker to look up than `headers`
        if self.connection:
            self.connection.attend(self.call)
            length, has_body = self.connection.framing.length, self.connection.framing.has_body
        else:
            length = int(self.fields.get(b"content-length", 0))
            has_body = length > 0 or b"transfer-encoding" in self.fields
        self.coding = self.fields.get(b"content-encoding", b"").lower().removeprefix(b"identity")
        self.length = 0 if self.coding else length  # of the body, or 0 if that is not known
        self.has_unread_body = has_body
        self.reply_headers: list[tuple[bytes, bytes]] = []  # for any answer, an error's too
        self.is_last = False  # of its connection
        self.pipeline = pipeline
        self._settings = pipeline.settings
        self._received = 0  # bytes of the body
        self._waited = 0.0  # seconds, since the body last made progress
        self._watcher: asyncio.Task[None] | None = None
        if not (self.connection or has_body):
            self._watcher = asyncio.create_task(self._watch())

    def header(self, name: bytes) -> str:
        return self.fields.get(name, b"").decode("latin-1")

    def check_head(self) -> None:
        """Raises what is wrong with it, and gives the call its deadline."""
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
        if self.coding:
            compression.check_coding(self.coding)
        self.check_size(self.length, setting)

    async def read(self, setting: str, growth: int = 1) -> Bytes:
        """The whole body, if within the limit of that name. `growth` times its size is claimed.

        Reading is what sends `100 Continue`, so make every other check first.
        """
        self.check_body(setting)
        if not self.length:
            gathered = bytearray()
            async for chunk in self.chunks(setting):
                self.call.reserve(len(chunk) * growth)
                gathered += chunk
            return gathered
        self.call.reserve(self.length * growth)
        start = await self._next_chunk()
        if not self.has_unread_body:
            return start
        body = self.pipeline.allocate(self.length)
        body[: len(start)] = start
        while self.has_unread_body:
            room = body[self._received :]
            if not isinstance(chunk := await self._next_chunk(room), memoryview):
                room[: len(chunk)] = chunk
        return body

    def chunks(self, setting: str) -> AsyncIterator[Bytes]:
        """The body as it arrives, within the limit of that name both as sent and as inflated."""
        check_size = partial(self.check_size, setting=setting)

        async def sent() -> AsyncIterator[Bytes]:
            while self.has_unread_body:
                chunk = await self._next_chunk()
                check_size(self._received)
                yield chunk

        if self.coding:
            return compression.inflated(sent(), self.coding, self.call, check_size)
        return sent()

    def end(self) -> None:
        """Once it has been answered."""
        self.call.release()
        if self.connection:
            self.connection.end_request()
        if self._watcher:
            self._watcher.cancel()
        del self.call  # or a cycle would keep the reply in memory

    async def _next_chunk(self, room: memoryview | None = None) -> Bytes:
        """Only the time that is spent here counts as stalling."""
        is_asked = self.fields.pop(b"expect", None) and self.scope["http_version"] != "1.0"
        if is_asked and self.connection:
            await self.receive()  # which has uvicorn send 100 Continue
        stall, start, before = self._settings.stall_timeout, time.perf_counter(), self._received
        try:
            chunk = await self._read(stall - self._waited, room)
        except (TimeoutError, GemmserveError) as error:
            self.is_last = True
            raise stalled("body", stall) if isinstance(error, TimeoutError) else error from None
        self._received += len(chunk)
        has_progressed = self._received // _PROGRESS > before // _PROGRESS
        self._waited = 0.0 if has_progressed else self._waited + time.perf_counter() - start
        return chunk

    async def _read(self, seconds: float, room: memoryview | None) -> Bytes:
        if self.connection:
            chunk = await self.connection.read(seconds, room)
            self.has_unread_body = self.connection.framing.has_body
            return chunk
        message = await asyncio.wait_for(self.receive(), seconds)
        if message["type"] != "http.request":
            raise has_left()
        self.has_unread_body = message.get("more_body", False)
        if not self.has_unread_body:
            self._watcher = asyncio.create_task(self._watch())
        return bytes(message.get("body", b""))

    async def _watch(self) -> None:
        """ASGI tells that a client has gone only to one who goes on receiving after the body."""
        while (await self.receive())["type"] != "http.disconnect":
            pass
        self.call.abandon()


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
