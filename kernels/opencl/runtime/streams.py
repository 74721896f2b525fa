"""A stream is queues, staging memory and an arena, used by one run at a time.

Runs on different streams overlap, so one's transfers hide behind another's kernels.
"""

from __future__ import annotations

import ctypes
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import cast
from weakref import WeakKeyDictionary

import pyopencl as cl

from gemmserve.kernels.backend import DeviceFaultError, DeviceMemoryError, StopFlag, Timing
from gemmserve.kernels.buffers import Array
from gemmserve.kernels.cpu._native import address_of
from gemmserve.kernels.opencl.runtime import commands
from gemmserve.kernels.opencl.runtime.arena import Arena
from gemmserve.kernels.opencl.runtime.binding import Binding, Sizing
from gemmserve.kernels.opencl.runtime.errors import OutOfResourcesError, translated_errors
from gemmserve.kernels.opencl.runtime.launch import FRESH_STATUS, Live, Schedule
from gemmserve.kernels.opencl.runtime.pinned import PinnedHeap, pin
from gemmserve.kernels.opencl.runtime.staging import Staging, downloads_without_waiting
from gemmserve.kernels.opencl.runtime.watchdog import HangError, Watchdog
from gemmserve.kernels.opencl.source.modules import Module

_MAILBOX_BYTES, _ALIGNMENT = 1 << 20, 64

# An arena up to this size is kept for good; a larger one, until no run has needed it for a while.
KEPT_ARENA_BYTES = 16 << 20
LARGE_ARENA_SECONDS = 10.0

# Releasing what a hung kernel or its transfers use would wait for them. The extra reference keeps
# Python from doing so as it exits.
_hung: list[tuple[Stream, Schedule]] = []
ctypes.pythonapi.Py_IncRef(ctypes.py_object(_hung))


_Transfers = list[tuple[cl.Buffer, Array]]


class Stream:
    def __init__(
        self,
        context: cl.Context,
        programs: Mapping[Module, cl.Program],
        watchdog: Watchdog,
        heap: PinnedHeap,
    ) -> None:
        self.arena = Arena(context)
        self._programs, self._watchdog, self._heap = programs, watchdog, heap
        profiling = cl.command_queue_properties.PROFILING_ENABLE
        self._queue = cl.CommandQueue(context, properties=profiling)
        self._staging = Staging(self._queue, heap)
        # On NVIDIA, a small transfer takes four times as long on a queue that times it.
        self._untimed_queue = cl.CommandQueue(context)
        self._mailbox = pin(self._untimed_queue, _MAILBOX_BYTES)
        self._bindings: WeakKeyDictionary[Schedule, Binding] = WeakKeyDictionary()

    def run(
        self,
        schedule: Schedule,
        live: Live,
        inputs: Sequence[Array],
        outputs: Sequence[Array],
        stop: StopFlag | None = None,
    ) -> Timing | None:
        """Fills `outputs`, the last of which receives the schedule's status if it has one.

        Returns None if it was stopped.
        """
        binding = self.bind(schedule, live)
        sources, results = schedule.inputs, schedule.outputs
        if status := schedule.status:
            sources, results = (*sources, status), (*results, status)
            inputs = [*inputs, FRESH_STATUS]
        uploads, downloads = (
            [(binding.blocks[r.block], array) for r, array in zip(*pair, strict=True) if r]
            for pair in ((sources, inputs), (results, outputs))
        )
        self.arena.note_use(binding.nbytes)
        copied = [array for _, array in uploads + downloads if not self._heap.holds(array)]
        if binding.sizing.is_long or sum(a.nbytes + _ALIGNMENT for a in copied) > _MAILBOX_BYTES:
            return self._run_in_stages(schedule, binding, uploads, downloads, stop)
        return self._run_at_once(schedule, binding.sizing, uploads, downloads)

    def _run_at_once(
        self, schedule: Schedule, sizing: Sizing, uploads: _Transfers, downloads: _Transfers
    ) -> Timing:
        """As one list of commands, timed by the host. Only its copies count as transfer."""
        began, mailbox, base = time.perf_counter(), self._mailbox.data, address_of(self._mailbox)
        place, parts, arrivals = 0, [], []
        for buffer, array in uploads:
            if self._heap.holds(array):
                parts.append(commands.write(buffer, address_of(array), array.nbytes))
            else:
                mailbox[place : place + array.nbytes] = array.data.cast("B")
                parts.append(commands.write(buffer, base + place, array.nbytes))
                place += array.nbytes + -array.nbytes % _ALIGNMENT
        parts.append(sizing.commands())
        for buffer, array in downloads:
            parts.append(commands.read(buffer, base + place, array.nbytes))
            arrivals.append((array, mailbox[place : place + array.nbytes]))
            place += array.nbytes + -array.nbytes % _ALIGNMENT
        started = time.perf_counter()
        self._await(commands.start(self._untimed_queue, b"".join(parts)), schedule, sizing.seconds)
        sizing.seconds = time.perf_counter() - started
        for array, arrived in arrivals:
            array.data.cast("B")[:] = arrived
        return Timing(time.perf_counter() - began - sizing.seconds, sizing.seconds)

    def _run_in_stages(
        self,
        schedule: Schedule,
        binding: Binding,
        uploads: _Transfers,
        downloads: _Transfers,
        stop: StopFlag | None,
    ) -> Timing | None:
        sizing, staging = binding.sizing, self._staging
        for buffer, array in uploads:
            staging.upload(buffer, array)
        events = binding.enqueue()
        first = last = next(events)
        for event in events:
            previous, last = last, event
            if sizing.is_long:  # the host stays one piece ahead of the device
                self._await(previous, schedule, sizing.seconds)
                if stop is not None and stop.is_set():
                    self._await(last, schedule, sizing.seconds)
                    staging.finish()
                    return None
        if not (is_early := downloads_without_waiting([array for _, array in downloads])):
            self._await(last, schedule, sizing.seconds)
        for buffer, array in downloads:
            staging.download(array, buffer)
        if is_early:
            self._queue.flush()
            self._await(last, schedule, sizing.seconds)
        transfer = sum(seconds_between(event, event) for event in staging.finish())
        sizing.seconds = seconds_between(first, last)
        return Timing(transfer, sizing.seconds)

    def drop_arena(self) -> None:
        self.arena.clear()
        self._detach_all()

    def bind(self, schedule: Schedule, live: Live) -> Binding:
        if (binding := self._bindings.get(schedule)) is None:
            binding = self._bindings[schedule] = Binding(schedule, self._programs, self._queue)
        if not binding.is_attached:
            blocks, has_grown = self.arena.provide(schedule.blocks)
            if has_grown:
                self._detach_all()
            binding.attach(blocks)
        binding.resize(live)
        return binding

    def _detach_all(self) -> None:
        """So that no binding keeps a block alive that has left the arena."""
        for binding in list(self._bindings.values()):
            binding.detach()

    def _await(self, event: cl.Event, schedule: Schedule, usual: float | None) -> None:
        try:
            self._watchdog.wait(event, usual, schedule.most_seconds)
        except HangError:
            _hung.append((self, schedule))
            raise


