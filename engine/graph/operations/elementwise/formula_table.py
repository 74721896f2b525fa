"""The table of elementwise formulas. A new one is a line of `DEFINITIONS`."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from gemmserve.engine.compile import functions as f
from gemmserve.engine.compile.terms import (
    Term,
    apply,
    clamp,
    equal,
    fma,
    maximum,
    minimum,
    number,
    to_float,
    to_int,
    where,
)
from gemmserve.engine.graph.operations.shared.expressions import unless
from gemmserve.kernels.buffers import Array
from gemmserve.kernels.tensor_steps import Op

Function = Callable[..., Term]  # of a node's operands, and then its parameters
OnHost = Callable[..., Array]

_WIDEST_ANGLE = 2.0**20
_SINE = [(-1) ** k / math.factorial(2 * k + 1) for k in range(4, 0, -1)]
_COSINE = [(-1) ** k / math.factorial(2 * k) for k in range(5, -1, -1)]
_RIGHT_ANGLE = (1.5707963705062866, -4.371138828673793e-08, -1.7151245100058819e-15)  # their sum


@dataclass(frozen=True)
class Definition:
    floats: Function | None = None
    integers: Function | None = None
    masks: Function | None = None
    # The same in NumPy, for constants, which may have 64 bits. It must be exact on every CPU.
    on_host: OnHost | None = None
    # If integers may overflow, it is a rough result in floats, which shows when they do.
    estimate: Function | None = None
    gives_mask: bool = False
    compares: bool = False  # it depends on which of two operands is greater, and on no more
    mixes_types: bool = False  # its second operand may have another type than the first


def _arithmetic(function: Function, on_host: OnHost | None = None) -> Definition:
    return Definition(function, function, on_host=on_host, estimate=function)


def _comparison(function: Function, on_host: OnHost) -> Definition:
    return Definition(function, function, function, on_host, gives_mask=True, compares=True)


def _choice(function: Function, wins: OnHost) -> Definition:
    def on_host(a: Array, b: Array) -> Array:
        return np.where(wins(a, b) | (a != a), a, b)  # np.minimum leaves zeros' signs to the CPU

    return Definition(function, function, on_host=on_host, compares=True)


def _bits(function: Function, on_host: OnHost) -> Definition:
    return Definition(None, function, function, on_host)


def _is_finite(x: Term) -> Term:
    return abs(x) < math.inf


def _signed(size: Term, like: Term) -> Term:
    return f.with_sign(abs(size), like) * 1  # the product leaves NaN without a sign


def _sign(x: Term) -> Term:
    return where(x > 0, 1, where(x < 0, -1, x + 0))


def _is_infinite(x: Term, negative: float, positive: float) -> Term:
    return equal(x, -math.inf) & int(bool(negative)) | equal(x, math.inf) & int(bool(positive))


def _elu(x: Term, alpha: float) -> Term:
    return where(x < 0, alpha * f.expm1(x), x)


def _softplus(x: Term) -> Term:
    return maximum(x, 0) + f.log1p(f.exp(-abs(x)))


def _swish(x: Term, alpha: float) -> Term:
    return x * apply(Op.SIGMOID, x if alpha == 1 else x * alpha)


def _sine(x: Term, quarter_turns: int) -> Term:
    n, rest = f.rint(x * (2 / math.pi)), x
    for part in _RIGHT_ANGLE:
        rest = fma(n, -part, rest)
    square, quarter = rest * rest, to_int(n) + quarter_turns
    sine = fma(f.polynomial(_SINE, square) * square, rest, rest)
    size = where(quarter & 1, f.polynomial(_COSINE, square), sine)
    fine = (abs(x) <= _WIDEST_ANGLE) | _is_finite(x) ^ 1
    return unless(where(quarter & 2, -size, size), fine, "take a sine or cosine beyond 2^20")


def _quotient(a: Term, b: Term) -> Term:
    overflows = equal(a, -(2**31)) & equal(b, -1)
    return unless(a / b, (equal(b, 0) | overflows) ^ 1, "divide an integer by 0, or -2^31 by -1")


def _host_quotient(a: Array, b: Array) -> Array:
    if a.dtype.kind == "i" and a.itemsize >= 4 and ((a == np.iinfo(a.dtype).min) & (b == -1)).any():
        raise OverflowError
    quotient: Array = a / b if a.dtype.kind == "f" else (a - _host_remainder(a, b)) // b
    return quotient


def _remainder(a: Term, b: Term) -> Term:
    """It is exact, and has the sign of a."""
    if not a.is_float:
        return unless(a - a / b * b, b, "divide an integer by 0")
    rest, unit = abs(a), abs(b)
    for _ in range(6):  # each takes at least 23 bits off the quotient
        rest = fma(-f.rint(rest / unit), unit, rest)
    size = where(abs(a) < unit, a, where(rest < 0, rest + unit, rest))
    overflows = _is_finite(a) & (unit > 0) & equal(abs(a) / unit, math.inf)
    return unless(_signed(size, a), overflows ^ 1, "take the remainder of too large a quotient")


def _host_remainder(a: Array, b: Array) -> Array:
    if a.dtype.kind != "f" and not b.all():
        raise ValueError
    rest: Array = np.fmod(a, b)
    return rest


def _modulo(a: Term, b: Term) -> Term:
    """It has the sign of b."""
    rest = _remainder(a, b)
    moved = where((rest < 0) & (b > 0) | (rest > 0) & (b < 0), rest + b, rest)
    return _signed(moved, b) if a.is_float else moved


def _host_modulo(a: Array, b: Array) -> Array:
    rest = _host_remainder(a, b)
    moved = np.where((rest != 0) & ((rest < 0) != (b < 0)), rest + b, rest)
    return np.copysign(moved, b) if a.dtype.kind == "f" else moved


def _power(x: Term, y: Term) -> Term:
    """Squares and cubes are products, and cost no more if the exponent is a constant."""
    for exponent, product in ((2, x * x), (3, x * x * x)):
        if y.source == number(exponent, y.is_float).source:
            return product
    y = to_float(y)
    return where(equal(y, 2), x * x, where(equal(y, 3), x * x * x, f.power(x, y)))


def _whole_power(x: Term, y: Term) -> Term:
    n = to_int(y)
    # Past 33, only 0, 1 and -1 do not overflow, and for those only the last bit counts.
    bits = where((n < 0) | (n > 33), 32 + (n & 1), n)

    def raised(base: Term) -> Term:
        total = where(bits & 1, base, 1)
        for bit in range(1, 6):
            base = base * base
            total = where(bits & 1 << bit, total * base, total)
        return total

    vanishes = (n < 0) & ((x > 1) | (x < -1))
    fits = abs(raised(to_float(x)) - to_float(raised(x))) < 2.0**30
    fine = (fits | vanishes) & equal(to_float(n), to_float(y)) & ((n < 0) & equal(x, 0) ^ 1)
    deed = "raise an integer to a power that is not whole, or that takes it beyond int32"
    return unless(where(vanishes, 0, raised(x)), fine, deed)


def _shift_left(x: Term, n: Term) -> Term:
    return where(n & -32, 0, x << n)


def _shifted_estimate(x: Term, n: Term) -> Term:
    return x * f.exp(clamp(n, -64, 64) * 0.6931472)


DEFINITIONS: dict[str, Definition] = {
    "add": _arithmetic(lambda a, b: a + b, np.add),
    "subtract": _arithmetic(lambda a, b: a - b, np.subtract),
    "multiply": _arithmetic(lambda a, b: a * b, np.multiply),
    "divide": Definition(lambda a, b: a / b, _quotient, on_host=_host_quotient),
    "remainder": Definition(_remainder, _remainder, on_host=_host_remainder),
    "modulo": Definition(_modulo, _modulo, on_host=_host_modulo),
    "power": Definition(_power, _whole_power, mixes_types=True),
    "negate": _arithmetic(lambda x: -x, np.negative),
    "abs": _arithmetic(abs, np.abs),
    "sign": Definition(_sign, _sign),
    "min": _choice(minimum, np.less),
    "max": _choice(maximum, np.greater),
    "floor": Definition(f.floor, on_host=np.floor),
    "ceil": Definition(f.ceil, on_host=np.ceil),
    "round": Definition(f.rint, on_host=np.rint),
    "reciprocal": Definition(lambda x: 1 / x, on_host=lambda x: 1 / x),
    "sqrt": Definition(f.sqrt, on_host=np.sqrt),
    "exp": Definition(f.exp),
    "expm1": Definition(lambda x: _signed(f.expm1(x), x)),
    "log": Definition(f.log),
    "log1p": Definition(lambda x: where(equal(x, 0), x, f.log1p(x))),
    "erf": Definition(f.erf),
    "sin": Definition(lambda x: _sine(x, 0)),
    "cos": Definition(lambda x: _sine(x, 1)),
    # Activations
    "gelu": Definition(lambda x: apply(Op.GELU, x)),
    "gelu_tanh": Definition(lambda x: apply(Op.GELU_TANH, x)),
    "prelu": _arithmetic(lambda x, slope: where(x < 0, x * slope, x)),
    "elu": Definition(_elu),
    "selu": Definition(lambda x, alpha, gamma: gamma * _elu(x, alpha)),
    "celu": Definition(lambda x, alpha: maximum(x, 0) + minimum(alpha * f.expm1(x / alpha), 0)),
    "softplus": Definition(_softplus),
    "softsign": Definition(lambda x: x / (abs(x) + 1)),
    "mish": Definition(lambda x: x * apply(Op.TANH, _softplus(x))),
    "swish": Definition(_swish),
    "threshold": Definition(lambda x, least: where(x > least, x, 0)),
    "shrink": Definition(lambda x, gap, by: where(x < -gap, x + by, where(x > gap, x - by, 0))),
    # Masks and bits
    "equal": _comparison(equal, np.equal),
    "less": _comparison(lambda a, b: a < b, np.less),
    "less_or_equal": _comparison(lambda a, b: a <= b, np.less_equal),
    "greater": _comparison(lambda a, b: a > b, np.greater),
    "greater_or_equal": _comparison(lambda a, b: a >= b, np.greater_equal),
    "is_nan": Definition(lambda x: equal(x, x) ^ 1, on_host=np.isnan, gives_mask=True),
    "is_infinite": Definition(_is_infinite, gives_mask=True),
    "not": Definition(None, lambda x: x ^ -1, lambda x: x ^ 1, np.invert),
    "and": _bits(lambda a, b: a & b, np.bitwise_and),
    "or": _bits(lambda a, b: a | b, np.bitwise_or),
    "xor": _bits(lambda a, b: a ^ b, np.bitwise_xor),
    "shift_left": Definition(None, _shift_left, estimate=_shifted_estimate),
    "shift_right": Definition(None, lambda x, n: x >> where(n & -32, 31, n)),
}
