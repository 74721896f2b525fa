"""Fixed-point primitives on int64 arrays, and the four rounding rules built from them."""

import math

import numpy as np
from numpy.typing import ArrayLike

from gemmserve.kernels.buffers import Array
from gemmserve.kernels.stage import Rescale, Rule

RULES = {
    "double": Rule.DOUBLE,
    "double_f32": Rule.DOUBLE,
    "single": Rule.SINGLE,
    "float": Rule.FLOAT,
}


def wide(x: ArrayLike) -> Array:
    return np.asarray(x, np.int64)


def sat(x: ArrayLike, bits: int) -> Array:
    return np.minimum(np.maximum(wide(x), -(1 << bits - 1)), (1 << bits - 1) - 1)


def up(x: ArrayLike, n: ArrayLike) -> Array:
    """x / 2^n, with ties upward."""
    return wide((wide(x) + (1 << wide(n) >> 1)) >> wide(n))


def away(x: ArrayLike, n: ArrayLike) -> Array:
    """x / 2^n, with ties away from zero."""
    return np.sign(x) * up(np.abs(wide(x)), n)


def mul32(a: ArrayLike, b: ArrayLike) -> Array:
    return sat(up(wide(a) * b, 31), 32)


def mul16(a: ArrayLike, b: ArrayLike) -> Array:
    return sat(up(wide(a) * b, 15), 16)


def divide_toward_zero(x: ArrayLike, divisor: int) -> Array:
    return wide(np.sign(x) * (np.abs(x) // divisor))


def nearest(x: ArrayLike, ties_away: bool = False) -> Array:
    """Float32 values as integers. Those far outside every type's range stop at ±2^62."""
    x = np.clip(np.asarray(x, np.float64), -(2.0**62), 2.0**62)
    return wide(np.trunc(x + np.copysign(0.5, x)) if ties_away else np.rint(x))


def double_rounding(x: ArrayLike, multiplier: ArrayLike, exponent: ArrayLike) -> Array:
    shifted = sat(sat(x, 32) << np.maximum(wide(exponent), 0), 32)
    return away(mul32(shifted, multiplier), np.maximum(-wide(exponent), 0))


def apply_rule(rule: Rule, x: ArrayLike, multiplier: ArrayLike, exponent: ArrayLike) -> Array:
    match rule:
        case Rule.DOUBLE:
            return double_rounding(x, multiplier, exponent)
        case Rule.SINGLE:
            return up(wide(x) * multiplier, 31 - wide(exponent))
        case Rule.FLOAT:
            return nearest(wide(x).astype(np.float32) * np.asarray(multiplier, np.float32))


def rescale(x: ArrayLike, by: Rescale) -> Array:
    """Scales the last axis of `x` by a `Rescale`."""
    return apply_rule(by.rule, x, by.multiplier, by.exponent)


def split(real: float) -> tuple[int, int]:
    """A positive number as a 31-bit multiplier and an exponent."""
    fraction, exponent = math.frexp(real)
    multiplier = math.floor(fraction * 2**31 + 0.5)
    if multiplier == 2**31:
        multiplier, exponent = 2**30, exponent + 1
    return (0, 0) if exponent < -31 else (multiplier, exponent)


def rescale_by(rule: Rule, reals: ArrayLike) -> Rescale:
    """The `Rescale` that multiplies each channel by one of `reals`."""
    reals = np.atleast_1d(reals)
    if rule == Rule.FLOAT:
        return Rescale(rule, reals.astype(np.float32), np.zeros(len(reals), np.int32))
    multipliers, exponents = zip(*(split(float(real)) for real in reals), strict=True)
    return Rescale(rule, np.array(multipliers, np.int32), np.array(exponents, np.int32))


def derive_rescale(
    rounding: str, a_scale: ArrayLike, b_scale: ArrayLike, output_scale: ArrayLike
) -> Rescale:
    """The `Rescale` for `a_scale·b_scale / output_scale` under a rule named as in requests."""
    a, b, y = (np.asarray(scale, np.float32) for scale in (a_scale, b_scale, output_scale))
    real = a.astype(np.float64) * b / y if rounding in ("double", "single") else a * b / y
    return rescale_by(RULES[rounding], real)
