"""Looks at the store from a thread of its own, so that requests need not."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from gemmserve.engine.errors import GemmserveError

_PATIENCE = 10.0  # seconds; a call to a network folder may hang, and cannot be given a timeout
_LAST_WAIT = 0.5  # for such a call, when closing

log = logging.getLogger("gemmserve")


class Watch:
    def __init__(self, refresh: float, look: Callable[[], None]) -> None:
        """`look` raises if the store is down. What it acts on is seen within `refresh` seconds."""
        self.period = refresh / 2  # the other half is for the store to answer
        self._look = look
        self._failure: str | None = None
        self._looking_since: float | None = None
        self._trying = threading.Lock()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="store", daemon=True)

    @property
    def problem(self) -> str | None:
        """Why the store is down, if it is."""
        since = self._looking_since
        hangs = since is not None and time.monotonic() - since > _PATIENCE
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

    def start(self) -> None:
        self._thread.start()

    def close(self) -> None:
        self._closing.set()
        if self._thread.is_alive():
            self._thread.join(_LAST_WAIT)

    def _run(self) -> None:
        start = time.monotonic()
        while not self._closing.wait(start + self.period - time.monotonic()):
            start = self._looking_since = time.monotonic()
            try:
                self._look()
            except Exception as error:
                if self._failure is None:
                    cause = str(error.__cause__ or error).partition("\n")[0]
                    log.error("the store is down", extra={"problem": cause})
                self._failure = str(error)
            else:
                if self._failure is not None:
                    log.info("the store has recovered")
                self._failure = None
            self._looking_since = None
