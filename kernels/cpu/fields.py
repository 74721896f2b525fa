"""How C++ reads a step: the Python half of `Fields` in core/step.h."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from gemmserve.kernels.backend import WeightCache
from gemmserve.kernels.buffers import FLOAT32, INT8, INT16, INT32, UINT8, Array, Constant
from gemmserve.kernels.cpu._native import Memory, address_of
from gemmserve.kernels.program import Program, plan_arena
from gemmserve.kernels.steps import Step

_TYPES = (FLOAT32, UINT8, INT8, INT16, INT32)  # in the order of `Type`
_NO_BASE, _ARENA_BASE, _FIRST_ARGUMENT_BASE = range(3)


class Layout:
    """Where each buffer of a program is during a run, and all that its steps point into."""

    def __init__(self, program: Program, cache: WeightCache) -> None:
        arena = plan_arena(program, overwrite=True)
        self.arena_size = arena.nbytes
        self.places = {memory: (_ARENA_BASE, offset) for memory, offset in arena.offsets.items()}
        for base, buffer in enumerate(program.inputs + program.outputs, _FIRST_ARGUMENT_BASE):
            self.places[buffer.memory] = (base, 0)
        self.cache = cache
        self.held: list[object] = []
        self.parameter_bytes = 0
        self.constant_bytes = sum(map(_constant_bytes, program.steps))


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

    def operand(self, path: str) -> tuple[int, int]:
        buffer = self.value(path)
        if buffer is None:
            return _NO_BASE, 0
        if not isinstance(buffer, Constant):
            return self._layout.places[buffer.memory]
        array = self._layout.cache.get((buffer.key, "cpu"), buffer.load)
        self._layout.held.append(array)
        return _NO_BASE, address_of(array)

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
