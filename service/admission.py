"""What the server takes on, and how it turns the rest away cheaply. Only the event loop is here."""

from __future__ import annotations

import asyncio
from collections.abc import Hashable
from enum import Enum

from gemmserve.engine.devices.queue import DeviceQueue
from gemmserve.engine.errors import GemmserveError
from gemmserve.service.pacing import Refusals, Turns
from gemmserve.service.settings import ServerSettings

_SURGE = 64 << 20  # bytes in flight
_KINDS_REMEMBERED = 256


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
        self.turns, self.refusals = Turns(), Refusals()
        self._turned_away: dict[Hashable, tuple[DeviceQueue, float]] = {}
        self.arriving = 0  # requests whose bodies wait for their turn or are being read
        self._max_waiting = settings.max_queue
        self._waiting = dict.fromkeys(Lane, 0)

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

    def remember(self, kind: Hashable, queue: DeviceQueue, cost: float) -> None:
        """Where a request found no room, so that others of its kind can be refused unread."""
        if len(self._turned_away) == _KINDS_REMEMBERED:
            self._turned_away.clear()
        self._turned_away[kind] = queue, cost

    def fullness(self, kind: Hashable, ahead: int = 0) -> float:
        """Of what a new request would wait in, behind `ahead` more. From 1 on, there is no room."""
        line = (len(self.turns) + ahead) / self._max_waiting
        return max(line, self.queue_fullness(kind, self.arriving + ahead))

    def queue_fullness(self, kind: Hashable, ahead: int = 0) -> float:
        if kind not in self._turned_away:
            return 0.0
        queue, cost = self._turned_away[kind]
        if not len(queue):  # the next of this kind may well be for another device
            del self._turned_away[kind]
        return queue.fullness(cost, ahead)


def overloaded() -> GemmserveError:
    return GemmserveError("the server holds all the requests it can; retry shortly", "overloaded")
