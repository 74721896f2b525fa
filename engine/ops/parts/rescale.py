"""Derives the multipliers of the four rounding rules of docs/arithmetic.md."""

from __future__ import annotations

from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from gemmserve.engine.errors import invalid
from gemmserve.engine.tensors.quantization import is_normal
from gemmserve.kernels.buffers import FLOAT32, INT32, Array
from gemmserve.kernels.stage import Rescale, Rule

Rounding = Literal["double_f32", "double", "single", "float"]

_RULES = {
    "double_f32": (Rule.DOUBLE, np.float32),
    "double": (Rule.DOUBLE, np.float64),
    "single": (Rule.SINGLE, np.float64),
    "float": (Rule.FLOAT, np.float32),
}


def derive_rescale(
    rounding: Rounding, a: ArrayLike, b: ArrayLike, output: ArrayLike, field: str = "output.scale"
) -> Rescale:
    """For the multiplier `a·b / output`, from float32 scales that broadcast to one flat list."""
    rule, precision = _RULES[rounding]
    a, b, output = (np.asarray(scale, FLOAT32).astype(precision) for scale in (a, b, output))
    with np.errstate(over="ignore", under="ignore"):
        multiplier = np.atleast_1d(a * b / output)
    if not is_normal(multiplier) or multiplier.max() >= 2**30:
        raise invalid(
            field, "is out of proportion: the input scales over it must be from 1.2e-38 to 2^30"
        )
    if rule == Rule.FLOAT:
        return Rescale(rule, multiplier, np.zeros(multiplier.shape, INT32))
    return Rescale(rule, *split_multiplier(multiplier))


def split_multiplier(multiplier: Array) -> tuple[Array, Array]:
    """`m` and `e` such that the multiplier is nearest to `m·2^(e − 31)`, with `m` of 31 bits."""
    fraction, exponent = np.frexp(multiplier.astype(np.float64))
    mantissa = round_away(fraction * 2.0**31).astype(np.int64)
    carried = mantissa == 2**31
    mantissa, exponent = mantissa >> carried, exponent + carried
    kept = exponent >= -31
    return (mantissa * kept).astype(INT32), (exponent * kept).astype(INT32)


def round_away(values: ArrayLike) -> Array:
    """To the nearest whole float64, ties away from zero. Infinities stay."""
    fraction, whole = np.modf(np.asarray(values, np.float64))
    rounded: Array = whole + np.trunc(2 * fraction)
    return rounded
