"""Lets a replaced record go on serving while its successor is made ready."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable
from typing import Protocol

from gemmserve.engine.store.record import Record

LONGEST_WAIT = 60.0  # seconds, after which a successor takes over as it is

log = logging.getLogger("gemmserve")


class Warmer(Protocol):
    def is_in_use(self, record: Record) -> bool: ...

    def warm(self, old: Record, new: Record) -> None:
        """Prepares the new one for the requests that the old one has had. It may fail."""


class Successions:
    """Each runs once, on a thread of its own, however many learn of the change."""

    def __init__(self, succeed: Callable[[Record], None], forget: Callable[[Record], None]) -> None:
        self._succeed = succeed
        self._forget = forget
        self._running: dict[Record, tuple[threading.Thread, float]] = {}
        self._lock = threading.Lock()

    def begin(self, old: Record, wait: bool) -> None:
        """Call it again and again, or `wait`: only then is the old one dropped on time."""
        with self._lock:
            if old not in self._running:
                # No daemon, since the interpreter must not end under a kernel's compiler.
                thread = threading.Thread(target=self._run, args=[old], name="warm", daemon=False)
                thread.start()
                self._running[old] = thread, time.monotonic() + LONGEST_WAIT
            thread, end = self._running[old]
        if wait:
            thread.join(end - time.monotonic())
        if wait or time.monotonic() > end:
            self._forget(old)

    def _run(self, old: Record) -> None:
        try:
            self._succeed(old)
        except Exception as error:  # its first request will tell the same
            log.warning(
                "a replacement was not warmed", extra={"of": old.name, "problem": str(error)}
            )
        finally:
            self._forget(old)
            with self._lock:
                del self._running[old]
