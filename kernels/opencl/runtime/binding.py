"""A schedule as kernels whose arguments are set, ready to be enqueued."""

from __future__ import annotations

import ctypes
from collections.abc import Mapping
from ctypes import c_size_t, c_void_p

import pyopencl as cl
from pyopencl import _cl

from gemmserve.kernels.opencl.runtime.errors import error_for
from gemmserve.kernels.opencl.runtime.launch import Region, Schedule
from gemmserve.kernels.opencl.source.modules import Module

# pyopencl asks for an event with every launch, which is most of what a launch costs on NVIDIA.
# This is the same function, from the loader that pyopencl is linked to.
_enqueue = ctypes.PyDLL(_cl.__file__).clEnqueueNDRangeKernel


class Binding:
    def __init__(
        self, schedule: Schedule, programs: Mapping[Module, cl.Program], queue: cl.CommandQueue
    ) -> None:
        self._queue, self._launches = queue, schedule.launches
        self._kernels = [
            cl.Kernel(programs[each.module], each.kernel) for each in schedule.launches
        ]
        self._calls = [
            (
                *(c_void_p(queue.int_ptr), c_void_p(kernel.int_ptr), 1, None),
                *((c_size_t * 1)(size) for size in (launch.items, launch.module.threads)),
                *(0, None, None),
            )
            for kernel, launch in zip(self._kernels, schedule.launches, strict=True)
        ]
        self.blocks: dict[int, cl.Buffer] = {}
        self.is_attached = False
        self.nbytes = sum(schedule.blocks.values())
        self.seconds: float | None = None  # that its kernels took last time

    def attach(self, blocks: dict[int, cl.Buffer]) -> None:
        for kernel, launch in zip(self._kernels, self._launches, strict=True):
            for index, memory in enumerate(launch.buffers):
                if isinstance(memory, Region):
                    kernel.set_arg(index, blocks[memory.block])
                else:
                    kernel.set_arg(index, memory.buffer if memory else None)
            kernel.set_arg(len(launch.buffers), launch.record)
        self.blocks, self.is_attached = blocks, True

    def detach(self) -> None:
        self.blocks, self.is_attached = {}, False

    def enqueue(self) -> tuple[cl.Event, cl.Event]:
        """The events of the first and the last kernel."""
        first = self._enqueue_with_event(0)
        self.enqueue_unwatched(slice(1, -1))
        return first, self._enqueue_with_event(-1) if len(self._kernels) > 1 else first

    def enqueue_unwatched(self, which: slice = slice(None)) -> None:
        """Without events, each of which holds up the device too."""
        for call in self._calls[which]:
            if status := _enqueue(*call):
                raise error_for(status, f"clEnqueueNDRangeKernel failed with status {status}")

    def _enqueue_with_event(self, index: int) -> cl.Event:
        launch = self._launches[index]
        sizes = (launch.items,), (launch.module.threads,)
        return cl.enqueue_nd_range_kernel(self._queue, self._kernels[index], *sizes)
