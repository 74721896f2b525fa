"""A device's bounded queue, and the threads that serve it."""

from __future__ import annotations

import os
import threading
import time
from collections import deque
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import NamedTuple

from gemmserve.engine.errors import GemmserveError
from gemmserve.engine.runtime.device import Device
from gemmserve.engine.runtime.job import TURN, Job
from gemmserve.engine.settings import EngineSettings

SHORT = 0.01  # seconds: a job like this need not wait for longer ones to end
_NEARLY_SHORT = 2 * SHORT  # or a forecast that wavers about SHORT would fill the queue twice


def closed() -> GemmserveError:
    return GemmserveError("the engine has been closed", "draining")


class _Turn(NamedTuple):
    """The jobs that hold one slot."""

    jobs: list[Job]
    cost: float
    scratch: int
    thread: int


class DeviceQueue:
    """First come, first served, with three exceptions.

    A job takes along those behind it that differ only in their rows; no job waits for a batch
    to fill. Between its slices, a long job lets shorter ones pass. And when long jobs hold every
    slot, one extra thread runs the short ones, unless they are only more of what is running.

    A job also waits while its scratch memory would not fit beside that of the running ones.
    """

    niceness = 0  # of its threads, over that of the process. Only Linux has one for each thread

    def __init__(
        self,
        device: Device,
        settings: EngineSettings,
        run: Callable[[DeviceQueue, list[Job]], None],
    ) -> None:
        self.device = device
        self.backlog = 0.0  # forecast seconds of all that waits or runs
        self._pace = 1.0  # the share of their forecast that jobs have taken lately, in batches
        self._settings = settings
        self._run = run
        self._waiting: deque[Job] = deque()
        self._running: list[_Turn] = []
        self._free_scratch: int = settings.max_scratch_size
        self._short_waiting = 0
        self._changed = threading.Condition(threading.Lock())
        self._workers: list[threading.Thread] = []
        self._idle = 0
        self._closed = False

    def __len__(self) -> int:
        return len(self._waiting)

    def has_room(self, cost: float) -> bool:
        """Short jobs are counted apart, so that a flood of long ones does not shut them out."""
        limits, waiting = self._settings, len(self._waiting)
        if cost <= SHORT:
            return self._short_waiting < limits.max_queue
        return not waiting or (waiting < limits.max_queue and self._ahead(cost) < limits.max_wait)

    @property
    def running(self) -> int:
        return len(self._running)

    @property
    def wait(self) -> float:
        """Seconds by which the work already here should delay a new job."""
        load = min(1.0, len(self._running) / self.device.slots + len(self._waiting))
        return self.backlog * self._pace * load

    def accepted(self) -> list[Job]:
        """Every job that waits or runs."""
        with self._changed:
            return [*self._waiting, *(job for turn in self._running for job in turn.jobs)]

    def run_here(self, job: Job) -> bool:
        """Runs a job on the caller's thread, if a slot is free and nobody is waiting for it."""
        scratch = job.plan.scratch_bytes
        with self._changed:
            if self._closed:
                raise closed()
            if self._waiting or self.running >= self.device.slots or scratch > self._free_scratch:
                return False
            turn = self._begin_turn([job])
            self.backlog += job.cost
        try:
            self._run(self, [job])
        finally:
            self._end_turn(turn)
        return True

    def push(self, job: Job, accepted: bool = False) -> None:
        """A job that was `accepted` before is never turned away for lack of room."""
        with self._changed:
            if self._closed:
                raise closed()
            if not (accepted or self.has_room(job.cost)):
                raise GemmserveError(
                    f"{len(self)} requests are already waiting for {self.device.id}; retry shortly",
                    "overloaded",
                )
            job.waiting_since = time.perf_counter()
            if job.rows_done:  # taking turns with its equals would only make all of them late
                shorter = [other for other in self._waiting if other.cost < job.cost]
                longer = [other for other in self._waiting if other.cost >= job.cost]
                self._waiting = deque([*shorter, job, *longer])
            else:
                self._waiting.append(job)
            self._short_waiting += job.cost <= _NEARLY_SHORT
            self.backlog += job.cost
            self._wake()

    def remove(self, job: Job) -> bool:
        """Whether the job was still waiting."""
        with self._changed:
            if job not in self._waiting:
                return False
            self._take_out(job)
            self.backlog -= job.cost
            self._wake()  # it may have held up others, while it waited for scratch memory
            return True

    def batch_with(self, first: Job, others: Collection[Job], seconds: float = TURN) -> list[Job]:
        """A job, and those of the others that can run as one with it within these seconds."""
        jobs = [first]
        if len(others) < 2 or not first.plan.row_fields:
            return jobs
        seconds -= first.cost
        scratch = self._free_scratch - first.plan.scratch_bytes
        spare = 1 - first.batch_share(self.device)
        for job in others:
            if len(jobs) == self._settings.max_batch or spare <= 0:
                break
            plan = job.plan
            fits = job is not first and job.cost <= seconds and plan.scratch_bytes <= scratch
            if fits and first.can_join(job) and (share := job.batch_share(self.device)) <= spare:
                jobs.append(job)
                seconds -= job.cost
                spare -= share
                scratch -= plan.scratch_bytes
        return jobs

    def close(self) -> None:
        """Waits for the jobs that were accepted, with all their slices."""
        while not self._close_if_idle():
            time.sleep(0.002)
        for worker in self._workers:
            worker.join()
        for job in list(self._waiting):  # behind a run that this very call has interrupted
            if self.remove(job):
                job.finish(closed())

    def _close_if_idle(self) -> bool:
        ours = threading.get_ident()  # a signal's handler may close in the midst of a run
        with self._changed:
            if not self._next_job()[0] and all(turn.thread == ours for turn in self._running):
                self._closed = True
                self._changed.notify_all()
            return self._closed

    def _ahead(self, cost: float) -> float:
        """Seconds of work before a new job. One that takes a single turn passes sliced ones."""
        if cost > TURN or self.backlog < self._settings.max_wait:
            return self.backlog
        jobs = (*list(self._waiting), *(job for turn in list(self._running) for job in turn.jobs))
        return sum(job.turn_cost for job in jobs)

    def _wake(self) -> None:
        if self._next_job()[0] is None:  # a thread woken in vain would take the interpreter lock
            return
        if self._idle:
            self._idle -= 1
            self._changed.notify()
        elif len(self._workers) <= self.device.slots:
            worker = threading.Thread(target=self._work, name=self.device.id, daemon=True)
            self._workers.append(worker)
            worker.start()

    def _work(self) -> None:
        if self.niceness:
            usual = os.getpriority(os.PRIO_PROCESS, os.getpid())
            with suppress(OSError):  # a sandbox may forbid it
                os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), usual + self.niceness)
        while self._take_turn():
            pass

    def _take_turn(self) -> bool:
        with self._changed:
            while not (jobs := self._next_jobs()):
                if self._closed:
                    return False
                self._idle += 1
                self._changed.wait()
            turn = self._begin_turn(jobs)
            self._wake()
        now = time.perf_counter()
        for job in jobs:
            job.queue += now - job.waiting_since
        try:
            self._run(self, jobs)
        finally:
            share = (time.perf_counter() - now) / turn.cost if len(jobs) > 1 else 1.0
            self._pace += (min(share, 1.0) - self._pace) / 8
            self._end_turn(turn, wake=False)
        return True

    def _begin_turn(self, jobs: list[Job]) -> _Turn:
        cost, scratch = sum(job.cost for job in jobs), sum(job.plan.scratch_bytes for job in jobs)
        turn = _Turn(jobs, cost, scratch, threading.get_ident())
        self._running.append(turn)
        self._free_scratch -= turn.scratch
        return turn

    def _end_turn(self, turn: _Turn, wake: bool = True) -> None:
        with self._changed:
            self._running.remove(turn)
            self._free_scratch += turn.scratch
            self.backlog = self.backlog - turn.cost if self._running or self._waiting else 0.0
            if wake:
                self._wake()

    def _next_job(self) -> tuple[Job | None, float]:
        """That which may start now, and the seconds that a batch with it may take."""
        slots = self.device.slots
        if len(self._running) < slots:
            first, room = next(iter(self._waiting), None), TURN
        elif len(self._running) == slots and all(turn.cost > SHORT for turn in self._running):
            plans = {turn.jobs[0].plan.serial for turn in self._running}
            others = (job for job in self._waiting if job.plan.serial not in plans)
            first, room = next((job for job in others if job.cost <= SHORT), None), SHORT
        else:
            first, room = None, 0.0
        return first if first and first.plan.scratch_bytes <= self._free_scratch else None, room

    def _next_jobs(self) -> list[Job]:
        first, room = self._next_job()
        jobs = self.batch_with(first, self._waiting, room) if first else []
        for job in jobs:
            self._take_out(job)
        return jobs

    def _take_out(self, job: Job) -> None:
        self._waiting.remove(job)
        self._short_waiting -= job.cost <= _NEARLY_SHORT
