"""A schedule as kernels whose arguments are set, ready to be enqueued."""

from __future__ import annotations

import ctypes
import math
import struct
from collections.abc import Iterator, Mapping
from ctypes import c_size_t, c_void_p
from typing import NamedTuple

import pyopencl as cl
from pyopencl import _cl

from gemmserve.kernels.opencl.runtime.errors import error_for
from gemmserve.kernels.opencl.runtime.launch import Launch, Live, Region, Schedule
from gemmserve.kernels.opencl.source.modules import Module

# pyopencl asks for an event with every launch, which is most of what a launch costs on NVIDIA, and
# takes 10 µs to set a record. These are the same functions, from the loader that it is linked to.
_loader = ctypes.PyDLL(_cl.__file__)
_enqueue, _set_argument = _loader.clEnqueueNDRangeKernel, _loader.clSetKernelArg
_SPAN = struct.Struct("II")  # as in cl/common.cl
# Sizing a launch takes several times as long as a short one runs, and queries have few lengths.
_SIZES_KEPT = 32


def _span(launch: Launch, first: int, end: int) -> tuple[bytes, int]:
    """The record and the work-items for these of its tasks."""
    return _SPAN.pack(first, end) + launch.record[_SPAN.size :], launch.items(end - first)


class _Call:
    """One kernel with its own arguments."""

    def __init__(self, program: cl.Program, launch: Launch, queue: cl.CommandQueue) -> None:
        self.launch = launch
        self._queue, self._kernel = queue, cl.Kernel(program, launch.kernel)
        self._items, self._threads = (c_size_t * 1)(), (c_size_t * 1)(launch.module.threads)
        self._handle, self._record_size = (
            c_void_p(self._kernel.int_ptr),
            c_size_t(len(launch.record)),
        )
        self._record_place = len(launch.buffers)
        handles = c_void_p(queue.int_ptr), self._handle
        self._arguments = (*handles, 1, None, self._items, self._threads, 0, None, None)

    def attach(self, blocks: Mapping[int, cl.Buffer]) -> None:
        for index, memory in enumerate(self.launch.buffers):
            if isinstance(memory, Region):
                self._kernel.set_arg(index, blocks[memory.block])
            else:
                self._kernel.set_arg(index, memory.buffer if memory else None)

    def cover(self, first: int, end: int) -> None:
        """Makes it do these tasks of its launch."""
        self.set(_span(self.launch, first, end))

    def set(self, span: tuple[bytes, int]) -> None:
        record, self._items[0] = span
        if status := _set_argument(self._handle, self._record_place, self._record_size, record):
            raise error_for(status, f"clSetKernelArg failed with status {status}")

    def enqueue(self) -> None:
        if status := _enqueue(*self._arguments):
            raise error_for(status, f"clEnqueueNDRangeKernel failed with status {status}")

    def enqueue_with_event(self) -> cl.Event:
        sizes = tuple(self._items), tuple(self._threads)
        return cl.enqueue_nd_range_kernel(self._queue, self._kernel, *sizes)


class _Sizing(NamedTuple):
    calls: list[_Call]
    settings: list[tuple[_Call, Launch, tuple[bytes, int]]]
    is_long: bool


class Binding:
    """It is attached to memory, and then sized for live counts. Either lasts until it changes."""

    def __init__(
        self, schedule: Schedule, programs: Mapping[Module, cl.Program], queue: cl.CommandQueue
    ) -> None:
        self._programs, self._queue = programs, queue
        self._launches, self._tuning = schedule.launches, schedule.tuning
        # By place in the schedule and kernel: the live counts decide a product's tile.
        self._known: dict[tuple[int, Module, str], _Call] = {}
        self._calls: list[_Call] = []
        self._sizings: dict[tuple[int, ...], _Sizing] = {}  # by live counts, the latest last
        self._live: Live | None = None
        self.blocks: dict[int, cl.Buffer] = {}
        self.is_attached = False
        self.is_long = False  # it has more work than one piece
        self.nbytes = sum(schedule.blocks.values())
        self.seconds: float | None = None  # that its kernels took last time, at this size

    def attach(self, blocks: dict[int, cl.Buffer]) -> None:
        for call in self._known.values():
            call.attach(blocks)
        self.blocks, self.is_attached = blocks, True

    def detach(self) -> None:
        self.blocks, self.is_attached = {}, False

    def resize(self, live: Live) -> None:
        if self._live is not None and live.counts == self._live.counts:
            return
        key = tuple(live.counts.values())
        sizing = self._sizings.pop(key) if key in self._sizings else self._size(live)
        self._sizings[key] = sizing
        if len(self._sizings) > _SIZES_KEPT:
            del self._sizings[next(iter(self._sizings))]
        for call, launch, span in sizing.settings:
            call.launch = launch
            call.set(span)
        self._calls, self.is_long = sizing.calls, sizing.is_long
        self._live, self.seconds = live, None

    def enqueue(self) -> Iterator[cl.Event]:
        """Pauses with an event after the first kernel, each piece's worth of work, and the last."""
        if self.is_long:
            yield from self._enqueue_in_pieces()
            return
        yield self._calls[0].enqueue_with_event()
        for call in self._calls[1:-1]:
            call.enqueue()
        if len(self._calls) > 1:
            yield self._calls[-1].enqueue_with_event()

    def enqueue_unwatched(self) -> None:
        """With as few events as a run needs between its ends. Each holds up the device too."""
        if self.is_long:
            list(self._enqueue_in_pieces())
            return
        for call in self._calls:
            call.enqueue()

    def _size(self, live: Live) -> _Sizing:
        every = enumerate(sized(live) for sized in self._launches)
        needed = {place: launch for place, launch in every if launch.items(launch.tasks)}
        calls, launches = [self._call(*item) for item in needed.items()], needed.values()
        spans = [_span(launch, 0, launch.tasks) for launch in launches]
        work = sum(launch.tasks * launch.work for launch in launches)
        settings = list(zip(calls, launches, spans, strict=True))
        return _Sizing(calls, settings, work > self._tuning.piece_work)

    def _call(self, place: int, launch: Launch) -> _Call:
        key = place, launch.module, launch.kernel
        if (call := self._known.get(key)) is None:
            call = _Call(self._programs[launch.module], launch, self._queue)
            call.attach(self.blocks)
            self._known[key] = call
        return call

    def _enqueue_in_pieces(self) -> Iterator[cl.Event]:
        unwatched, limit = math.inf, self._tuning.piece_work
        for call in self._calls:
            tasks = call.launch.tasks
            if (work := tasks * call.launch.work) > limit:
                size = call.launch.tasks_per_piece(self._tuning)
                for first in range(0, tasks, size):
                    call.cover(first, min(first + size, tasks))
                    yield call.enqueue_with_event()
                unwatched = 0.0
            elif (unwatched := unwatched + work) > limit or call is self._calls[-1]:
                yield call.enqueue_with_event()
                unwatched = 0.0
            else:
                call.enqueue()
