"""The device manager: places jobs, runs them in batches or slices, and moves them on a fault."""

from __future__ import annotations

import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import cache, partial
from weakref import WeakKeyDictionary

from gemmserve.engine.compile.plan import Plan
from gemmserve.engine.errors import GemmserveError, invalid, too_large, too_late
from gemmserve.engine.runtime.deadlines import Deadlines
from gemmserve.engine.runtime.device import CompiledPlan, Device
from gemmserve.engine.runtime.interrupts import LONG, interruptibly, wait_for
from gemmserve.engine.runtime.job import Job, share_outputs
from gemmserve.engine.runtime.placement import choose, eligible
from gemmserve.engine.runtime.plans import PlanCache
from gemmserve.engine.runtime.pool import OverBudgetError
from gemmserve.engine.runtime.queue import DeviceQueue, closed
from gemmserve.engine.runtime.recovery import Recovery
from gemmserve.engine.runtime.starts import Starts, must_wait
from gemmserve.engine.settings import EngineSettings
from gemmserve.kernels.backend import (
    NOT_FINITE,
    BadValueError,
    DeviceFaultError,
    Executable,
    NotFiniteError,
    StopFlag,
    StoppedError,
    Timing,
)
from gemmserve.kernels.buffers import Array
from gemmserve.kernels.cpu import lock_waits
from gemmserve.kernels.program import Program

HANDOVER = 0.0002  # seconds to pass a job to another thread and back, roughly
_LONGEST_IN_PLACE = 0.001


