"""Float32 functions. Every NumPy operation on float32 below is exactly one rounding."""

import math

import numpy as np
from numpy.typing import ArrayLike

from gemmserve.kernels.buffers import Array

f32 = np.float32

NAN = np.uint32(0x7FC00000).view(f32)
LOG2_E = f32(1 / math.log(2))
LN2_HIGH = f32(355 / 512)  # so short that its product with an exponent is exact
LN2_LOW = f32(math.log(2) - 355 / 512)
TAYLOR = [f32(1 / math.factorial(power)) for power in range(7, 1, -1)]
# Fitted polynomials, highest power first: 2^x from -1/2 to 1/2, and log2(1 - Φ(x)) from 0 to 6.
EXP2 = (0.0013264742, 0.009671518, 0.055507336, 0.24022242, 0.693147, 1)
LOG2_TAIL = (2.657352e-5, -0.000711013, 0.007885677, -0.053105216, -0.45900184, -1.1511277, -1)
ROOT_OF_TAIL = (0.00535302, -0.04057651, -0.08663586, 0.9162076)  # (1 - Φ(x))^(1/8) from 0 to 5.5


def fma(a: ArrayLike, b: ArrayLike, c: ArrayLike) -> Array:
    """a·b + c of float32 values, rounded once.

    The product is exact in float64, but the sum is not, and may land on one of float32's ties. It
    is then moved one step toward the true sum, so that the final rounding goes the right way.
    """
    a, b, c = (np.asarray(x, f32).astype(np.float64) for x in (a, b, c))
    product, c = np.broadcast_arrays(a * b, c)
    total = np.asarray(product + c)
    may_tie = total.view(np.int64) & (2**28 - 1) == 0
    product, c, tie = product[may_tie], c[may_tie], total[may_tie]
    share_of_c = tie - product
    lost = (product - (tie - share_of_c)) + (c - share_of_c)  # NaN if the sum is not finite
    total[may_tie] = np.where(np.abs(lost) > 0, np.nextafter(tie, np.copysign(np.inf, lost)), tie)
    return total.astype(f32)


def dot(a: Array, b: Array) -> Array:
    """`a @ b` with one `fma` for each term, in ascending depth. A zero sum is +0."""
    total = np.zeros((), f32)
    for k in range(a.shape[-1]):
        total = fma(a[..., :, k, None], b[..., None, k, :], total)
    return total + f32(0)


def canonical(x: Array) -> Array:
    return np.where(np.isnan(x), NAN, x)


def clamp(x: Array, low: float, high: float) -> Array:
    """NaN and the sign of zero pass through."""
    return np.where(x < f32(low), f32(low), np.where(x > f32(high), f32(high), x))


def exp_parts(x: Array) -> tuple[Array, Array]:
    """(p, q) such that e^x = p·(1 + q) and p is a power of two, for x from -87 to 0."""
    n = np.rint(x * LOG2_E)
    r = (x - n * LN2_HIGH) - n * LN2_LOW
    series = np.full_like(r, TAYLOR[0])
    for coefficient in TAYLOR[1:]:
        series = series * r + coefficient
    return np.ldexp(f32(1), n.astype(np.int32)), series * (r * r) + r


def exp(x: Array, cutoff: float) -> Array:
    """e^x for x up to 0, and 0 below the cutoff."""
    p, q = exp_parts(np.fmax(x, f32(cutoff)))
    return np.where(x < cutoff, f32(0), p * (q + f32(1)))


def sigmoid(x: Array) -> Array:
    e = exp(-np.abs(x), -87)
    return np.where(np.isnan(x), x, np.where(x < 0, e, f32(1)) / (e + f32(1)))


def tanh(x: Array) -> Array:
    p, q = exp_parts(np.fmin(np.abs(x), f32(10)) * f32(-2))
    m = p * q + (p - f32(1))
    return np.where(np.isnan(x), x, np.copysign(m / (m + f32(2)), x))


def hard_swish(x: Array) -> Array:
    t = clamp(x, -3, np.inf)
    return t * (clamp(t + f32(3), -np.inf, 6) * f32(1 / 6))


def polynomial(coefficients: tuple[float, ...], x: Array) -> Array:
    total = np.full_like(x, coefficients[0])
    for coefficient in coefficients[1:]:
        total = fma(total, x, coefficient)
    return total


def exp2(x: Array) -> Array:
    """2^x for x from -125 to 0."""
    n = np.rint(x)
    return np.asarray(np.ldexp(polynomial(EXP2, x - n), np.nan_to_num(n).astype(np.int32)))


def gelu(x: Array) -> Array:
    """x·Φ(x), as max(x, 0) less a tail that is 0 from 6 on."""
    size = np.where(np.abs(x) < 6, np.abs(x), f32(0))
    return fma(-size, exp2(polynomial(LOG2_TAIL, size)), np.where(x < 0, f32(0), x))


def short_gelu(x: Array) -> Array:
    """Within 0.0002 of `gelu`, in half its operations."""
    size = np.fmin(np.abs(x), f32(5.5))
    tail = polynomial(ROOT_OF_TAIL, size)
    for _ in range(3):
        tail = tail * tail
    return fma(-size, tail, np.where(x < 0, f32(0), x))


def gelu_tanh(x: Array) -> Array:
    t = clamp(x, -10, np.inf)
    inner = (t * t * f32(0.044715) + f32(1)) * t * f32(math.sqrt(8 / math.pi))
    return np.asarray(t * sigmoid(inner))


def leaky_relu(x: Array, slope: float) -> Array:
    return np.where(x < 0, x * f32(slope), x)


def softmax(x: Array) -> Array:
    largest = x.max(axis=-1, keepdims=True)  # NaN if the row has one
    e = exp(x - largest, -64)
    unit = f32(2.0 ** (62 - x.shape[-1].bit_length()))
    total = (e * unit).astype(np.int64).sum(axis=-1, keepdims=True)
    return np.where(np.isfinite(largest), e / (total.astype(f32) / unit), NAN)
