"""A kernel with its arguments, described before any stream has memory for them."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyopencl as cl

from gemmserve.kernels.buffers import Buffer
from gemmserve.kernels.opencl.source.modules import Module
from gemmserve.kernels.opencl.source.records import ceil_div
from gemmserve.kernels.opencl.source.tiles import Tuning
from gemmserve.kernels.program import Extent


class Region(NamedTuple):
    """The start of one block in the arena of whichever stream runs the launch."""

    block: int
    nbytes: int


@dataclass(frozen=True, eq=False)
class Resident:
    """Memory that stays on the device, and is freed with the last reference."""

    buffer: cl.Buffer
    nbytes: int


Memory = Region | Resident

# What a run's status starts as: the number of the step that met a float it cannot quantize, and the
# two counters of cl/chain.cl.
NO_FAILURE = 2**32 - 1
FRESH_STATUS = np.array([NO_FAILURE, 0, 0], np.uint32)

_BRIEF_WORK = 32  # of a task that reads and writes a few elements


class Launch(NamedTuple):
    """A kernel's tasks: its elements, rows, tiles or steps of time.

    The record's `Span` is filled in later, so any range of the tasks can be enqueued by itself.
    """

    module: Module
    kernel: str
    tasks: int
    buffers: Sequence[Memory | None]
    record: bytes
    work: float = _BRIEF_WORK  # of each task, in the units of `Tuning.piece_work`
    items_each: int = 1
    least_items: int = 0
    most_items: int = sys.maxsize  # for a kernel whose work-groups take many tasks in turn

    def items(self, tasks: int) -> int:
        """The work-items for that many of its tasks, in whole work-groups."""
        items = min(max(tasks * self.items_each, self.least_items), self.most_items)
        return ceil_div(items, self.module.threads) * self.module.threads

    def tasks_per_piece(self, tuning: Tuning) -> int:
        """On a GPU, a multiple of what it does at once, so that cutting leaves no unit idle."""
        filling = tuning.compute_units * self.module.residents * self.module.threads
        at_once = ceil_div(min(filling, self.most_items), self.items_each) if tuning.is_gpu else 1
        return max(int(tuning.piece_work / self.work) // at_once, 1) * at_once


class Live(NamedTuple):
    """The live counts of one run."""

    extents: Mapping[object, Extent]  # by Buffer.memory
    counts: Mapping[Extent, int]

    def part(self, buffer: Buffer, number: int) -> int:
        """Of a number that is in proportion to the buffer's size, such as its rows."""
        extent = self.extents.get(buffer.memory)
        return number // extent.capacity * self.counts[extent] if extent else number


ALL_LIVE = Live({}, {})
# Live counts may change all of a launch but its buffers, unless they change its kernel too.
# One that they leave without work-items is skipped.
LiveLaunch = Callable[[Live], Launch]


def fixed(launch: Launch) -> LiveLaunch:
    return lambda live: launch


def scaled(launch: Launch, buffer: Buffer) -> LiveLaunch:
    """For a launch whose tasks go through `buffer` from its start."""
    return lambda live: launch._replace(tasks=live.part(buffer, launch.tasks))


@dataclass(frozen=True, eq=False)
class Schedule:
    """All that a stream needs to run a program."""

    tuning: Tuning
    blocks: dict[int, int]  # the size of each, largest first
    inputs: tuple[Region | None, ...]  # None for one that nothing reads
    launches: tuple[LiveLaunch, ...]
    outputs: tuple[Region, ...]
    most_seconds: float  # that it could take if nothing is wrong
    status: Region | None = None  # see `FRESH_STATUS`
    # For each launch, the first one that at every size differs from it only in its buffers.
    twins: tuple[int, ...] = ()
