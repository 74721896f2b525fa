"""Lanes: a queue, staging memory and an arena, used by one run at a time.

Runs on different lanes overlap, so one's transfers hide behind another's kernels.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import cast
from weakref import WeakKeyDictionary

import numpy as np
import pyopencl as cl

from gemmserve.kernels.backend import DeviceFaultError, DeviceMemoryError
from gemmserve.kernels.buffers import Array
from gemmserve.kernels.opencl.errors import translated_errors
from gemmserve.kernels.opencl.launch import Memory, Plan, Region, Resident
from gemmserve.kernels.opencl.library import Module
from gemmserve.kernels.opencl.staging import Staging

NO_FAILURE = np.array([2**32 - 1], np.uint32)

# An arena up to this size is kept for good; a larger one, until no run has needed it for a while.
KEPT_ARENA_BYTES = 16 << 20
LARGE_ARENA_SECONDS = 10.0

# Some drivers spin while they wait. That answers soonest, so only longer waits are slept through.
_SPIN_SECONDS = 1e-3


@dataclass
class _Bound:
    """A plan whose kernels have their arguments set for one arena."""

    regions: dict[Region, cl.Buffer]
    launches: list[tuple[cl.Kernel, tuple[int], tuple[int]]]  # global size, local size
    seconds: float = _SPIN_SECONDS  # that they took in its last run


@dataclass
class Events:
    transfers: list[cl.Event]
    kernel_seconds: float


class Lane:
    def __init__(self, context: cl.Context, programs: Mapping[Module, cl.Program]) -> None:
        self._programs = programs
        profiling = cl.command_queue_properties.PROFILING_ENABLE
        self._queue = cl.CommandQueue(context, properties=profiling)
        self._staging = Staging(self._queue)
        self._arena: cl.Buffer | None = None
        self._bound: WeakKeyDictionary[Plan, _Bound] = WeakKeyDictionary()
        self.arena_bytes = 0
        self.arena_needed_at = 0.0

    def run(self, plan: Plan, inputs: Sequence[Array], outputs: Sequence[Array]) -> Events:
        """Fills `outputs`, the last of which receives the plan's failure if it has one."""
        bound = self._bound.get(plan) or self._bind(plan)
        queue, staging, regions = self._queue, self._staging, bound.regions
        for region, array in zip(plan.inputs, inputs, strict=True):
            if region is not None:
                staging.upload(regions[region], array)
        results = plan.outputs
        if plan.failure is not None:
            staging.upload(regions[plan.failure], NO_FAILURE)
            results += (plan.failure,)
        kernels = [cl.enqueue_nd_range_kernel(queue, *launch) for launch in bound.launches]

        if bound.seconds >= _SPIN_SECONDS and kernels:
            self._sleep_until(kernels[-1])
        for region, array in zip(results, outputs, strict=True):
            staging.download(array, regions[region])
        transfers = staging.finish()
        if kernels:
            kernels[-1].wait()
            bound.seconds = seconds_between(kernels[0], kernels[-1])
        if 4 * plan.arena_bytes > self.arena_bytes:
            self.arena_needed_at = time.monotonic()
        return Events(transfers, bound.seconds)

    def drop_arena(self) -> None:
        self._bound.clear()
        self._arena, self.arena_bytes = None, 0

    def _sleep_until(self, event: cl.Event) -> None:
        """Oversleeps by about 3% at most."""
        self._queue.flush()
        start = time.perf_counter()
        while event.command_execution_status > cl.command_execution_status.COMPLETE:
            time.sleep(min((time.perf_counter() - start) / 32, 0.01))

    def _bind(self, plan: Plan) -> _Bound:
        if plan.arena_bytes > self.arena_bytes:
            self.drop_arena()
            size = _rounded_up(plan.arena_bytes, self._queue.device.max_mem_alloc_size)
            self._arena = cl.Buffer(self._queue.context, cl.mem_flags.READ_WRITE, size)
            self.arena_bytes = size
        used = [*plan.inputs, *plan.outputs, plan.failure]
        used += [m for launch in plan.launches for m in launch.buffers if isinstance(m, Region)]
        bound = _Bound({region: self.carve(region) for region in set(used) if region}, [])
        for launch in plan.launches:
            kernel = cl.Kernel(self._programs[launch.module], launch.kernel)
            for index, memory in enumerate(launch.buffers):
                kernel.set_arg(index, _buffer_of(memory, bound.regions))
            kernel.set_arg(len(launch.buffers), launch.record)
            bound.launches.append((kernel, (launch.items,), (launch.module.threads,)))
        self._bound[plan] = bound
        return bound

    def carve(self, region: Region) -> cl.Buffer:
        assert self._arena is not None
        return self._arena.get_sub_region(region.offset, region.nbytes)


def seconds_between(first: cl.Event, last: cl.Event) -> float:
    """From the start of one command to the end of another, by the device's clock."""
    start = cast(int, first.get_profiling_info(cl.profiling_info.START))
    return (cast(int, last.get_profiling_info(cl.profiling_info.END)) - start) * 1e-9


def _buffer_of(memory: Memory | None, regions: Mapping[Region, cl.Buffer]) -> cl.Buffer | None:
    if memory is None:
        return None
    return memory.buffer if isinstance(memory, Resident) else regions[memory]


def _rounded_up(nbytes: int, limit: int) -> int:
    """A new arena unbinds every plan, so sizes come in steps of up to a quarter."""
    step = max(1 << nbytes.bit_length() >> 3, 1 << 20)
    return max(nbytes, min(-(-nbytes // step) * step, limit))


class Lanes:
    """Lends lanes, making as many as are ever wanted at once."""

    def __init__(self, context: cl.Context, programs: Mapping[Module, cl.Program]) -> None:
        self._context, self._programs = context, programs
        self._lock = threading.Lock()
        self._idle: list[Lane] = []
        self._trimmer: threading.Timer | None = None
        self._closed = False

    @contextmanager
    def borrow(self) -> Iterator[Lane]:
        """A lane whose run fails is not used again: its queue may be in any state."""
        with self._lock:
            if self._closed:
                raise DeviceFaultError("the device has been closed")
            lane = self._idle.pop() if self._idle else None
        with self.making_room():
            lane = lane or Lane(self._context, self._programs)
            yield lane
        with self._lock:
            if not self._closed:
                self._idle.append(lane)
                self._watch(lane)

    @contextmanager
    def making_room(self) -> Iterator[None]:
        """Translates errors, and answers a lack of memory by freeing idle arenas for the retry."""
        try:
            with translated_errors():
                yield
        except DeviceMemoryError:
            with self._lock:
                for lane in self._idle:
                    lane.drop_arena()
            raise

    @property
    def idle_bytes(self) -> int:
        with self._lock:
            return sum(lane.arena_bytes for lane in self._idle)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._idle.clear()
            if self._trimmer is not None:
                self._trimmer.cancel()

    def _watch(self, lane: Lane) -> None:
        if lane.arena_bytes > KEPT_ARENA_BYTES and self._trimmer is None:
            self._trimmer = threading.Timer(LARGE_ARENA_SECONDS, self._trim)
            self._trimmer.daemon = True
            self._trimmer.start()

    def _trim(self) -> None:
        with self._lock:
            self._trimmer = None
            for lane in self._idle:
                stale = time.monotonic() - lane.arena_needed_at >= LARGE_ARENA_SECONDS
                if stale and lane.arena_bytes > KEPT_ARENA_BYTES:
                    lane.drop_arena()
                self._watch(lane)
