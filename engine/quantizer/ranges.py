"""Picks a tensor's scale and zero point, from the extremes that it reached for each input.

Nothing that was seen is clipped. A network's rare large values are the features that it has found,
so clipping them does far more harm than their share of the squared error suggests.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from gemmserve.kernels.buffers import Array

TOP_LEVEL = 255
LEAST_SCALE = 2.0**-60  # leaves room for products of scales


class Uint8Levels(NamedTuple):
    scale: np.float32
    zero_point: np.uint8


class Range:
    def __init__(self) -> None:
        # Of each input's reach below zero and above it. A range holds zero, which padding is.
        self._most, self._total, self._count = np.zeros(2), np.zeros(2), 0

    def add(self, values: Array) -> None:
        """They are finite, and for one input."""
        reach = np.array([-values.min(initial=0), values.max(initial=0)], np.float64)
        self._most, self._total = np.maximum(self._most, reach), self._total + reach
        self._count += 1

    def levels(self) -> Uint8Levels:
        """Later inputs may pass the farthest by as much as that passed the mean.

        So a tensor that always reaches the same bound, as behind Relu6, gets no room to spare.
        """
        below, above = 2 * self._most - self._total / self._count
        scale = np.float32(max((below + above) / TOP_LEVEL, LEAST_SCALE) if below + above else 1)
        return Uint8Levels(scale, np.uint8(min(np.rint(below / float(scale)), TOP_LEVEL)))
