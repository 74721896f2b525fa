"""Starts devices beside the others' work, and holds the jobs that only they may take."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Sequence

from gemmserve.engine.errors import GemmserveError
from gemmserve.engine.runtime.device import Device
from gemmserve.engine.runtime.job import Job


class Starts:
    def __init__(self, most_held: int, started: Callable[[Device, list[Job]], None]) -> None:
        """`started` gets each device, up or not, and the jobs that need wait no longer."""
        self.held: dict[Job, Sequence[Device]] = {}  # each with the devices that it allows
        self._most_held, self._started = most_held, started
        self._threads: list[threading.Thread] = []
        self._lock = threading.Lock()

    def begin(self, device: Device) -> None:
        device.is_starting, device.problem = True, "it is starting, and compiles its kernels"
        self._threads.append(threading.Thread(target=self._start, args=[device], name="start"))
        self._threads[-1].start()

    def hold(self, job: Job, allowed: Sequence[Device]) -> bool:
        """Whether the job has to wait for a start, and now does."""
        with self._lock:
            if not must_wait(allowed):
                return False
            if len(self.held) >= self._most_held:
                message = f"{len(self.held)} requests are already waiting for a GPU to start"
                raise GemmserveError(f"{message}; retry shortly, or use device auto", "overloaded")
            self.held[job] = allowed
            return True

    def remove(self, job: Job) -> bool:
        """Whether the job was still held."""
        with self._lock:
            return self.held.pop(job, None) is not None

    def wait_for_held(self) -> None:
        while self.held:
            time.sleep(0.01)

    def wait(self) -> None:
        for thread in self._threads:
            thread.join()

    def _start(self, device: Device) -> None:
        device.start()
        with self._lock:
            device.is_starting = False
            jobs = [job for job, allowed in self.held.items() if not must_wait(allowed)]
            for job in jobs:
                del self.held[job]
        self._started(device, jobs)


def must_wait(allowed: Sequence[Device]) -> bool:
    return not any(device.up for device in allowed) and any(one.is_starting for one in allowed)
