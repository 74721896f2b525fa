"""Drops jobs as their deadlines pass, whether they wait or run."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable

from gemmserve.engine.runtime.job import Job

_INTERVAL = 0.02  # seconds between looks


class Deadlines:
    """One thread, which exists only while some job has a deadline."""

    def __init__(self, accepted: Callable[[], list[Job]], drop: Callable[[Job], None]) -> None:
        self._accepted = accepted
        self._drop = drop
        self._lock = threading.Lock()
        self._watching = False

    def watch(self, job: Job) -> None:
        """Called once a job is among the accepted ones."""
        if job.deadline < math.inf:
            with self._lock:
                if not self._watching:
                    threading.Thread(target=self._run, name="deadlines", daemon=True).start()
                    self._watching = True

    def _run(self) -> None:
        while self._drop_late():
            time.sleep(_INTERVAL)

    def _drop_late(self) -> bool:
        """Whether there may be more to drop later."""
        with self._lock:
            jobs = [job for job in self._accepted() if job.deadline < math.inf]
            self._watching = bool(jobs)
        now = time.perf_counter()
        for job in jobs:
            if now > job.deadline:
                self._drop(job)
        return bool(jobs)
