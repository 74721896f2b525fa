"""Runs the engine's jobs from the event loop: brief ones in place, and others on their device."""

from __future__ import annotations

import asyncio
import time

from gemmserve.engine.runtime.job import Job
from gemmserve.engine.runtime.manager import DeviceManager
from gemmserve.service.pipeline.call import Call

_MOST_IN_PLACE = 0.008  # seconds that one turn's brief jobs would take one by one


class Jobs:
    def __init__(self, manager: DeviceManager) -> None:
        self._manager = manager
        self._brief: list[Job] = []

    async def finish(self, call: Call, job: Job) -> None:
        """Returns when the job has its results or its error."""
        if time.perf_counter() < job.deadline and self._is_brief(job):
            self._brief.append(job)
            # Requests that have already arrived get here within two turns, and share the run.
            await asyncio.sleep(0)
            await asyncio.sleep(0)
            if job in self._brief:
                self._run_brief()
        if not job.done:
            await self._queue(call, job)

    def _is_brief(self, job: Job) -> bool:
        """Placing a job costs more than a small product, so one like the last goes with that."""
        if self._brief and (last := self._brief[-1]).plan is job.plan:
            job.device, job.cost = last.device, last.cost
            return True
        return self._manager.is_brief(job)

    def _run_brief(self) -> None:
        jobs, self._brief = self._brief, []
        if sum(job.cost for job in jobs) < _MOST_IN_PLACE:
            self._manager.run_in_place(jobs)

    async def _queue(self, call: Call, job: Job) -> None:
        loop = asyncio.get_running_loop()
        done: asyncio.Future[None] = loop.create_future()
        job.on_done = lambda: loop.call_soon_threadsafe(_settle, done)
        job.deadline = call.deadline  # its client may have gone meanwhile
        self._manager.submit(job)
        call.on_abandoned = lambda: self._manager.abandon(job)
        try:
            await done
        finally:
            call.on_abandoned = None
            if not job.done:  # its task was cancelled
                self._manager.abandon(job)


def _settle(done: asyncio.Future[None]) -> None:
    if not done.done():
        done.set_result(None)
