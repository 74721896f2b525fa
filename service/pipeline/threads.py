"""Threads for what would block the event loop, other than the kernels."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from enum import Enum, auto
from typing import TypeVar

from gemmserve.kernels.cpu import default_threads

Result = TypeVar("Result")


class Work(Enum):
    """Each kind has threads of its own, so that none waits behind another."""

    CODEC = auto()  # decoding bodies and encoding answers
    BULK = auto()  # those so large that they hold the interpreter, and much memory, for long
    PLAN = auto()
    QUERY = auto()  # tokenizing a few short texts
    TEXTS = auto()  # tokenizing any more, and loading text models
    IMAGES = auto()  # decoding and resizing them
    UPLOAD = auto()  # importing, hashing and writing weights and models
    STORE = auto()  # all other use of the store and the disk


THREADS = {Work.CODEC: 2, Work.BULK: 1, Work.PLAN: 2, Work.UPLOAD: 4, Work.STORE: 4}
THREADS |= {Work.QUERY: 2, Work.TEXTS: 2, Work.IMAGES: min(max(default_threads(), 2), 8)}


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
