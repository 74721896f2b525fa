"""Threads for what would block the event loop, other than the kernels."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import copy_context
from enum import Enum, auto
from functools import partial
from typing import Any, TypeVar

Result = TypeVar("Result")


class Work(Enum):
    """Each kind has threads of its own, so that none waits behind another."""

    CODEC = auto()  # decoding bodies and encoding answers
    BULK = auto()  # those so large that they hold the interpreter, and much memory, for long
    PLAN = auto()
    QUERY = auto()  # tokenizing a few short texts
    TEXTS = auto()  # tokenizing any more
    UPLOAD = auto()  # importing, hashing and writing weights and models
    STORE = auto()  # all other use of the store and the disk


THREADS = {Work.CODEC: 2, Work.BULK: 1, Work.PLAN: 2, Work.UPLOAD: 4, Work.STORE: 4}
THREADS |= {Work.QUERY: 2, Work.TEXTS: 2}


class Threads:
    """Those of one kind of work. Only the event loop calls it."""

    def __init__(self, kind: Work, max_waiting: int) -> None:
        self.free = THREADS[kind]  # below zero, that many are waiting
        self._max_waiting = max_waiting
        self._executor = ThreadPoolExecutor(self.free, f"offload-{kind.name.lower()}")

    @property
    def is_full(self) -> bool:
        return self.free <= -self._max_waiting

    def submit(self, work: Callable[[], Result]) -> asyncio.Future[Result]:
        """The work runs in the caller's context, so that it logs under its request's id."""
        done = asyncio.wrap_future(self._executor.submit(copy_context().run, work))
        self.free -= 1
        done.add_done_callback(self._count_done)
        return done

    def close(self) -> None:
        self._executor.shutdown(cancel_futures=True)

    def _count_done(self, _: object) -> None:
        self.free += 1


class SharedTrips:
    """Takes brief pieces of work to a thread together, since a trip costs more than each of them.

    A piece waits only for the trip that is under way. Only the event loop calls it.
    """

    def __init__(self, threads: Threads) -> None:
        self.waiting: list[tuple[Callable[[], Any], asyncio.Future[Any]]] = []
        self._threads = threads
        self._is_under_way = False

    def submit(self, work: Callable[[], Result]) -> asyncio.Future[Result]:
        loop = asyncio.get_running_loop()
        done: asyncio.Future[Result] = loop.create_future()
        self.waiting.append((partial(copy_context().run, work), done))
        if not self._is_under_way:
            self._is_under_way = True
            loop.call_soon(self._leave)  # after the other requests of this turn
        return done

    def _leave(self) -> None:
        pieces, self.waiting = self.waiting, []
        outcomes: list[Callable[[], None]] = []

        def run() -> None:
            for work, done in pieces:
                try:
                    outcomes.append(partial(done.set_result, work()))
                except Exception as error:
                    outcomes.append(partial(done.set_exception, error))

        def come_back(_: object) -> None:
            for settle in outcomes:
                with suppress(asyncio.InvalidStateError):  # its request was cancelled
                    settle()
            self._is_under_way = bool(self.waiting)
            if self.waiting:
                self._leave()

        self._threads.submit(run).add_done_callback(come_back)
