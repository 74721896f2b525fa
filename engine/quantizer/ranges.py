"""Picks a tensor's scale and zero point, from a histogram of all that calibration saw of it."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from gemmserve.kernels.buffers import FLOAT32, Array

STEPS = 255
# A bin is the upper bits of a float: its sign, its exponent and five more. So bins are 3% wide at
# any magnitude, and no first pass is needed to find their range.
_DROPPED_BITS = 18
_BINS = 1 << (32 - _DROPPED_BITS)
_AT_ONCE = 1 << 17
# The shares of its largest magnitude at which a side may be cut off, from the whole down.
_CUTS = np.square(np.arange(96, 7, -1) / 96)
# Later inputs will have longer tails than the few that were seen.
_CLIPPING_WEIGHT = 4.0
_LEAST_SCALE = 2.0**-60  # leaves room for products of scales


class Levels(NamedTuple):
    """Of uint8."""

    scale: np.float32
    zero_point: np.uint8


class Histogram:
    def __init__(self) -> None:
        self._counts = np.zeros(_BINS, np.int64)
        self._low = self._high = 0.0  # a range always holds zero, which is what padding is

    def add(self, values: Array) -> None:
        """They are finite float32."""
        bits = values.reshape(-1).view(np.uint32)
        for start in range(0, bits.size, _AT_ONCE):
            bins = bits[start : start + _AT_ONCE] >> _DROPPED_BITS
            self._counts += np.bincount(bins, minlength=_BINS)
        self._low = min(self._low, float(values.min()))
        self._high = max(self._high, float(values.max()))

    def levels(self) -> Levels:
        """Those with the least squared error, from rounding and clipping together."""
        below, above = self._counts[_BINS // 2 :], self._counts[: _BINS // 2]
        negative, positive = _Side(below, -self._low), _Side(above, self._high)
        lows, highs = negative.cuts[:, None], positive.cuts[None, :]
        steps = (lows + highs) / STEPS
        errors = negative.error(lows, steps) + positive.error(highs, steps)
        low, high = np.unravel_index(np.argmin(errors), errors.shape)
        scale = np.float32(max(steps[low, high], _LEAST_SCALE) if steps.any() else 1)
        return Levels(scale, np.uint8(min(np.rint(negative.cuts[low] / float(scale)), STEPS)))


class _Side:
    """The magnitudes of the values of one sign."""

    def __init__(self, counts: Array, largest: float) -> None:
        self.cuts = largest * _CUTS
        bins = np.flatnonzero(counts).astype(np.uint32)
        centres = ((2 * bins + 1) << (_DROPPED_BITS - 1)).view(FLOAT32).astype(np.float64)
        self._values = np.minimum(centres, largest)
        terms = counts[bins] * np.array([np.ones(len(bins)), self._values, np.square(self._values)])
        # Running totals, which have only one order: of the bins before an index, and from it on.
        self._before = np.pad(np.cumsum(terms, axis=1), ((0, 0), (1, 0)))
        self._from = np.pad(np.cumsum(terms[:, ::-1], axis=1)[:, ::-1], ((0, 0), (0, 1)))

    def error(self, cuts: Array, steps: Array) -> Array:
        first_rounded = np.searchsorted(self._values, steps / 2)  # those before it become zero
        first_clipped = np.searchsorted(self._values, cuts, side="right")
        count, total, squares = self._from[:, first_clipped]
        clipping = squares - 2 * cuts * total + cuts * cuts * count
        rounding = self._from[0, first_rounded] * steps * steps / 12
        errors: Array = self._before[2, first_rounded] + rounding + _CLIPPING_WEIGHT * clipping
        return errors