class DeviceManager:
    def __init__(
        self, devices: Sequence[Device], plans: PlanCache, settings: EngineSettings, no_opencl: str
    ) -> None:
        self.queues = [DeviceQueue(device, settings, self._take_turn) for device in devices]
        self._plans = plans
        self._eligible = cache(lambda wanted: eligible(self.queues, wanted, no_opencl))
        self._recovery = Recovery()
        self._deadlines = Deadlines(self._accepted, self.abandon)
        self._closing = False
        self._uses: WeakKeyDictionary[Program, int] = WeakKeyDictionary()
        self._starts = Starts(settings.max_queue, self._started)
        for device in sorted(devices, key=lambda device: device.starts_later):
            if device.starts_later:  # after the others, whose timing it would disturb
                self._starts.begin(device)
            else:
                device.start()
                self._started(device, [])

    @property
    def devices(self) -> list[Device]:
        return [queue.device for queue in self.queues]

    def await_starts(self) -> None:
        """Blocks until every device has had its first start."""
        self._starts.wait()

    def check(self, plan: Plan) -> None:
        """Raises what running the plan would, if no device that it allows could ever run it."""
        candidates = self._eligible(plan.device)
        if all(queue.device.up for queue in candidates):
            choose(candidates, plan)

    def prepare(self, plan: Plan) -> tuple[Device, CompiledPlan]:
        """Compiles a plan, and prepares its weights, on the device that would run it."""
        if must_wait(self._allowed(plan)):
            self.await_starts()
        device = choose(self._eligible(plan.device), plan).device
        try:
            return device, device.configure(plan)
        except Exception as error:
            raise self.explain(device, plan, error) from None

    def run(self, job: Job) -> None:
        """Blocks until the job is done. It runs on this thread, unless it has to wait."""
        finished = threading.Lock()
        finished.acquire()
        job.on_done = finished.release
        queue = None if self._hold(job) else self._assign(job, 0.0)
        try:
            if queue is not None:
                here = partial(queue.run_here, job)
                if not (interruptibly(here) if job.cost > LONG else here()):
                    self._push(queue, job)
            wait_for(finished)
        except BaseException:  # such as Ctrl-C
            self.abandon(job)
            raise

    def submit(self, job: Job) -> None:
        """Queues a job, and returns at once. Its `on_done` tells when it is done."""
        if not self._hold(job):
            self._push(self._assign(job, HANDOVER), job)

    def is_brief(self, job: Job) -> bool:
        """Whether a job belongs on the CPU, and is quicker run in place than handed to a thread."""
        plan, queue = job.plan, self.queues[0]
        cpu = queue.device
        if cpu.kind != "cpu" or not cpu.up or cpu.pool.peek(plan.serial) is None:
            return False
        # With few cores, there is little that a thread could do meanwhile.
        limit = HANDOVER if queue.running else max(HANDOVER, _LONGEST_IN_PLACE / cpu.slots)
        if cpu.forecast(plan).seconds(plan.fill) >= limit or job.batch_share(cpu) > 1:
            return False
        return not self._waits_for_start(job) and self._assign(job, HANDOVER) is queue

    def run_in_place(self, jobs: list[Job]) -> None:
        """Runs brief jobs on this thread, as batches where they can be.

        Those that meet any trouble are left undone, for their owners to `submit`.
        """
        waiting = list(jobs)
        while waiting:
            [queue] = self._eligible(waiting[0].device)
            batch = queue.batch_with(waiting[0], waiting)
            waiting = [job for job in waiting if job not in batch]
            with suppress(Exception):  # a worker will meet the same, and has time to deal with it
                self._run_together(queue, batch)
                for job in batch:
                    job.finish()

    def abandon(self, job: Job) -> None:
        """Drops a job whose results nobody wants. If it is running, it stops soon."""
        self._drop(job, too_late())

    def close(self, timeout: float | None = None) -> None:
        """Waits for the jobs that were accepted, and stops what is left after `timeout` seconds.

        A device's start is given up, unless one of those jobs waits for it.
        """
        self._closing = True
        timer = threading.Timer(timeout or 0.0, self._drop_all)
        if timeout is not None:
            timer.start()
        try:
            self._starts.wait_for_held()
            for device in self.devices:
                device.is_closing = True
            self.await_starts()
            self._recovery.close()
            for queue in reversed(self.queues):  # the CPU last, since work falls back to it
                queue.close()
        except BaseException:  # such as Ctrl-C
            self._drop_all()
            raise
        finally:
            timer.cancel()
        for device in self.devices:
            device.close()

    def allocate(self, nbytes: int) -> Array:
        """Bytes for a job's inputs, in the memory that the first GPU reads soonest."""
        return next((one for one in self.devices[1:] if one.up), self.devices[0]).allocate(nbytes)

    def _allowed(self, plan: Plan) -> list[Device]:
        return [queue.device for queue in self._eligible(plan.device)]

    def _waits_for_start(self, job: Job) -> bool:
        return job.plan.device != "auto" and must_wait(self._allowed(job.plan))

    def _hold(self, job: Job) -> bool:
        """Whether the job now waits for a device to start."""
        if self._closing or not self._waits_for_start(job):
            return False
        if not self._starts.hold(job, self._allowed(job.plan)):
            return False
        self._deadlines.watch(job)
        return True

    def _started(self, device: Device, jobs: list[Job]) -> None:
        if not device.up and device.is_wanted():
            self._recovery.mark_down(device, DeviceFaultError(device.problem))
        for job in jobs:
            try:
                self._move(job)
            except Exception as error:
                job.finish(error)

    def _accepted(self) -> list[Job]:
        held = list(self._starts.held)
        return held + [job for queue in reversed(self.queues) for job in queue.accepted()]

    def _drop(self, job: Job, reason: GemmserveError) -> None:
        job.dropped = job.dropped or reason
        if self._starts.remove(job) or any(queue.remove(job) for queue in self.queues):
            job.finish(job.dropped)
        elif on_dropped := job.on_dropped:
            on_dropped()

    def _drop_all(self) -> None:
        for job in self._accepted():
            self._drop(job, closed())

    def _assign(self, job: Job, handover: float, accepted: bool = False) -> DeviceQueue:
        if self._closing and not accepted:
            raise closed()
        plan = job.plan
        # A job counts once, however often it is placed.
        uses = self._uses[plan.program] = self._uses.get(plan.program, 0) + (job.device == "none")
        candidates = self._eligible(plan.device)
        if job.passed_over:
            candidates = [queue for queue in candidates if queue.device.id not in job.passed_over]
        try:
            queue = choose(candidates, plan, uses, handover)
        except GemmserveError:
            if self._closing and not accepted:  # it began meanwhile, and has closed the devices
                raise closed() from None
            raise
        job.device = queue.device.id
        job.cost = queue.device.forecast(plan).seconds(plan.fill) * (1 - job.rows_done / plan.rows)
        return queue

    def _push(self, queue: DeviceQueue, job: Job, accepted: bool = False) -> None:
        queue.push(job, accepted)
        self._deadlines.watch(job)
        if job.dropped:  # while it was in no queue
            self._drop(job, job.dropped)

    def _move(self, job: Job) -> None:
        """Places a job that was accepted before, which neither a full queue nor closing stops."""
        self._push(self._assign(job, 0.0, accepted=True), job, accepted=True)

    def _take_turn(self, queue: DeviceQueue, jobs: list[Job]) -> None:
        """Finishes each job, or puts it back in a queue."""
        now, wanted = time.perf_counter(), []
        for job in jobs:
            if job.dropped or now > job.deadline:
                job.finish(job.dropped or too_late())
            else:
                wanted.append(job)
        if len(wanted) > 1 and wanted[0].context.run(self._run_batch, queue, wanted):
            return
        for job in wanted:
            try:
                finished = job.context.run(self._run_alone, queue, job)
                if not finished:
                    self._push(queue, job, accepted=True)
            except Exception as error:
                # A copy, because another device's thread may take the job before this returns.
                job.context.copy().run(self._recover, queue.device, job, error)
            else:
                if finished:
                    job.finish()

    def _run_batch(self, queue: DeviceQueue, jobs: list[Job]) -> bool:
        try:
            self._run_together(queue, jobs)
        except Exception as error:
            if isinstance(error, DeviceFaultError):
                self._recovery.mark_down(queue.device, error)
            return False  # alone, each succeeds or fails for reasons of its own
        for job in jobs:
            job.finish()
        return True

    def _run_together(self, queue: DeviceQueue, jobs: list[Job]) -> None:
        first = jobs[0]
        if len(jobs) == 1:
            first.outputs = self._execute(queue, first.plan, first.inputs, jobs)
        else:
            run = first.joined(jobs, queue.device, self._plans)
            share_outputs(jobs, self._execute(queue, *run, jobs))

    def _run_alone(self, queue: DeviceQueue, job: Job) -> bool:
        """Whether the job is complete, or has more slices to go."""
        plan, inputs = job.next_slice(queue.device, self._plans)
        # A run would copy them piece by piece, and on a busy server wait for the interpreter lock
        # after each piece.
        if job.waiting_since:
            inputs = [queue.device.staged(data) for data in inputs]
        outputs = self._execute(queue, plan, inputs, [job])
        rows, left = plan.rows, job.plan.rows - job.rows_done
        if rows == job.plan.rows:
            job.outputs = outputs
            return True
        job.keep_slice(outputs)
        job.cost *= 1 - rows / left
        return rows == left

    def _execute(
        self, queue: DeviceQueue, plan: Plan, inputs: list[Array], jobs: list[Job]
    ) -> list[Array]:
        try:
            return _run_plan(queue, plan, inputs, jobs)
        except OverBudgetError:
            raise
        except MemoryError:
            queue.device.pool.evict_all()
        return _run_plan(queue, plan, inputs, jobs)

    def _recover(self, device: Device, job: Job, error: Exception) -> None:
        """Moves a job to another device if the fault was this device's, and else fails it."""
        explained = self.explain(device, job.plan, error)
        if not job.dropped and isinstance(error, DeviceFaultError | MemoryError):
            job.passed_over += (device.id,)
            if {one.id for one in self._allowed(job.plan)} - set(job.passed_over):
                with suppress(GemmserveError):
                    self._move(job)
                    return
        job.finish(job.dropped or explained)

    def explain(self, device: Device, plan: Plan, error: Exception) -> Exception:
        """Acts on what went wrong while a plan was prepared or run, and words it for its owner."""
        if isinstance(error, NotFiniteError):
            return invalid(error.args[0], NOT_FINITE)
        if isinstance(error, BadValueError):
            return invalid(*error.args)
        if isinstance(error, OverBudgetError):
            subject = f"preparing these weights for {device.id}"
            return too_large(subject, error.args[0], device.pool.budget, "memory_budget")
        if isinstance(error, MemoryError):
            return GemmserveError(
                f"{device.id} is out of memory; retry, or send less", "out_of_memory"
            )
        if isinstance(error, DeviceFaultError):
            self._recovery.mark_down(device, error)
            message = f"{device.id} is down: {error}; retry later, or use device auto"
            return GemmserveError(message, "device_down", "device")
        if isinstance(error, GemmserveError) and error.code in ("corrupt", "replaced"):
            self._plans.reread(plan)
        return error


