"""Polls the store from a thread of its own, so that requests need not."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from gemmserve.engine.errors import GemmserveError

_HANG_TIMEOUT = 10.0  # seconds; a call to a network folder may hang, and cannot be given a timeout
_LAST_WAIT = 0.5  # for such a call, when closing
_REFRESHES_PER_WRITE_CHECK = 30  # it costs a bucket's owner ten times what a read does

log = logging.getLogger("gemmserve")


class Monitor:
    def __init__(
        self, refresh: float, poll: Callable[[], None], check_writable: Callable[[], None]
    ) -> None:
        """Both callables raise on a fault. What `poll` acts on is seen within `refresh` seconds."""
        self.period = refresh / 2  # the other half is for the store to answer
        self.write_problem: GemmserveError | None = None  # why nothing can be stored, if so
        self._poll = poll
        self._check_writable = check_writable
        self._next_write_check = 0.0
        self._failure: str | None = None
        self._polling_since: float | None = None
        self._trying = threading.Lock()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="store", daemon=True)

    @property
    def problem(self) -> str | None:
        """Why the store is down, if it is."""
        since = self._polling_since
        hangs = since is not None and time.monotonic() - since > _HANG_TIMEOUT
        return self._failure or ("the store does not answer; retry later" if hangs else None)

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Lets one thread at a time try a store that is down, so that the rest go on serving."""
        if (problem := self.problem) is None:
            yield
            return
        if not self._trying.acquire(blocking=False):
            raise GemmserveError(problem, "store_down")
        try:
            yield
        finally:
            self._trying.release()

    @contextmanager
    def writing(self) -> Iterator[None]:
        """A change that fails, or succeeds against expectation, brings the next check forward."""
        try:
            yield
        except GemmserveError as error:
            if error.code in ("store_down", "store_full"):
                self._next_write_check = 0.0
            raise
        if self.write_problem:
            self._next_write_check = 0.0

    def start(self) -> None:
        self._try_writing()
        self._thread.start()

    def close(self) -> None:
        self._closing.set()
        if self._thread.is_alive():
            self._thread.join(_LAST_WAIT)

    def _try_writing(self) -> None:
        self._next_write_check = time.monotonic() + 2 * self.period * _REFRESHES_PER_WRITE_CHECK
        try:
            self._check_writable()
        except GemmserveError as error:
            if self.write_problem is None:
                log.warning("the store cannot be written", extra={"problem": str(error)})
            self.write_problem = error
        else:
            self.write_problem = None

    def _run(self) -> None:
        start = time.monotonic()
        while not self._closing.wait(start + self.period - time.monotonic()):
            start = self._polling_since = time.monotonic()
            try:
                self._poll()
                if start >= self._next_write_check:
                    self._try_writing()
            except Exception as error:
                if self._failure is None:
                    cause = str(error.__cause__ or error).partition("\n")[0]
                    log.error("the store is down", extra={"problem": cause})
                self._failure = str(error)
            else:
                if self._failure is not None:
                    log.info("the store has recovered")
                self._failure = None
            self._polling_since = None
