"""Shares out the event loop's time under overload, so that probes and real work get theirs."""

from __future__ import annotations

import asyncio
import math
import random
import time
from collections import deque

LOOP_TURN = 0.005  # seconds of requests in one turn of the event loop
LONGEST_HOLD = 2.0  # seconds that a refusal may be kept waiting
_REFUSAL_GAP = 0.005


class Turns:
    """The event loop reads bodies and runs small requests, so a flood must queue for it."""

    def __init__(self) -> None:
        self._ahead: deque[asyncio.Future[None]] = deque()
        self._behind: deque[asyncio.Future[None]] = deque()
        self._ends = math.inf  # the present turn, if one has begun
        self._calling = False  # whether anybody waits
        self._served = 0  # of those who waited, since the last call

    def __len__(self) -> int:
        return len(self._ahead) + len(self._behind)

    async def take(self, later: float = 0.0, ahead: bool = False) -> None:
        """`later` is the seconds of work that this leads to outside the turn, which pays for it."""
        if (ahead or not self._calling) and self._has_time(later):
            return
        loop = asyncio.get_running_loop()
        while True:
            (self._ahead if ahead else self._behind).append(call := loop.create_future())
            if not self._calling:
                self._calling = True
                loop.call_soon(self._call)
            await call
            if self._has_time(later):
                self._served += 1
                return
            ahead = True

    def _has_time(self, later: float) -> bool:
        now = time.perf_counter()
        if now > self._ends:
            return False
        if self._ends == math.inf:
            self._ends = now + LOOP_TURN
            asyncio.get_running_loop().call_soon(setattr, self, "_ends", math.inf)
        self._ends -= later
        return True

    def _call(self) -> None:
        """A few more than the last turn had time for. Waking them all would cost a tenth of it."""
        for _ in range(min(self._served + self._served // 4 + 2, len(self))):
            if not (call := (self._ahead or self._behind).popleft()).done():
                call.set_result(None)
        self._served, self._calling = 0, len(self) > 0
        if self._calling:
            asyncio.get_running_loop().call_soon(self._call)


class Refusals:
    """Spaces refusals out, or clients that retry at once would take the time of real work."""

    def __init__(self) -> None:
        self._next = 0.0

    async def hold(self) -> None:
        now = time.perf_counter()
        hold = min(self._next - now, LONGEST_HOLD)
        self._next = now + max(hold, 0) + _REFUSAL_GAP
        if hold == LONGEST_HOLD:  # or a crowd that came together would come back together
            hold *= random.uniform(0.75, 1)
        if hold > 0:
            await asyncio.sleep(hold)
