"""What the server takes on, and how it turns the rest away cheaply. Only the event loop is here."""

from __future__ import annotations

import asyncio
import random
import time
from collections import deque
from collections.abc import Hashable
from enum import Enum

from gemmserve.engine.devices.queue import QueueFullError
from gemmserve.engine.errors import GemmserveError
from gemmserve.service.settings import ServerSettings

TURN = 0.008  # seconds of requests in one turn of the event loop
_REFUSAL_GAP, _LONGEST_HOLD = 0.005, 2.0  # seconds
_BRIEF_TURN = 0.003
_TURNS_TO_CONNECT = 6
_SURGE = 64 << 20  # bytes in flight
_KINDS_REMEMBERED = 256
_READING = 2e-9  # seconds to receive a byte into fresh memory, roughly


class Lane(Enum):
    """Kinds of work that leave the event loop, so that none waits behind another."""

    CODEC = 1  # bodies and answers
    BULK = 2  # those so large that they hold the interpreter, and much memory, for long
    PLAN = 3
    UPLOAD = 4  # importing, hashing and writing weights and models
    STORE = 5  # all other use of the disk


THREADS = {Lane.CODEC: 2, Lane.BULK: 1, Lane.PLAN: 2, Lane.UPLOAD: 4, Lane.STORE: 4}


class Budget:
    """The bytes that requests in progress may hold."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.reserved = 0
        self.peak = 0  # since `has_ebbed` was last asked
        self._highest = 0

    def has_ebbed(self) -> bool:
        """True once after each surge, when little has been claimed since it was last asked."""
        recent, self.peak = self.peak, self.reserved
        ebbed = self._highest >= _SURGE and recent < self._highest // 8
        self._highest = recent if ebbed else max(self._highest, recent)
        return ebbed


class Admission:
    def __init__(self, settings: ServerSettings) -> None:
        self.budget = Budget(settings.max_in_flight_size)
        self.seats = {lane: asyncio.Semaphore(count) for lane, count in THREADS.items()}
        self.turned_away: dict[Hashable, QueueFullError] = {}
        self._max_waiting = settings.max_queue
        self._waiting = dict.fromkeys(Lane, 0)
        self._deferred: deque[asyncio.Future[None]] = deque()
        self._calling = self._in_turn = False
        self._brief_turns = 0
        self._served = 0  # of the deferred, since they were last called
        self._turn_ends = self._next_refusal = 0.0

    def turn_is_over(self, received: int = 0) -> bool:
        """Whether a request must wait. Reading is done between turns, so it is charged to them."""
        return bool(self._deferred) or not self._take_share(received)

    async def await_turn(
        self, received: int = 0, accepted: bool = False, ahead: bool = False
    ) -> None:
        """The event loop reads bodies and runs small requests, so a flood must queue for it."""
        if len(self._deferred) >= self._max_waiting and not accepted:
            raise overloaded()
        join = self._deferred.appendleft if ahead else self._deferred.append
        loop = asyncio.get_running_loop()
        while True:
            join(call := loop.create_future())
            if not self._calling:
                self._calling = True
                loop.call_soon(self._call_deferred)
            await call
            if self._take_share(received):
                self._served += 1
                return
            join = self._deferred.appendleft

    def hurry(self) -> None:
        """A new connection may be a probe's, and takes several turns to get to its request."""
        self._brief_turns = _TURNS_TO_CONNECT

    def _take_share(self, received: int) -> bool:
        now = time.perf_counter()
        if not self._in_turn:
            self._turn_ends = now + (_BRIEF_TURN if self._brief_turns else TURN)
            self._in_turn, self._brief_turns = True, max(self._brief_turns - 1, 0)
            asyncio.get_running_loop().call_soon(setattr, self, "_in_turn", False)
        elif now > self._turn_ends:
            return False
        self._turn_ends -= received * _READING
        return True

    def _call_deferred(self) -> None:
        """A few more than the last turn had time for. Waking them all would cost a tenth of it."""
        for _ in range(min(self._served + self._served // 4 + 4, len(self._deferred))):
            if not (call := self._deferred.popleft()).done():
                call.set_result(None)
        self._served, self._calling = 0, bool(self._deferred)
        if self._calling:
            asyncio.get_running_loop().call_soon(self._call_deferred)

    async def take_seat(self, lane: Lane, accepted: bool) -> bool:
        """Whether it had to wait. What was `accepted` before is never turned away."""
        waits = self.seats[lane].locked()
        if self._waiting[lane] >= self._max_waiting and not accepted:
            raise overloaded()
        self._waiting[lane] += 1
        try:
            await self.seats[lane].acquire()
        finally:
            self._waiting[lane] -= 1
        return waits

    def remember(self, kind: Hashable, refusal: QueueFullError) -> None:
        """Has requests of this kind refused unread, for as long as that queue stays full."""
        if len(self.turned_away) == _KINDS_REMEMBERED:
            self.turned_away.clear()
        self.turned_away[kind] = QueueFullError(refusal.queue, refusal.cost)  # without its frames

    def check(self, kind: Hashable) -> None:
        if (last := self.turned_away.get(kind)) is not None:
            if not last.queue.has_room(last.cost):
                raise QueueFullError(last.queue, last.cost)
            del self.turned_away[kind]

    async def pace_refusal(self) -> None:
        """Spaces refusals out, or clients that retry at once would take the time of real work."""
        now = time.perf_counter()
        hold = min(self._next_refusal - now, _LONGEST_HOLD)
        self._next_refusal = now + max(hold, 0) + _REFUSAL_GAP
        if hold == _LONGEST_HOLD:  # or a crowd that came together would come back together
            hold *= random.uniform(0.75, 1)
        if hold > 0:
            await asyncio.sleep(hold)


def overloaded() -> GemmserveError:
    return GemmserveError("the server holds all the requests it can; retry shortly", "overloaded")
