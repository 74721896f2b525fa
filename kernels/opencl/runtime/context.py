"""One device with its programs built: what planning and running both need."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import pyopencl as cl

from gemmserve.kernels.buffers import Array
from gemmserve.kernels.opencl.runtime.compiler import GroupTooLargeError, build_each
from gemmserve.kernels.opencl.runtime.discovery import POCL, DeviceInfo
from gemmserve.kernels.opencl.runtime.launch import ALL_LIVE, Launch, Resident, Schedule, fixed
from gemmserve.kernels.opencl.runtime.streams import StreamPool
from gemmserve.kernels.opencl.source.modules import Module, all_modules
from gemmserve.kernels.opencl.source.records import argument_record
from gemmserve.kernels.opencl.source.tiles import Tuning

# PoCL finishes compiling a kernel at its first launch, and does it again for the first grid of
# this size or more. What it makes for that grid serves all others.
_POCL_LARGE_GRID = 1 << 16
_PREPARING_SECONDS = 300.0  # at most, for that or to pack weights


class Context:
    def __init__(
        self, info: DeviceInfo, tuning: Tuning, is_wanted: Callable[[], bool] = lambda: True
    ) -> None:
        self.tuning = tuning
        self.max_bytes = min(info.max_allocation_bytes, 1 << 35)  # chunks are counted in an int
        self.token = object()  # keeps its weights apart from another context's in a cache
        self.handle = cl.Context([info.handle])
        modules = all_modules(tuning)
        builds = zip(modules, list(build_each(self.handle, modules, is_wanted)), strict=True)
        self._programs = {module: build.result() for module, build in builds}
        self.streams = StreamPool(self.handle, self._programs)

        items = _POCL_LARGE_GRID if info.platform == POCL else 1
        self.run_now(
            [
                _idle_launch(module, kernel, items)
                for module, program in self._programs.items()
                for kernel in program.all_kernels()
            ]
        )

    def try_building(self, modules: Sequence[Module]) -> Iterator[None]:
        """Adds those that the device can run. Yields once for each."""
        for module, build in zip(modules, build_each(self.handle, modules), strict=True):
            if not isinstance(build.exception(), cl.Error | GroupTooLargeError):
                self._programs[module] = build.result()
            yield

    def has(self, module: Module) -> bool:
        return module in self._programs

    def allocate(self, nbytes: int) -> Resident:
        return Resident(cl.Buffer(self.handle, cl.mem_flags.READ_WRITE, nbytes), nbytes)

    def upload(self, array: Array) -> Resident:
        flags = cl.mem_flags.READ_ONLY | cl.mem_flags.COPY_HOST_PTR
        buffer = cl.Buffer(self.handle, flags, hostbuf=np.ascontiguousarray(array))
        return Resident(buffer, array.nbytes)

    def run_now(self, launches: Sequence[Launch]) -> None:
        """Runs launches that touch only resident memory, and waits for them."""
        schedule = Schedule(
            self.tuning, {}, (), tuple(map(fixed, launches)), (), _PREPARING_SECONDS
        )
        with self.streams.borrow() as stream:
            stream.run(schedule, ALL_LIVE, (), ())


def _idle_launch(module: Module, kernel: cl.Kernel, items: int) -> Launch:
    """That many work-items, which touch nothing."""
    name, buffers = kernel.function_name, [None] * (kernel.num_args - 1)
    return Launch(module, name, 0, buffers, argument_record(name), least_items=items)
