"""Reads the one message of a unary request, within the limits on memory and on stalls.

gRPC tells a message's size only when all of it is in memory, has one limit on that for all methods,
and cannot take a read back. So whoever reads must first claim room for the largest message.
"""

from __future__ import annotations

import asyncio

from gemmserve.engine.errors import GemmserveError
from gemmserve.service.grpc.rpc import Rpc
from gemmserve.service.pipeline.call import overloaded
from gemmserve.service.settings import ServerSettings

_SHARE = 3 / 8  # of the budget. Streams may hold a half, and some must be left to work in
_TURNS_APART = 6  # of the event loop, within which grpcio hands over a request that has arrived
_MOST_TURNS = 64


class Receiver:
    """It reads a few messages at once. Flow control holds the others back."""

    def __init__(self, settings: ServerSettings) -> None:
        self._largest = settings.grpc_limit
        at_once = max(int(settings.max_in_flight_size * _SHARE / self._largest), 1)
        self._places = asyncio.Semaphore(at_once)
        self._room = settings.max_queue  # for those that wait for a place
        self._stall = settings.stall_timeout
        self._loop = asyncio.get_running_loop()
        self._group: list[asyncio.Future[None]] = []
        self._idle_turns = 0  # since a request last began or was read

    async def receive(self, rpc: Rpc) -> bytes:
        if not self._room:
            raise overloaded()
        self._room -= 1
        self._idle_turns = 0
        try:
            await self._places.acquire()
        finally:
            self._room += 1
        try:
            rpc.call.reserve(self._largest)
            data = required(await rpc.read(self._stall))
        finally:
            self._places.release()
        rpc.call.reserve(len(data) - self._largest)
        self._idle_turns = 0
        await self._gather()
        return data

    def _gather(self) -> asyncio.Future[None]:
        """Lets the requests that have already arrived catch up, to go on together and share a run.

        Each brief job would otherwise be done before grpcio showed us the next. This never sleeps,
        and a message that is still on its way holds nobody up.
        """
        if not self._group:
            self._loop.call_soon(self._count_turn, _MOST_TURNS)
        self._group.append(waiting := self._loop.create_future())
        return waiting

    def _count_turn(self, left: int) -> None:
        self._idle_turns += 1
        if left and self._idle_turns < _TURNS_APART:
            self._loop.call_soon(self._count_turn, left - 1)
            return
        group, self._group = self._group, []
        for waiting in group:
            if not waiting.cancelled():
                waiting.set_result(None)


def required(data: bytes | None) -> bytes:
    if data is None:
        raise GemmserveError("the request has no message", "unreadable")
    return data
