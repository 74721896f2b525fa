"""Keeps a crowd of new connections from holding up a probe that connects just after it.

The system hands over connections in their order, and even to refuse a request takes several times
as long as to accept one. So accepting comes first, and a probe is answered as soon as it is seen.
"""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Callable

PER_TURN = 32  # of the event loop: connections that are accepted, or else requests that are begun


class Arrivals:
    """The first requests of new connections, other than GET and HEAD. Only the loop calls it."""

    def __init__(self) -> None:
        self.accepted = 0  # connections, since the line last moved
        self._line: deque[Callable[[], None]] = deque()

    def join(self, begin: Callable[[], None]) -> None:
        if not self._line:
            self.accepted = 0
            asyncio.get_running_loop().call_soon(self._move)
        self._line.append(begin)

    def _move(self) -> None:
        count, self.accepted = min(max(PER_TURN - self.accepted, 1), len(self._line)), 0
        if len(self._line) > count:
            asyncio.get_running_loop().call_soon(self._move)
        for _ in range(count):
            self._line.popleft()()
