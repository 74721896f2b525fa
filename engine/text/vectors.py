"""What is done to embeddings on the host, in an order that no machine can change."""

from __future__ import annotations

import numpy as np

from gemmserve.kernels.buffers import FLOAT32, Array
from gemmserve.kernels.cpu import default_float_mode

_LEAST_LENGTH = 1e-12


def row_dots(a: Array, b: Array) -> Array:
    """In float64, from left to right. NumPy's sums choose an order, but its running sums cannot."""
    return np.multiply(a, b, dtype=np.float64).cumsum(axis=1)[:, -1]


def lengths(vectors: Array) -> Array:
    return np.asarray(np.maximum(np.sqrt(row_dots(vectors, vectors)), _LEAST_LENGTH))


def normalized(vectors: Array) -> Array:
    with default_float_mode():
        return np.asarray(vectors / lengths(vectors)[:, None].astype(FLOAT32))


def cosines(a: Array, b: Array) -> Array:
    """Of each row of `a` with that of `b`, in float64."""
    with default_float_mode():
        return np.asarray(row_dots(a, b) / (lengths(a) * lengths(b)))
