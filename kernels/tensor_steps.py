"""The general steps, which add to the contract of steps.py what everyday models need.

Whatever has no tuned step of its own is made of these. docs/arithmetic.md gives every rounding.
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum

from gemmserve.kernels.buffers import Array, Buffer
from gemmserve.kernels.steps import Reduction, Step

MOST_INPUTS, MOST_REGISTERS, MOST_INSTRUCTIONS = 8, 24, 192  # of one `Elementwise`
PARTIAL_SUMS = 32  # of a `ReduceAxis`, and of a `Normalize`


class Op(IntEnum):
    """What an instruction makes of its 32-bit operands a, b and c. True is 1, and false is 0."""

    # Of float32, rounded once. Every NaN that they give is 7FC00000.
    ADD = 0
    SUBTRACT = 1
    MULTIPLY = 2
    DIVIDE = 3
    FMA = 4  # a·b + c
    SQRT = 5
    MIN = 6  # NaN if either is, and b if they are equal
    MAX = 7
    ROUND = 8  # to a whole number, with ties to even
    LESS = 9
    EQUAL = 10
    TO_INT = 11  # toward zero. It saturates, and NaN gives 0
    TO_LEVEL = 12  # even(a) within ±2^24, or for NaN -2^24, plus the integer b
    SIGMOID = 13  # this and the next four are those of `Curve`
    TANH = 14
    HARD_SWISH = 15
    GELU = 16
    GELU_TANH = 17
    # Of int32. They wrap.
    INT_ADD = 18
    INT_SUBTRACT = 19
    INT_MULTIPLY = 20
    INT_DIVIDE = 21  # toward zero, and 0 if b is 0
    INT_MIN = 22
    INT_MAX = 23
    INT_CLAMP = 24  # min(max(a, b), c)
    INT_LESS = 25
    INT_EQUAL = 26
    TO_FLOAT = 27
    MUL32 = 28  # mul32(a, b): the product of two 31-bit fractions
    ROUND_SHIFT = 29  # away(a, b). This and the next two shift by the low five bits of b
    SHIFT_LEFT = 30
    SHIFT_RIGHT = 31  # it keeps the sign
    # Of any bits.
    AND = 32
    OR = 33
    XOR = 34
    SELECT = 35  # b where a is not 0, and elsewhere c
    REQUIRE = 36  # a. Where b is 0, the run raises `BadValueError(label, complaint)`


@dataclass(frozen=True, eq=False, kw_only=True)
class Elementwise(Step):
    """Runs a few instructions for each element. Buffers have any type but float16.

    The inputs start in the first registers, with integers widened. The last instruction gives the
    output, and fits its type. engine/compile/terms.py writes such code from expressions.
    """

    # Each has the output's rank, up to 8, and each of its lengths is the output's or 1.
    inputs: tuple[Buffer, ...]
    # int32 [instructions, 5]: an `Op`, the register that it writes, and a, b and c. An operand
    # is a register, or `~i` for `constants[i]`. Inputs' registers are never written.
    code: Array
    constants: Array  # int32 [at least 1]: bits
    label: str = ""
    complaint: str = ""

    @property
    def operations(self) -> int:
        return self.output.size * len(self.code)


class Reducer(IntEnum):
    """Among floats, NaN is both the greatest and the least, and -0 counts as 0."""

    # These two give float32 or int32, which wraps. Element i joins partial result i mod 32, and
    # then the upper half of those joins the lower, until one is left.
    SUM = 0
    PRODUCT = 1
    MAX = 2  # these two keep the type
    MIN = 3
    ARG_MAX = 4  # these two give the first such index, as int32
    ARG_MIN = 5


@dataclass(frozen=True, eq=False, kw_only=True)
class ReduceAxis(Reduction):
    """Any type but float16, [outer, length, inner] → [outer, inner]."""

    reducer: Reducer


@dataclass(frozen=True, eq=False, kw_only=True)
class CumulativeSum(Step):
    """float32 or int32 [outer, length, inner] → the same. Terms are added to 0 one by one."""

    input: Buffer


@dataclass(frozen=True, eq=False, kw_only=True)
class Gather(Step):
    """Any type [outer, entries, inner] → [outer, count, inner]. Stray indices are clamped."""

    table: Buffer
    indices: Buffer  # int32 [1, count], or [outer, count]


@dataclass(frozen=True, eq=False, kw_only=True)
class Resample(Step):
    """float32 [outer, length, inner] → [outer, count, inner]: weighted sums along the middle.

    A sum starts at 0, and takes one `fma` for each tap, in order.
    """

    input: Buffer
    taps: Array  # int32 [count, T], each below `length`
    weights: Array  # float32 [count, T]

    @property
    def operations(self) -> int:
        return 2 * self.output.size * int(self.taps.shape[1])