def _run_plan(queue: DeviceQueue, plan: Plan, inputs: list[Array], jobs: list[Job]) -> list[Array]:
    device, start = queue.device, time.perf_counter()
    compiled = device.configure(plan)
    prepared, alone, waits = time.perf_counter(), queue.running <= 1, lock_waits()
    outputs, timing = _run_while_wanted(compiled.executable, inputs, jobs)
    if alone and queue.running <= 1:
        seconds = time.perf_counter() - prepared
        device.forecast(plan).observe(seconds, plan.fill, lock_waits() - waits)
    device.operations += plan.operations
    for job in jobs:
        job.kernel = compiled.kernel
        job.executions += 1 / len(jobs)
        job.prepare += prepared - start
        job.transfer += timing.transfer
        job.run += timing.run
    return outputs


def _run_while_wanted(
    executable: Executable, inputs: list[Array], jobs: list[Job]
) -> tuple[list[Array], Timing]:
    """Raises `StoppedError` soon after the last of the jobs has been dropped."""
    stop = StopFlag()

    def stop_if_unwanted() -> None:
        if all(job.dropped for job in jobs):
            stop.set()

    for job in jobs:
        job.on_dropped = stop_if_unwanted
    try:
        if all(job.dropped for job in jobs):  # while its weights were prepared
            raise StoppedError
        return executable.run_timed(inputs, stop)
    finally:
        for job in jobs:
            job.on_dropped = None
