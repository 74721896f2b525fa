"""What the server takes on, and how it turns the rest away cheaply. Only the event loop is here."""

from __future__ import annotations

import asyncio
from collections.abc import Hashable
from enum import Enum
from typing import NamedTuple

from gemmserve.engine.errors import GemmserveError
from gemmserve.engine.runtime.queue import DeviceQueue
from gemmserve.engine.tensors.safetensors import header_end
from gemmserve.service.pacing import Refusals, Turns
from gemmserve.service.settings import ServerSettings

_SURGE = 64 << 20  # bytes in flight
_KINDS_REMEMBERED = 256
_FORMS_REMEMBERED = 16  # of a kind; with more, it is not worth reading each to see its cost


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


class _TurnedAway(NamedTuple):
    queue: DeviceQueue
    cost: float
    forms: set[int]  # hashes


class Admission:
    def __init__(self, settings: ServerSettings) -> None:
        self.budget = Budget(settings.max_in_flight_size)
        self.seats = {lane: asyncio.Semaphore(count) for lane, count in THREADS.items()}
        self.turns, self.refusals = Turns(), Refusals()
        self._turned_away: dict[Hashable, _TurnedAway] = {}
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

    def remember(self, kind: Hashable, body_start: bytes, queue: DeviceQueue, cost: float) -> None:
        """Where a request found no room, so that others of its kind can be refused unread."""
        if len(self._turned_away) == _KINDS_REMEMBERED:
            self._turned_away.clear()
        forms = self._turned_away[kind].forms if kind in self._turned_away else set()
        if len(forms) < _FORMS_REMEMBERED:
            forms.add(hash(form_in(body_start)))
        self._turned_away[kind] = _TurnedAway(queue, cost, forms)

    def fullness(self, kind: Hashable, body_start: bytes, ahead: int = 0) -> float:
        """Of what a new request would wait in, behind `ahead` more. From 1 on, there is no room."""
        line = (len(self.turns) + ahead) / self._max_waiting
        return max(line, self.queue_fullness(kind, body_start, self.arriving + ahead))

    def queue_fullness(self, kind: Hashable, body_start: bytes, ahead: int = 0) -> float:
        if kind not in self._turned_away:
            return 0.0
        queue, cost, forms = self._turned_away[kind]
        if not len(queue):  # the next of this kind may well be for another device
            del self._turned_away[kind]
        form = form_in(body_start)
        may_differ = form and hash(form) not in forms and len(forms) < _FORMS_REMEMBERED
        return 0.0 if may_differ else queue.fullness(cost, ahead)


def form_in(body_start: bytes) -> bytes:
    """Its safetensors header, if whole. That names weights, shapes and options, and so the cost."""
    end = header_end(body_start)
    return body_start[:end] if end <= len(body_start) else b""


def overloaded() -> GemmserveError:
    return GemmserveError("the server holds all the requests it can; retry shortly", "overloaded")
