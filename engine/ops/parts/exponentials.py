"""Float64 functions for tables. Unlike a math library's, they give the same bits everywhere."""

from __future__ import annotations

import math

import numpy as np

from gemmserve.kernels.buffers import Array

_LN2_HIGH, _LN2_LOW = 0.6931471803691238, 1.9082149292705877e-10  # the first has only 32 bits


def _parts(x: Array) -> tuple[Array, Array]:
    """p and q, with `e^x = p·(1 + q)`. Past ±200, no float32 could tell results apart."""
    x = np.clip(x.astype(np.float64), -200, 200)
    n = np.rint(x / _LN2_HIGH)
    r, q = x - n * _LN2_HIGH - n * _LN2_LOW, np.zeros_like(x)
    for power in range(14, 0, -1):
        q = (q + 1 / math.factorial(power)) * r
    return np.ldexp(1.0, n.astype(np.int32)), q


def exp(x: Array) -> Array:
    p, q = _parts(x)
    return np.asarray(p * q + p)


def expm1(x: Array) -> Array:
    p, q = _parts(x)
    return np.asarray(p * q + (p - 1))


def tanh(x: Array) -> Array:
    m = expm1(-2 * abs(x))
    return np.asarray(np.copysign(m / (m + 2), x))
