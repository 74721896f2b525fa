"""Functions of float32 terms, made of instructions that round alike on every device.

So each is written once, and no math library takes part. docs/arithmetic.md gives their errors.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from gemmserve.engine.compile.terms import (
    Term,
    TermLike,
    apply,
    clamp,
    equal,
    fma,
    from_bits,
    minimum,
    to_bits,
    to_float,
    to_int,
    where,
)
from gemmserve.kernels.tensor_steps import Op

_LN2 = 0.6931471805599453
_LN2_HIGH = 45426 / 65536  # so short that its product with an exponent is exact
_LN2_LOW = _LN2 - _LN2_HIGH
_SIGN = -(1 << 31)
_ROOT_OF_HALF = 0x3F3504F3  # as bits
# Polynomials, highest power first: (e^x - 1 - x)/x², and (log((1 + x)/(1 - x)) - 2x)/x³ in x².
_EXP = [1 / math.factorial(power) for power in range(7, 1, -1)]
_LOG = (2 / 9, 2 / 7, 2 / 5, 2 / 3)
# These are fitted: erf(x)/x - 1 in x² up to 1, and log(1 - erf(1 + x)) up to 3.
_ERF = (7.8824974e-5, -0.0008018855, 0.005189312, -0.026854329, 0.11283597, -0.37612626, 0.12837917)
_TAIL = (1.5327828e-4, -0.0017085726, 0.009741133, -0.041419223, -0.8431367, -2.6389654, -1.8496056)


def polynomial(coefficients: Sequence[float], x: Term) -> Term:
    total = fma(coefficients[0], x, coefficients[1])
    for coefficient in coefficients[2:]:
        total = fma(total, x, coefficient)
    return total


def sqrt(x: Term) -> Term:
    return apply(Op.SQRT, x)


def rint(x: Term) -> Term:
    return apply(Op.ROUND, x)


def floor(x: Term) -> Term:
    return where(rint(x) > x, rint(x) - 1, rint(x))


def ceil(x: Term) -> Term:
    return -floor(-x)


def with_sign(size: Term, of: Term) -> Term:
    return from_bits(to_bits(size) | (to_bits(of) & _SIGN))


def exp(x: Term, rest: Term | None = None) -> Term:
    """`rest` is a small part of the exponent that float32 has no room for."""
    x = clamp(x, -104, 89)
    n = rint(x * (1 / _LN2))
    r = fma(n, -_LN2_LOW, fma(n, -_LN2_HIGH, x))
    fraction = _expm1_near_zero(r if rest is None else r + rest) + 1
    half = to_int(n) >> 1  # 2^n itself may be no float32
    return fraction * _power_of_two(half) * _power_of_two(to_int(n) - half)


def expm1(x: Term) -> Term:
    return where(abs(x) < _LN2 / 2, _expm1_near_zero(x), exp(x) - 1)


def _expm1_near_zero(x: Term) -> Term:
    return fma(polynomial(_EXP, x), x * x, x)


def _power_of_two(n: Term) -> Term:
    return from_bits(n + 127 << 23)


def log(x: Term) -> Term:
    high, low = _log_parts(x)
    return high + low


def log1p(x: Term) -> Term:
    total = x + 1
    return log(total) + where(_is_ordinary(total), (x - (total - 1)) / total, 0)


def _log_parts(x: Term) -> tuple[Term, Term]:
    """Of x = m·2^n, with m near 1: most of n·log(2), which is exact, and all the rest."""
    subnormal = x < 2.0**-126
    bits = to_bits(where(subnormal, x * 2.0**23, x))
    n = bits - _ROOT_OF_HALF >> 23
    f = from_bits(bits - (n << 23)) - 1
    s = f / (f + 2)
    log_m = fma(s, fma(polynomial(_LOG, s * s), s * s, -f), f)
    exponent = to_float(n - where(subnormal, 23, 0))
    special = where(equal(x, 0), -math.inf, sqrt(x))  # the root is NaN or infinite as the log is
    return where(_is_ordinary(x), exponent * _LN2_HIGH, special), fma(exponent, _LN2_LOW, log_m)


def _is_ordinary(x: Term) -> Term:
    return (x > 0) & (x < math.inf)


def power(x: Term, y: Term) -> Term:
    """With the special cases of C's `pow`."""
    high, low = _log_parts(abs(x))
    total = high + low
    exponent = y * total
    rest = fma(y, (high - total) + low, fma(y, total, -exponent))
    size = exp(exponent, where(abs(exponent) < 104, rest, 0))
    size = where(equal(abs(x), 1) | equal(y, 0), 1, size)
    whole = equal(rint(y), y)
    odd = whole & (equal(rint(y * 0.5), y * 0.5) ^ 1)
    undefined = _is_ordinary(-x) & (whole ^ 1)
    return where(undefined, math.nan, where(odd, with_sign(size, x), size))


def erf(x: Term) -> Term:
    tail = exp(polynomial(_TAIL, minimum(abs(x), 4) - 1))
    return where(abs(x) < 1, fma(polynomial(_ERF, x * x), x, x), with_sign(1 - tail, x))


def dequantize(levels: Term, scale: TermLike, zero_point: TermLike) -> Term:
    """As the `Dequantize` step does, for levels of 16 bits or fewer."""
    return to_float(levels - zero_point) * scale


def quantize(x: Term, scale: TermLike, zero_point: Term, low: TermLike, high: TermLike) -> Term:
    """As the `Quantize` step does, for levels of 16 bits or fewer. NaN gives `low`."""
    return clamp(Term(False, Op.TO_LEVEL, (x / scale, zero_point)), low, high)
