"""Reads the one message of a request, within the limits on memory and on stalls."""

from __future__ import annotations

import asyncio
import time
from typing import Any

from gemmserve.engine.errors import GemmserveError
from gemmserve.service.grpc.calls import Context
from gemmserve.service.pipeline.call import Call, overloaded
from gemmserve.service.settings import ServerSettings

_LEAST_AT_ONCE = 16
_TURNS_APART = 6  # of the event loop, within which grpcio hands over a request that has arrived
_MOST_TURNS = 64


class Receiver:
    """gRPC tells a message's size only when all of it is in memory, so few are received at once.

    Flow control holds the others back.
    """

    def __init__(self, settings: ServerSettings) -> None:
        at_once = max(settings.max_in_flight_size // settings.max_request_size, _LEAST_AT_ONCE)
        self._places = asyncio.Semaphore(at_once)
        self._room = at_once + settings.max_queue
        self._stall = settings.stall_timeout
        # When each read must end, the soonest first. A timer for each would slow small requests.
        self._ends: dict[asyncio.Task[Any], float] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._group: asyncio.Event | None = None
        self._idle_turns = 0  # since a request last began or was read

    async def receive(self, call: Call, context: Context) -> bytes:
        if not self._room:
            raise overloaded()
        self._room -= 1
        self._idle_turns = 0
        try:
            async with self._places:
                data = await self._read(context)
        finally:
            self._room += 1
        if not isinstance(data, bytes):
            raise GemmserveError("the request has no message", "unreadable")
        call.reserve(len(data))
        self._idle_turns = 0
        await (self._group.wait() if self._group else self._gather())
        return data

    async def _read(self, context: Context) -> object:
        task = asyncio.current_task()
        assert task
        self._ends[task] = time.monotonic() + self._stall
        if not self._timer:
            self._end_stalled()
        try:
            return await context.read()
        except asyncio.CancelledError:
            if task in self._ends:  # its client has gone
                raise
            message = f"the message took over {self._stall:g} s; retry, or raise --stall-timeout"
            raise GemmserveError(message, "timeout") from None
        finally:
            self._ends.pop(task, None)

    def _end_stalled(self) -> None:
        self._timer = None
        for task, end in list(self._ends.items()):
            if (left := end - time.monotonic()) > 0:
                self._timer = asyncio.get_running_loop().call_later(left, self._end_stalled)
                return
            del self._ends[task]
            task.cancel()

    async def _gather(self) -> None:
        """Lets the requests that have already arrived catch up, to go on together and share a run.

        Each brief job would otherwise be done before grpcio showed us the next. This never sleeps,
        and a message that is still on its way holds nobody up.
        """
        self._group = group = asyncio.Event()
        try:
            for _ in range(_MOST_TURNS):
                self._idle_turns += 1
                await asyncio.sleep(0)
                if self._idle_turns == _TURNS_APART:
                    break
        finally:
            self._group = None
            group.set()
