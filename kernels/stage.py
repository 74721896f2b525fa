"""The output stage: what becomes of the sums of a product while they are still in cache.

docs/arithmetic.md defines the rules. `f32(…)` is one rounding to float32, so nothing may be
contracted into a fused multiply-add unless a formula says `fma`.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from enum import IntEnum

from gemmserve.kernels.buffers import Array, Buffer, DType


class Rule(IntEnum):
    """How an int32 `x` is scaled by multiplier `m` and exponent `e`."""

    DOUBLE = 0  # away(mul32(sat32(x << max(e, 0)), m), max(-e, 0))
    SINGLE = 1  # up(x·m, 31 - e)
    FLOAT = 2  # f32(f32(x)·m), ties to even


@dataclass(frozen=True, eq=False)
class Rescale:
    """One multiplier a channel. Results may pass int32's range before they are clamped."""

    rule: Rule
    multiplier: Array  # int32, 0 or at least 2^30; under FLOAT a positive, normal float32
    exponent: Array  # int32 from -31 to 31; under FLOAT zeros


@dataclass(frozen=True)
class QuantizedSum:
    """`clamp(fma(a, a_ratio, fma(b, b_ratio, offset)))` on raw 8-bit values, ties to even."""

    a_ratio: float
    b_ratio: float
    offset: float
    low: int
    high: int


@dataclass(frozen=True, eq=False)
class Residual:
    """An 8-bit tensor of the output's shape, added to the requantized values."""

    addend: Buffer
    sum: QuantizedSum
    addend_is_a: bool  # the sum's rounding depends on the order of its operands


@dataclass(frozen=True, eq=False, kw_only=True)
class IntegerStage:
    """From int32 sums to uint8, int8, int16 or int32, in the order of these fields."""

    bias: Buffer | None = None  # int32 [N]; adding it saturates
    rescale: Rescale | None = None  # [N]; absent exactly when the output is int32
    zero_point: int = 0  # added after rescaling
    low: int
    high: int
    # The rest is for 8-bit outputs only. Values keep the output's type throughout.
    residual: Residual | None = None
    table: Array | None = None  # 256 entries, indexed by the value's bit pattern


@dataclass(frozen=True, eq=False, kw_only=True)
class FloatStage:
    """From int32 or float32 sums to float32, rounding once at each of these fields in order.

    A `Gemm` of integers may have a float16 output, if it has no `sum_bias`, `addend` or bounds. Its
    results are rounded once more: to the nearest, with ties to even, and from 65520 on to infinity.
    """

    sum_bias: Buffer | None = None  # int32 [N], for int32 sums only; adding it saturates
    scale: Array | None = None  # float32 [N]: alpha, or the operands' scales
    row_scale: Buffer | None = None  # float32, one a row: makes the factor f32(row_scale·scale)
    beta: float = 1.0
    addend: Buffer | None = None  # float32 of the output's shape: adds f32(beta·addend)
    bias: Buffer | None = None  # float32 [N]
    # `x < low ? low : x > high ? high : x`, so NaN and the sign of zero pass through.
    low: float = -math.inf
    high: float = math.inf


OutputStage = IntegerStage | FloatStage


def type_range(dtype: DType) -> tuple[int, int]:
    """The least and the greatest value of an integer type."""
    span = 1 << 8 * dtype.itemsize
    return (0, span - 1) if dtype.kind == "u" else (-span // 2, span // 2 - 1)
