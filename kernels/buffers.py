"""The operands of a step: dense, row-major arrays that are described before they exist."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
DType = np.dtype[Any]
Shape = tuple[int, ...]

FLOAT32: DType = np.dtype(np.float32)
FLOAT16: DType = np.dtype(np.float16)  # only between the steps of transformers
UINT8: DType = np.dtype(np.uint8)
INT8: DType = np.dtype(np.int8)
INT16: DType = np.dtype(np.int16)
INT32: DType = np.dtype(np.int32)


@dataclass(frozen=True, eq=False)
class Buffer:
    """An input, an output or an intermediate of a program. It has under 2^31 elements."""

    dtype: DType
    shape: Shape
    # Buffers that share this token are the same bytes, seen with another shape.
    memory: object = field(default_factory=object, kw_only=True, repr=False)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def reshape(self, *shape: int) -> Self:
        """The same bytes with another shape, in which one dimension may be -1."""
        known = math.prod(length for length in shape if length != -1)
        full = tuple(self.size // known if length == -1 else length for length in shape)
        assert math.prod(full) == self.size, (self.shape, shape)
        return replace(self, shape=full)


@dataclass(frozen=True, eq=False)
class Constant(Buffer):
    """A buffer whose contents are known when a program is compiled. Any operand may be one."""

    # Constants with equal keys hold the same elements in the same order, whatever their shapes.
    key: Hashable
    source: Callable[[], Array] = field(repr=False)

    @classmethod
    def of(cls, array: Array) -> Constant:
        dense = np.ascontiguousarray(array)
        key = (dense.dtype.char, hashlib.sha256(dense.data).digest())
        return cls(dense.dtype, array.shape, key, lambda: dense)

    def load(self) -> Array:
        """The contents, dense and aligned. This may read a file, so look in the cache first."""
        return np.require(self.source(), requirements=["C", "A"]).reshape(self.shape)
