"""How C++ reads a step: the Python half of `Fields` in core/step.h."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any

import numpy as np

from gemmserve.kernels.backend import WeightCache
from gemmserve.kernels.buffers import (
    FLOAT16,
    FLOAT32,
    INT8,
    INT16,
    INT32,
    UINT8,
    Array,
    Buffer,
    Constant,
)
from gemmserve.kernels.cpu._native import Memory, address_of
from gemmserve.kernels.program import Extent, Program, plan_arena
from gemmserve.kernels.steps import Step

_TYPES = (FLOAT32, UINT8, INT8, INT16, INT32, FLOAT16)  # in the order of `Type`
_CACHE_LINE = 64
_NO_BASE = 0

Length = tuple[int, int]  # `each` and `extent`, as in core/step.h


class Layout:
    """Where each buffer of a program is during a run, and all that its steps point into."""

    def __init__(self, program: Program, cache: WeightCache) -> None:
        self.program = program
        present = (program.extents.get(buffer.memory) for buffer in program.inputs)
        self.extents = list(dict.fromkeys([None, *present]))
        self.capacities = [extent.capacity if extent else 1 for extent in self.extents]
        self.places: dict[object, tuple[int, Length]] = {}
        arguments = program.inputs + program.outputs
        self.arena_sizes = [
            self._place_in_arena(extent, base)
            for base, extent in enumerate(self.extents, 1 + len(arguments))
        ]
        for base, buffer in enumerate(arguments, 1):
            self.places[buffer.memory] = base, (0, 0)
        self.cache = cache
        self.held: list[object] = []
        self.parameter_bytes = 0
        self.constant_bytes = sum(map(_constant_bytes, program.steps))

    def live(self, buffer: Buffer, amount: int) -> Length:
        """An amount that is given at full capacity, and shrinks as the buffer does."""
        index = self.extents.index(self.program.extents.get(buffer.memory))
        return amount // self.capacities[index], index

    def _place_in_arena(self, extent: Extent | None, base: int) -> int:
        """Places the intermediates that have this extent, and gives their size for a count of 1.

        Their offsets shrink with the live count, so a small run touches little memory.
        """
        program, index = self.program, self.extents.index(extent)
        capacity = self.capacities[index]
        written = (buffer for step in program.steps for buffer in step.writes)
        others = (buffer for buffer in written if program.extents.get(buffer.memory) is not extent)
        without_others = replace(program, outputs=(*program.outputs, *others))
        arena = plan_arena(without_others, _CACHE_LINE * capacity, overwrite=True)
        for memory, offset in arena.offsets.items():
            self.places[memory] = base, (offset // capacity, index)
        return arena.nbytes // capacity


class Fields:
    def __init__(self, step: Step, layout: Layout) -> None:
        self._step = step
        self._layout = layout

    def value(self, path: str) -> Any:
        value: Any = self._step
        for name in path.split("."):
            value = value[int(name)] if name.isdigit() else getattr(value, name, None)
        return value

    def type(self, path: str) -> int:
        return _TYPES.index(self.value(path).dtype)

    def live_size(self, path: str) -> Length:
        buffer = self.value(path)
        return self._layout.live(buffer, buffer.size)

    def live_length(self, path: str, axis: int) -> Length:
        buffer = self.value(path)
        length = buffer.shape[axis]
        shrinks = length > 1 and math.prod(buffer.shape[:axis]) == 1
        return self._layout.live(buffer, length) if shrinks else (length, 0)

    def operand(self, path: str) -> tuple[int, Length]:
        buffer = self.value(path)
        if buffer is None:
            return _NO_BASE, (0, 0)
        if not isinstance(buffer, Constant):
            return self._layout.places[buffer.memory]
        array = self._layout.cache.get((buffer.key, "cpu"), buffer.load)
        self._layout.held.append(array)
        return _NO_BASE, (address_of(array), 0)

    def elements(self, path: str) -> int:
        if (array := self.value(path)) is None:
            return 0
        dense = np.require(array, requirements=["C", "A"])
        self._layout.held.append(dense)
        self._layout.parameter_bytes += dense.nbytes
        return address_of(dense)

    def prepared(self, path: str, packing: bytes, pack: Callable[[Array], Memory]) -> Memory:
        constant = self.value(path)
        memory = self._layout.cache.get(_key(constant, packing), lambda: pack(constant.load()))
        self._layout.held.append(memory)
        return memory

    def has_room(self, path: str, packing: bytes, nbytes: int) -> bool:
        return self._layout.cache.has_room(_key(self.value(path), packing), nbytes)

    def other_constants(self) -> int:
        return self._layout.constant_bytes - _constant_bytes(self._step)


def _constant_bytes(step: Step) -> int:
    return sum(buffer.nbytes for buffer in step.reads if isinstance(buffer, Constant))


def _key(constant: Constant, packing: bytes) -> Hashable:
    return constant.key, constant.shape, packing
