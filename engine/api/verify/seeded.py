"""Numbers that are the same everywhere. NumPy's generators may change, and call a math library."""

from __future__ import annotations

import hashlib
import math

import numpy as np

from gemmserve.kernels.buffers import FLOAT32, INT16, Array, DType


class Seeded:
    def __init__(self, seed: str) -> None:
        self._seed, self._draws = seed, 0

    def integers(self, dtype: DType, *shape: int) -> Array:
        """Over the type's whole range."""
        self._draws += 1
        stream = hashlib.shake_128(f"{self._seed} {self._draws}".encode())
        data = stream.digest(math.prod(shape) * dtype.itemsize)
        return np.frombuffer(data, dtype.newbyteorder("<")).astype(dtype).reshape(shape)

    def floats(self, *shape: int, within: float = 1.0, around: float = 0.0) -> Array:
        fractions = self.integers(INT16, *shape).astype(FLOAT32) / np.float32(32_768)
        values: Array = fractions * np.float32(within) + np.float32(around)
        return values
