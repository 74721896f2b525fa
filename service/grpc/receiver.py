"""Reads the one message of a request, within the limits on memory and on stalls."""

from __future__ import annotations

import asyncio

from gemmserve.engine.errors import GemmserveError
from gemmserve.service.grpc.calls import Context
from gemmserve.service.pipeline.call import Call, overloaded
from gemmserve.service.settings import ServerSettings

_LEAST_AT_ONCE = 16
_LONGEST_GATHERING = 0.002  # seconds
_TURNS_TO_BEGIN = 3  # of the event loop, from when grpcio accepts a request until we see it


class Receiver:
    """gRPC tells a message's size only when all of it is in memory, so few are received at once.

    Flow control holds the others back.
    """

    def __init__(self, settings: ServerSettings) -> None:
        at_once = max(settings.max_in_flight_size // settings.max_request_size, _LEAST_AT_ONCE)
        self._turns = asyncio.Semaphore(at_once)
        self._room = at_once + settings.max_queue
        self._stall = settings.stall_timeout
        self._group = _Group()

    async def receive(self, call: Call, context: Context) -> bytes:
        if not self._room:
            raise overloaded()
        if self._group.has_left.is_set():
            self._group = _Group()
        group = self._group
        group.reading += 1
        self._room -= 1
        try:
            async with self._turns, asyncio.timeout(self._stall):
                data = await context.read()
        except TimeoutError:
            message = f"the message took over {self._stall:g} s; retry, or raise --stall-timeout"
            raise GemmserveError(message, "timeout") from None
        finally:
            group.reading -= 1
            self._room += 1
        if not isinstance(data, bytes):
            raise GemmserveError("the request has no message", "unreadable")
        call.reserve(len(data))
        await group.gather()
        return data


class _Group:
    """Requests that are being read at the same time go on together, and so can share a run.

    grpcio hands over those that have arrived one by one, several turns of the event loop apart.
    Each brief job would be done before the next was seen.
    """

    def __init__(self) -> None:
        self.reading = 0
        self.has_left = asyncio.Event()
        self._timer: asyncio.TimerHandle | None = None

    async def gather(self) -> None:
        for _ in range(_TURNS_TO_BEGIN):
            if not self.reading:
                await asyncio.sleep(0)
        if self.reading and not self.has_left.is_set():
            loop = asyncio.get_running_loop()
            self._timer = self._timer or loop.call_later(_LONGEST_GATHERING, self.has_left.set)
            await self.has_left.wait()
        elif self._timer:
            self._timer.cancel()
            self.has_left.set()
