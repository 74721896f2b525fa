"""Reads the one message of a unary request, within the limits on memory and on stalls.

gRPC tells a message's size only when all of it is in memory, has one limit on that for all methods,
and cannot take a read back. So whoever reads must first claim room for the largest message.
"""

from __future__ import annotations

import asyncio
from weakref import WeakValueDictionary

from gemmserve.engine.errors import GemmserveError
from gemmserve.service.grpc.rpc import Rpc
from gemmserve.service.pipeline.call import overloaded
from gemmserve.service.settings import ServerSettings

_SHARE = 3 / 8  # of the budget. Streams may hold a half, and some must be left to work in
_FEW = 2  # calls at once, whose connections are not worth the time to tell apart
_TURNS_APART = 6  # of the event loop, within which grpcio hands over a request that has arrived
_MOST_TURNS = 64


class Receiver:
    """It reads a few messages at once. Flow control holds the others back."""

    def __init__(self, settings: ServerSettings) -> None:
        self._largest = settings.grpc_limit
        at_once = max(int(settings.max_in_flight_size * _SHARE / self._largest), 1)
        self._places = asyncio.Semaphore(at_once)
        self._share = max(at_once * 2 // 3 - _FEW, 1)  # further places for one connection
        self._shares: WeakValueDictionary[object, asyncio.Semaphore] = WeakValueDictionary()
        self._count, self._most = 0, at_once + settings.max_queue  # that are read, or wait for it
        self._stall = settings.stall_timeout
        self._loop = asyncio.get_running_loop()
        self._group: list[asyncio.Future[None]] = []
        self._idle_turns = 0  # since a request last began or was read

    async def receive(self, rpc: Rpc) -> bytes:
        if self._count == self._most:
            raise overloaded()
        self._count += 1
        self._idle_turns = 0
        try:
            if self._count <= _FEW:
                data = await self._read(rpc)
            else:  # so that a client that freezes with many calls leaves places for the others
                async with self._shares.setdefault(rpc.client(), asyncio.Semaphore(self._share)):
                    data = await self._read(rpc)
        finally:
            self._count -= 1
        self._idle_turns = 0
        await self._gather()
        return data

    async def _read(self, rpc: Rpc) -> bytes:
        await self._places.acquire()
        try:
            rpc.call.reserve(self._largest)
            data = required(await rpc.read(self._stall))
        finally:
            self._places.release()
        rpc.call.reserve(len(data) - self._largest)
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
