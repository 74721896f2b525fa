"""Measures how a tensor differs from a reference, one input after another."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from gemmserve.kernels.buffers import Array

_AT_ONCE = 1 << 15  # elements, so that their copies in float64 stay in the cache


def pairwise_sum(values: Array) -> Array:
    """Along the last axis, in float64. NumPy's own sum may take another order on another CPU."""
    values = values.astype(np.float64, copy=False)
    while (length := values.shape[-1]) > 1:
        half = length // 2
        sums = values[..., :half] + values[..., half : 2 * half]
        if length % 2:
            sums[..., 0] += values[..., -1]
        values = sums
    return values[..., 0]


@dataclass
class Difference:
    count: int = 0
    unequal: int = 0  # NaN equals NaN
    largest: float = 0.0  # gap; it is infinite where only one of the two is finite
    _squared_gaps: float = 0.0
    # Of the reference's finite elements, of which the first is taken for the origin of the sums.
    _finite: int = 0
    _origin: float = 0.0
    _sum: float = 0.0
    _squares: float = 0.0
    _low: float = math.inf
    _high: float = -math.inf

    def add(self, values: Array, reference: Array) -> Difference:
        """They have one shape, and any types."""
        values, reference = values.ravel(), reference.ravel()
        for start in range(0, values.size, _AT_ONCE):
            span = slice(start, start + _AT_ONCE)
            self._add(values[span].astype(np.float64), reference[span].astype(np.float64))
        return self

    @np.errstate(all="ignore")
    def _add(self, values: Array, reference: Array) -> None:
        gaps = np.abs(values - reference)
        if not np.isfinite(gaps).all():
            same = (values == reference) | (np.isnan(values) & np.isnan(reference))
            gaps = np.where(same, 0, np.where(np.isnan(gaps), np.inf, gaps))
            reference = reference[np.isfinite(reference)]
        self.count += gaps.size
        if largest := float(gaps.max()):
            self.unequal += int(np.count_nonzero(gaps))
            self.largest = max(self.largest, largest)
            self._squared_gaps += float(pairwise_sum(gaps * gaps))
        if not reference.size:
            return
        if not self._finite:
            self._origin = float(reference[0])
        centred = reference - self._origin
        self._finite += reference.size
        self._sum += float(pairwise_sum(centred))
        self._squares += float(pairwise_sum(centred * centred))
        self._low = min(self._low, float(reference.min()))
        self._high = max(self._high, float(reference.max()))

    @property
    def range(self) -> float:
        """Of the reference. If that is one number throughout, its magnitude stands in."""
        return (self._high - self._low or abs(self._origin)) if self._finite else 0.0

    @property
    def error(self) -> float:
        """The root mean square of the gaps, over the reference's standard deviation."""
        if not self.unequal:
            return 0.0
        if not self.range:
            return math.inf
        spread = self._squares - self._sum * self._sum / self._finite
        if spread <= 0:
            spread = self._finite * self.range * self.range
        return math.sqrt(self._squared_gaps / spread)
