"""Lanes: a queue, staging memory and an arena, used by one run at a time.

Runs on different lanes overlap, so one's transfers hide behind another's kernels.
"""

from __future__ import annotations

import ctypes
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple, cast
from weakref import WeakKeyDictionary

import numpy as np
import pyopencl as cl

from gemmserve.kernels.backend import DeviceFaultError, DeviceMemoryError
from gemmserve.kernels.buffers import Array
from gemmserve.kernels.opencl.arena import Arena
from gemmserve.kernels.opencl.binding import Binding
from gemmserve.kernels.opencl.errors import translated_errors
from gemmserve.kernels.opencl.launch import Plan
from gemmserve.kernels.opencl.library import Module
from gemmserve.kernels.opencl.patience import HangError, Patience
from gemmserve.kernels.opencl.staging import Staging, downloads_without_waiting

NO_FAILURE = np.array([2**32 - 1], np.uint32)

# An arena up to this size is kept for good; a larger one, until no run has needed it for a while.
KEPT_ARENA_BYTES = 16 << 20
LARGE_ARENA_SECONDS = 10.0

# Releasing what a hung kernel or its transfers use would wait for them. The extra reference keeps
# Python from doing so as it exits.
_hung: list[tuple[Lane, Plan]] = []
ctypes.pythonapi.Py_IncRef(ctypes.py_object(_hung))


class Events(NamedTuple):
    transfers: list[cl.Event]
    kernel_seconds: float


class Lane:
    def __init__(
        self, context: cl.Context, programs: Mapping[Module, cl.Program], patience: Patience
    ) -> None:
        self.arena = Arena(context)
        self._programs, self._patience = programs, patience
        profiling = cl.command_queue_properties.PROFILING_ENABLE
        self._queue = cl.CommandQueue(context, properties=profiling)
        self._staging = Staging(self._queue)
        self._bindings: WeakKeyDictionary[Plan, Binding] = WeakKeyDictionary()

    def run(self, plan: Plan, inputs: Sequence[Array], outputs: Sequence[Array]) -> Events:
        """Fills `outputs`, the last of which receives the plan's failure if it has one."""
        binding, staging = self.bind(plan), self._staging
        blocks, results = binding.blocks, plan.outputs
        for region, array in zip(plan.inputs, inputs, strict=True):
            if region is not None:
                staging.upload(blocks[region.block], array)
        if plan.failure is not None:
            staging.upload(blocks[plan.failure.block], NO_FAILURE)
            results += (plan.failure,)
        first, last = binding.enqueue()
        if not (is_early := downloads_without_waiting(outputs)):
            self._await(last, plan, binding.seconds)
        for region, array in zip(results, outputs, strict=True):
            staging.download(array, blocks[region.block])
        if is_early:
            self._await(last, plan, binding.seconds)
        transfers = staging.finish()
        binding.seconds = seconds_between(first, last)
        self.arena.note_use(binding.nbytes)
        return Events(transfers, binding.seconds)

    def drop_arena(self) -> None:
        self.arena.clear()
        self._detach_all()

    def bind(self, plan: Plan) -> Binding:
        if (binding := self._bindings.get(plan)) is None:
            binding = self._bindings[plan] = Binding(plan, self._programs, self._queue)
        if not binding.is_attached:
            blocks, has_grown = self.arena.provide(plan.blocks)
            if has_grown:
                self._detach_all()
            binding.attach(blocks)
        return binding

    def _detach_all(self) -> None:
        """So that no binding keeps a block alive that has left the arena."""
        for binding in list(self._bindings.values()):
            binding.detach()

    def _await(self, event: cl.Event, plan: Plan, usual: float | None) -> None:
        self._queue.flush()
        try:
            self._patience.wait(event, usual, plan.most_seconds)
        except HangError:
            _hung.append((self, plan))
            raise


def seconds_between(first: cl.Event, last: cl.Event) -> float:
    """From the start of one command to the end of another, by the device's clock."""
    start = cast(int, first.get_profiling_info(cl.profiling_info.START))
    return (cast(int, last.get_profiling_info(cl.profiling_info.END)) - start) * 1e-9


class Lanes:
    """Lends lanes, making as many as are ever wanted at once."""

    def __init__(self, context: cl.Context, programs: Mapping[Module, cl.Program]) -> None:
        self._context, self._programs = context, programs
        # On the CPU, spinning would take a core from the kernels.
        self._patience = Patience(spins=not context.devices[0].type & cl.device_type.CPU)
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
            lane = lane or Lane(self._context, self._programs, self._patience)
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

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._idle.clear()
            if self._trimmer is not None:
                self._trimmer.cancel()

    def _watch(self, lane: Lane) -> None:
        if lane.arena.nbytes > KEPT_ARENA_BYTES and self._trimmer is None:
            self._trimmer = threading.Timer(LARGE_ARENA_SECONDS, self._trim)
            self._trimmer.daemon = True
            self._trimmer.start()

    def _trim(self) -> None:
        with self._lock:
            self._trimmer = None
            for lane in self._idle:
                stale = time.monotonic() - lane.arena.needed_at >= LARGE_ARENA_SECONDS
                if stale and lane.arena.nbytes > KEPT_ARENA_BYTES:
                    lane.drop_arena()
                self._watch(lane)
