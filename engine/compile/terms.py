"""Expressions over whole buffers, which become one `Elementwise` step.

    x, gain = Term.of(values), Term.of(gains)
    result = builder.compute(where(x < 0, x * gain, x), FLOAT32)

Shapes broadcast as in NumPy. A term is float32 or int32, and a Python number takes the type of the
term beside it. Comparisons give the integers 0 and 1. `Op` says how each operator rounds or wraps.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from gemmserve.kernels.buffers import FLOAT32, INT32, Array, Buffer, Constant
from gemmserve.kernels.tensor_steps import Op


@dataclass(frozen=True, eq=False)
class Term:
    is_float: bool
    source: Op | Buffer | bytes  # what computes it, what holds it, or the four bytes of a number
    operands: tuple[Term, ...] = ()
    failure: tuple[str, str] | None = None  # the label and the complaint of a REQUIRE

    @classmethod
    def of(cls, value: Buffer | Array) -> Term:
        """An array is a parameter from the host: float32, or integers that fit int32."""
        if isinstance(value, Buffer):
            return cls(value.dtype == FLOAT32, value)
        is_float = value.dtype.kind == "f"
        array = value.astype(FLOAT32 if is_float else INT32)
        bits = array.reshape(-1).view(INT32)
        return cls(is_float, bits[0].tobytes() if (bits == bits[0]).all() else Constant.of(array))

    def __add__(self, other: TermLike) -> Term:
        return _either(Op.ADD, Op.INT_ADD, self, other)

    def __radd__(self, other: float) -> Term:
        return self + other

    def __sub__(self, other: TermLike) -> Term:
        return _either(Op.SUBTRACT, Op.INT_SUBTRACT, self, other)

    def __rsub__(self, other: float) -> Term:
        return _either(Op.SUBTRACT, Op.INT_SUBTRACT, other, self)

    def __mul__(self, other: TermLike) -> Term:
        return _either(Op.MULTIPLY, Op.INT_MULTIPLY, self, other)

    def __rmul__(self, other: float) -> Term:
        return self * other

    def __truediv__(self, other: TermLike) -> Term:
        return _either(Op.DIVIDE, Op.INT_DIVIDE, self, other)

    def __rtruediv__(self, other: float) -> Term:
        return _either(Op.DIVIDE, Op.INT_DIVIDE, other, self)

    def __neg__(self) -> Term:
        return self * -1

    def __abs__(self) -> Term:
        return from_bits(to_bits(self) & 0x7FFFFFFF) if self.is_float else maximum(self, -self)

    def __lt__(self, other: TermLike) -> Term:
        return to_bits(_either(Op.LESS, Op.INT_LESS, self, other))

    def __gt__(self, other: TermLike) -> Term:
        return to_bits(_either(Op.LESS, Op.INT_LESS, other, self))

    def __le__(self, other: TermLike) -> Term:
        return (self < other) | equal(self, other) if self.is_float else (self > other) ^ 1

    def __ge__(self, other: TermLike) -> Term:
        return (self > other) | equal(self, other) if self.is_float else (self < other) ^ 1

    def __and__(self, other: TermLike) -> Term:
        return apply(Op.AND, self, other)

    def __or__(self, other: TermLike) -> Term:
        return apply(Op.OR, self, other)

    def __xor__(self, other: TermLike) -> Term:
        return apply(Op.XOR, self, other)

    def __lshift__(self, other: TermLike) -> Term:
        return apply(Op.SHIFT_LEFT, self, other)

    def __rshift__(self, other: TermLike) -> Term:
        return apply(Op.SHIFT_RIGHT, self, other)

    def __bool__(self) -> bool:
        raise TypeError("a term has no value yet; use where(), & and |")


TermLike = Term | float


def number(value: float, is_float: bool) -> Term:
    assert is_float or value == int(value), value
    with np.errstate(over="ignore"):
        return Term(is_float, (np.float32(value) if is_float else np.int32(value)).tobytes())


def apply(op: Op, *operands: TermLike) -> Term:
    """An instruction whose operands and result have one type, such as `Op.SQRT` or `Op.MUL32`."""
    terms = _alike(*operands)
    assert terms[0].is_float == (op < Op.INT_ADD), f"{op.name} has operands of the wrong type"
    return Term(terms[0].is_float, op, terms)


def minimum(a: TermLike, b: TermLike) -> Term:
    return _either(Op.MIN, Op.INT_MIN, a, b)


def maximum(a: TermLike, b: TermLike) -> Term:
    return _either(Op.MAX, Op.INT_MAX, a, b)


def clamp(x: Term, low: TermLike, high: TermLike) -> Term:
    """NaN and the sign of zero pass through. If the bounds cross, it gives `high`."""
    return minimum(high, maximum(low, x)) if x.is_float else apply(Op.INT_CLAMP, x, low, high)


def equal(a: TermLike, b: TermLike) -> Term:
    return to_bits(_either(Op.EQUAL, Op.INT_EQUAL, a, b))


def fma(a: TermLike, b: TermLike, c: TermLike) -> Term:
    return apply(Op.FMA, a, b, c)


def where(condition: Term, chosen: TermLike, other: TermLike) -> Term:
    """Any integer but 0 chooses. Between two numbers, it is float32 if either is a Python float."""
    assert not condition.is_float
    terms = _alike(chosen, other)
    return Term(terms[0].is_float, Op.SELECT, (condition, *terms))


def require(x: Term, condition: Term, label: str, complaint: str) -> Term:
    """`x`, if the condition holds everywhere. Otherwise the request fails: "LABEL COMPLAINT".

    The label is the field of the request that is at fault. One step has one such message.
    """
    return Term(x.is_float, Op.REQUIRE, (x, condition), (label, complaint))


def to_float(x: Term) -> Term:
    return x if x.is_float else Term(True, Op.TO_FLOAT, (x,))


def to_int(x: Term) -> Term:
    """Toward zero. It saturates, and NaN gives 0."""
    return Term(False, Op.TO_INT, (x,)) if x.is_float else x


def to_bits(x: Term) -> Term:
    return replace(x, is_float=False)


def from_bits(x: Term) -> Term:
    return replace(x, is_float=True)


def _either(of_floats: Op, of_integers: Op, a: TermLike, b: TermLike) -> Term:
    terms = _alike(a, b)
    return Term(terms[0].is_float, of_floats if terms[0].is_float else of_integers, terms)


def _alike(*operands: TermLike) -> tuple[Term, ...]:
    types = {operand.is_float for operand in operands if isinstance(operand, Term)}
    assert len(types) < 2, "floats and integers do not mix; use to_float or to_int"
    is_float = types.pop() if types else any(isinstance(one, float) for one in operands)
    return tuple(one if isinstance(one, Term) else number(one, is_float) for one in operands)
