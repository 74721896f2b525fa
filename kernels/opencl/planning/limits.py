"""What a program would ask of a device, found by planning it without touching the device.

Padding and sorting can make a step's own memory over a hundred times as large as its operands.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from gemmserve.kernels.backend import KeepingCache
from gemmserve.kernels.buffers import Array, Constant
from gemmserve.kernels.opencl.planning.builder import ScheduleBuilder
from gemmserve.kernels.opencl.planning.chains import Link
from gemmserve.kernels.opencl.planning.steps import plan_step
from gemmserve.kernels.opencl.runtime.context import Context
from gemmserve.kernels.opencl.runtime.launch import ALL_LIVE, LiveLaunch, Region, Resident
from gemmserve.kernels.program import Program
from gemmserve.kernels.steps import Step

MOST_ITEMS = 1 << 31  # of a launch: see `Divisor` in cl/common.cl
# No step has more work-items, or more bytes of its own, for each byte that it reads or writes.
MOST_GROWTH = 256


class Demand(NamedTuple):
    scratch_bytes: int
    items: int  # of its largest launch


class _DryRun(ScheduleBuilder):
    demand = Demand(0, 0)

    def scratch(self, nbytes: int) -> Region:
        self.demand = Demand(self.demand.scratch_bytes + nbytes, self.demand.items)
        return super().scratch(nbytes)

    def add(self, launch: LiveLaunch, like: Hashable = None, link: Link | None = None) -> None:
        whole = launch(ALL_LIVE)
        items = max(self.demand.items, whole.items(whole.tasks))
        self.demand = Demand(self.demand.scratch_bytes, items)

    def parameter(self, array: Array | None) -> Resident | None:
        return None

    def _shared(
        self,
        constant: Constant,
        packing: Hashable,
        sizes: Sequence[int],
        prepare: Callable[..., object],
    ) -> Sequence[Region]:
        return [Region(0, size) for size in sizes]


def demand_of(context: Context, step: Step) -> Demand:
    dry_run = _DryRun(context, Program((), (), (step,)), KeepingCache())
    plan_step(dry_run, step)
    return dry_run.demand


def excess(context: Context, program: Program, scratch_limit: int) -> str | None:
    """What the program needs too much of, if anything. Small steps cost no planning."""
    harmless = min(scratch_limit, MOST_ITEMS) // MOST_GROWTH
    for step in program.steps:
        if sum(buffer.nbytes for buffer in step.reads + step.writes) > harmless:
            name, (nbytes, items) = type(step).__name__, demand_of(context, step)
            if items > MOST_ITEMS:
                return f"{name} needs {items} work-items, and the limit is {MOST_ITEMS}"
            if nbytes > scratch_limit:
                return f"{name} needs {nbytes} bytes of scratch, and the limit is {scratch_limit}"
    return None
