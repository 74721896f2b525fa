"""Streams of requests, which run side by side and so can share a batch. Answers keep their order.

A stream is always reading, and so claims room for the largest message for as long as it is open.
"""

from __future__ import annotations

import asyncio
import math
import time
from collections import deque
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any

import grpc

from gemmserve.engine.errors import GemmserveError
from gemmserve.service.grpc.rpc import Rpc
from gemmserve.service.pipeline.call import Call
from gemmserve.service.settings import ServerSettings

Answer = Callable[[Rpc, Call, bytes], Coroutine[Any, Any, bytes]]  # an error is an answer too

_SHARE = 1 / 2  # of the budget, for all streams
_AHEAD = 64  # requests of one stream that may be in progress


class Streams:
    def __init__(self, settings: ServerSettings, closing: asyncio.Event, answer: Answer) -> None:
        """They take no more requests once `closing` is set."""
        self._largest = settings.grpc_limit
        self._room = settings.max_in_flight_size * _SHARE
        self._stall = settings.stall_timeout
        self._closing = closing
        self._answer = answer
        self._open: set[_Stream] = set()

    async def serve(self, rpc: Rpc) -> None:
        rpc.call.reserve(self._largest)
        if len(self._open) >= max(round(self._room / rpc.call.reserved), 1):
            self._end_idlest()
        self._open.add(stream := _Stream(rpc, self._answer, self._largest))
        closing = asyncio.create_task(self._closing.wait())
        closing.add_done_callback(lambda _: stream.end("the server is shutting down", "draining"))
        try:
            with rpc.call.staying():
                await stream.run()
        finally:
            closing.cancel()
            self._open.discard(stream)

    def _end_idlest(self) -> None:
        stream = min(self._open, key=lambda one: one.idle_since)
        if time.monotonic() - stream.idle_since < self._stall:
            cure = "retry, or for more of them lower --max-grpc-size or raise --max-in-flight-size"
            message = f"{len(self._open)} streams are open already; {cure}"
            raise GemmserveError(message, "overloaded")
        self._open.remove(stream)
        stream.end("this stream was idle, and another needed its place", "overloaded")


class _Stream:
    def __init__(self, rpc: Rpc, answer: Answer, most_held: int) -> None:
        """It reads no further while its requests hold over `most_held` bytes."""
        self.idle_since = time.monotonic()
        self._rpc = rpc
        self._answer = answer
        self._most_held = most_held
        self._begun: deque[tuple[Call, asyncio.Task[bytes]]] = deque()
        self._is_reading = True
        self._error: GemmserveError | None = None
        self._has_read, self._has_answered = asyncio.Event(), asyncio.Event()

    async def run(self) -> None:
        reader = asyncio.create_task(self._read())
        try:
            while self._begun or self._is_reading:
                await (self._write() if self._begun else _next(self._has_read))
            if self._error:
                await self._rpc.abort(self._error)
        finally:
            self._stop_reading()
            for call, task in self._begun:
                task.cancel()
                call.release()
            await asyncio.wait([reader, *(task for _, task in self._begun)])  # they use the RPC
            self._begun.clear()

    def end(self, reason: str, code: str) -> None:
        """Once it has answered what it has read."""
        if self._is_reading:
            self._error = GemmserveError(f"{reason}; open another stream", code)
            self._stop_reading()

    async def _read(self) -> None:
        with suppress(grpc.aio.BaseError):  # the RPC has been aborted
            while self._is_reading:
                held = sum(call.reserved for call, _ in self._begun)
                if len(self._begun) == _AHEAD or held > self._most_held:
                    await _next(self._has_answered)
                elif not self._begin(await self._rpc.read()):
                    break
        self._stop_reading()

    def _begin(self, data: bytes | None) -> bool:
        if data is None or not self._is_reading:
            return False
        call, self.idle_since = self._rpc.begin(), math.inf
        self._begun.append((call, asyncio.create_task(self._answer(self._rpc, call, data))))
        self._has_read.set()
        return True

    async def _write(self) -> None:
        call, task = self._begun[0]
        await self._rpc.write(await task)
        self._begun.popleft()
        call.release()
        if not self._begun:
            self.idle_since = time.monotonic()
        self._has_answered.set()

    def _stop_reading(self) -> None:
        self._is_reading = False
        self._has_read.set()
        self._has_answered.set()


async def _next(event: asyncio.Event) -> None:
    event.clear()
    await event.wait()
