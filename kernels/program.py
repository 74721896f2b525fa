"""A list of steps, and where its intermediates live."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, is_dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from gemmserve.kernels.buffers import Array, Buffer, Shape
from gemmserve.kernels.stage import Residual
from gemmserve.kernels.steps import Step, leaves


@dataclass(frozen=True, eq=False)
class Extent:
    """A count, such as of images or tokens, that each run chooses from 1 to `capacity`.

    A buffer that has it is shaped for the capacity. Its first axis that is longer than 1 is a
    multiple of the capacity and shrinks with the live count, so its live part is its start.
    """

    capacity: int  # at least 2

    def live_shape(self, shape: Shape, count: int) -> Shape:
        axis = next(axis for axis, length in enumerate(shape) if length > 1)
        return (*shape[:axis], shape[axis] // self.capacity * count, *shape[axis + 1 :])


@dataclass(frozen=True, eq=False)
class Program:
    """One operator or a whole model.

    Each piece of memory is written by one step, before any step reads it. Every output is such a
    piece, and no two outputs are the same one; later steps may read it. An input may go unused.

    `extents` lets one program serve many sizes. A run then gives what the same steps would if each
    of those buffers had its live shape, and costs about as much. Some input has each extent. A
    constant may have one too. It never shrinks weights, a depth, an image's plane, a row's length
    or an axis of channels.
    """

    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]
    steps: tuple[Step, ...]
    extents: Mapping[object, Extent] = field(default_factory=dict)  # by Buffer.memory

    def live_counts(self, inputs: Sequence[Array]) -> dict[Extent, int]:
        return {
            extent: array.size * extent.capacity // buffer.size
            for buffer, array in zip(self.inputs, inputs, strict=True)
            if (extent := self.extents.get(buffer.memory))
        }

    def live_shape(self, buffer: Buffer, counts: Mapping[Extent, int]) -> Shape:
        extent = self.extents.get(buffer.memory)
        return extent.live_shape(buffer.shape, counts[extent]) if extent else buffer.shape

    def resized(self, counts: Mapping[Extent, int]) -> Program:
        """The program of fixed sizes that a run with these live counts must agree with."""

        def resize(part: Any) -> Any:
            if isinstance(part, Buffer):
                return replace(part, shape=self.live_shape(part, counts))
            if isinstance(part, tuple):
                return tuple(map(resize, part))
            if is_dataclass(part) and not isinstance(part, type):
                return replace(part, **{name: resize(item) for name, item in vars(part).items()})
            return part

        return Program(*resize((self.inputs, self.outputs, self.steps))) if counts else self

    @cached_property
    def operations(self) -> int:
        return sum(step.operations for step in self.steps)


@dataclass(frozen=True)
class ArenaLayout:
    """One block that holds all intermediates; those not alive together share its bytes."""

    nbytes: int
    offsets: dict[object, int]  # by Buffer.memory


@dataclass
class _Lifetime:
    nbytes: int
    first: int
    last: int


def plan_arena(program: Program, alignment: int = 64, *, overwrite: bool = False) -> ArenaLayout:
    """Places the largest intermediates first, each in the lowest gap that is free all its life.

    `overwrite` is for a backend whose products can write over their residuals.
    """
    lives = _lifetimes(program, alignment)
    heirs = _overwrite_residuals(program, lives) if overwrite else {}
    lifetimes = sorted(lives.items(), key=lambda item: -item[1].nbytes)
    placed = np.zeros((4, len(lifetimes)), np.int64)
    offsets: dict[object, int] = {}
    for count, (memory, life) in enumerate(lifetimes):
        firsts, lasts, starts, ends = placed[:, :count]
        alive = (firsts <= life.last) & (life.first <= lasts)
        # The n-th gap lies between the n-th lowest end and the next start, if it has any width.
        floors, ceilings = np.append(0, np.sort(ends[alive])), np.sort(starts[alive])
        fits = np.append(floors[:-1] + life.nbytes <= ceilings, True)
        offsets[memory] = offset = int(floors[fits.argmax()])
        placed[:, count] = life.first, life.last, offset, offset + life.nbytes
    for heir, addend in heirs.items():
        offsets[heir] = offsets[addend]
    return ArenaLayout(int(placed[3].max(initial=0)), offsets)


def _overwrite_residuals(
    program: Program, lifetimes: dict[object, _Lifetime]
) -> dict[object, object]:
    """Lets a product write over a residual that nothing else still reads, which spares the caches.

    Moves each such output's lifetime to the memory that it inherits, and returns those by output.
    """
    heirs: dict[object, object] = {}
    for index, step in enumerate(program.steps):
        for residual in leaves(step, Residual):
            memory, output = residual.addend.memory, step.output.memory
            inherited = heirs.get(memory, memory)
            life = lifetimes.get(inherited)
            alone = sum(buffer.memory is memory for buffer in step.reads) == 1
            if life and life.last == index and alone and output in lifetimes:
                life.last = lifetimes.pop(output).last
                heirs[output] = inherited
    return heirs


def _lifetimes(program: Program, alignment: int) -> dict[object, _Lifetime]:
    outputs = {buffer.memory for buffer in program.outputs}
    lifetimes: dict[object, _Lifetime] = {}
    for index, step in enumerate(program.steps):
        for buffer in step.reads:
            if buffer.memory in lifetimes:
                lifetimes[buffer.memory].last = index
        for buffer in step.writes:
            if buffer.memory not in outputs:
                padded = -(-buffer.nbytes // alignment) * alignment
                lifetimes[buffer.memory] = _Lifetime(padded, index, index)
    return lifetimes
