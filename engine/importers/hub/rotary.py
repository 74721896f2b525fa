"""The angles of rotary positions, without a math library, whose last bits differ by machine."""

from __future__ import annotations

import math
from decimal import Context, Decimal

import numpy as np

from gemmserve.kernels.buffers import FLOAT32, Array

_TERMS = 16  # of each Taylor series, which is then exact in float64 from -π to π


def rotary_table(base: float, depth: int, positions: int) -> Array:
    """float32 [positions, depth]: the cosines and then the sines, of PyTorch's float32 angles."""
    exact = Context(prec=30)
    powers = [exact.power(Decimal(base), exact.divide(i, depth)) for i in range(0, depth, 2)]
    frequencies = np.float32(1) / np.array([float(power) for power in powers], FLOAT32)
    angles = (np.arange(positions, dtype=FLOAT32)[:, None] * frequencies).astype(np.float64)
    angles -= np.rint(angles / math.tau) * math.tau
    cosines, sines = np.zeros_like(angles), np.zeros_like(angles)
    for term in reversed(range(_TERMS)):
        cosines = 1 / math.factorial(2 * term) - cosines * angles * angles
        sines = 1 / math.factorial(2 * term + 1) - sines * angles * angles
    return np.concatenate([cosines, sines * angles], axis=1).astype(FLOAT32)