def seconds_between(first: cl.Event, last: cl.Event) -> float:
    """From the start of one command to the end of another, by the device's clock."""
    start = cast(int, first.get_profiling_info(cl.profiling_info.START))
    return (cast(int, last.get_profiling_info(cl.profiling_info.END)) - start) * 1e-9


class StreamPool:
    """Lends streams, making as many as are ever wanted at once."""

    def __init__(self, context: cl.Context, programs: Mapping[Module, cl.Program]) -> None:
        self._context, self._programs = context, programs
        # On the CPU, spinning would take a core from the kernels.
        self._watchdog = Watchdog(spins=not context.devices[0].type & cl.device_type.CPU)
        self.heap = PinnedHeap(context)
        self._lock = threading.Lock()
        self._idle: list[Stream] = []
        self._trimmer: threading.Timer | None = None
        self._closed = False

    @contextmanager
    def borrow(self) -> Iterator[Stream]:
        """A stream whose run fails is not used again: its queue may be in any state."""
        with self._lock:
            if self._closed:
                raise DeviceFaultError("the device has been closed")
            stream = self._idle.pop() if self._idle else None
        with self.making_room():
            stream = stream or Stream(self._context, self._programs, self._watchdog, self.heap)
            yield stream
        with self._lock:
            if not self._closed:
                self._idle.append(stream)
                self._watch(stream)

    @contextmanager
    def making_room(self) -> Iterator[None]:
        """Translates errors, and answers a lack of memory by freeing idle arenas for the retry."""
        try:
            with translated_errors():
                yield
        except DeviceMemoryError:
            self._drop_idle_arenas()
            raise
        except OutOfResourcesError as error:
            self._drop_idle_arenas()
            if self._still_works():
                raise DeviceMemoryError(str(error)) from error
            raise

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._idle.clear()
            if self._trimmer is not None:
                self._trimmer.cancel()

    def _drop_idle_arenas(self) -> None:
        with self._lock:
            for stream in self._idle:
                stream.drop_arena()

    def _still_works(self) -> bool:
        """After a kernel has crashed, its context fails even to fill four bytes."""
        try:
            queue = cl.CommandQueue(self._context)
            buffer = cl.Buffer(self._context, cl.mem_flags.READ_WRITE, 4)
            filled = cl.enqueue_fill_buffer(queue, buffer, FRESH_STATUS[:1], 0, 4)
            queue.flush()
            self._watchdog.wait(filled, None, 0.0)
        except (cl.Error, DeviceFaultError, DeviceMemoryError):
            return False
        return True

    def _watch(self, stream: Stream) -> None:
        if stream.arena.nbytes > KEPT_ARENA_BYTES and self._trimmer is None:
            self._trimmer = threading.Timer(LARGE_ARENA_SECONDS, self._trim)
            self._trimmer.daemon = True
            self._trimmer.start()

    def _trim(self) -> None:
        with self._lock:
            self._trimmer = None
            for stream in self._idle:
                stale = time.monotonic() - stream.arena.needed_at >= LARGE_ARENA_SECONDS
                if stale and stream.arena.nbytes > KEPT_ARENA_BYTES:
                    stream.drop_arena()
                self._watch(stream)
