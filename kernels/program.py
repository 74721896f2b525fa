"""A list of steps, and where its intermediates live."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from gemmserve.kernels.buffers import Buffer
from gemmserve.kernels.stage import Residual
from gemmserve.kernels.steps import Step, leaves


@dataclass(frozen=True, eq=False)
class Program:
    """One operator or a whole model.

    Each piece of memory is written by one step, before any step reads it. Every output is such a
    piece, and no two outputs are the same one; later steps may read it. An input may go unused.
    """

    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]
    steps: tuple[Step, ...]

    @cached_property
    def operations(self) -> int:
        return sum(step.operations for step in self.steps)


@dataclass(frozen=True)
class Arena:
    """One block that holds all intermediates; those not alive together share its bytes."""

    nbytes: int
    offsets: dict[object, int]  # by Buffer.memory


@dataclass
class _Lifetime:
    nbytes: int
    first: int
    last: int


def plan_arena(program: Program, alignment: int = 64, *, overwrite: bool = False) -> Arena:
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
    return Arena(int(placed[3].max(initial=0)), offsets)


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
