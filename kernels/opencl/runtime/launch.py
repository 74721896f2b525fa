"""A kernel with its arguments, described before any stream has memory for them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import pyopencl as cl

from gemmserve.kernels.opencl.source.modules import Module
from gemmserve.kernels.opencl.source.records import argument_record, ceil_div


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


@dataclass(frozen=True, eq=False)
class Launch:
    module: Module
    kernel: str
    items: int  # a whole number of work-groups
    buffers: tuple[Memory | None, ...]
    record: bytes

    @classmethod
    def of(
        cls,
        module: Module,
        kernel: str,
        items: int,
        buffers: Sequence[Memory | None],
        /,
        **fields: object,
    ) -> Launch:
        items = ceil_div(items, module.threads) * module.threads
        return cls(module, kernel, items, tuple(buffers), argument_record(kernel, **fields))


@dataclass(frozen=True, eq=False)
class Schedule:
    """All that a stream needs to run a program."""

    blocks: dict[int, int]  # the size of each, largest first
    inputs: tuple[Region | None, ...]  # None for one that nothing reads
    launches: tuple[Launch, ...]
    outputs: tuple[Region, ...]
    most_seconds: float  # that it could take if nothing is wrong
    failure: Region | None = None  # where steps report floats that they cannot quantize
