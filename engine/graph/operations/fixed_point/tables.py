"""Functions from 8 bits to 8 bits. Each is a table, which the host fills without a math library."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Literal

import numpy as np

from gemmserve.engine.graph.operation import NodeContext, Operation
from gemmserve.engine.graph.operations.fixed_point.quantization import Quantization, split
from gemmserve.engine.graph.refusals import unsupported
from gemmserve.engine.graph.view import View
from gemmserve.engine.ops.parts import exponentials, pointwise
from gemmserve.engine.ops.parts.activation import bit_patterns
from gemmserve.engine.ops.parts.rescale import round_away
from gemmserve.engine.tensors.dtypes import is_8_bit
from gemmserve.kernels.buffers import FLOAT32, Array
from gemmserve.kernels.reference.fixed_point import (
    away,
    divide_toward_zero,
    double_rounding,
    mul16,
    sat,
    up,
)
from gemmserve.kernels.reference.lstm import inverse_square_root

Function = Literal[
    "requantize",
    "join",
    "abs",
    "leaky_relu",
    "hard_swish",
    "rsqrt",
    "sigmoid",
    "tanh",
    "exp",
    "elu",
]

f32 = np.float32


@dataclass(frozen=True)
class FixedFunction(Operation):
    """x."""

    function: Function
    source: Quantization
    result: Quantization
    slope: float = 1.0  # of leaky_relu

    def lower(self, node: NodeContext) -> View:
        source = self.source.operand(node, 0)
        if not is_8_bit(self.result.dtype):
            raise unsupported(f"its result is {self.result.dtype}, but must be 8-bit")
        centred = bit_patterns(source.dtype).astype(np.int64) - self.source.zero_point
        with np.errstate(all="ignore"):
            table = self.result.levels(self._steps(centred))
        info = self.result.of(source.value.shape)
        return View.of(pointwise.look_up(node.builder, source.value, table, info), source.order)

    def _steps(self, x: Array) -> Array:
        """From steps of the source to those of the result. Each type of a scale is as LiteRT's."""
        scale, unit = f32(self.source.scale), f32(self.result.scale)
        real = float(scale) / float(unit)
        match self.function:
            case "requantize":
                return double_rounding(x, *split(real))
            case "join":
                ratio, zero = scale * (1 / unit), self.source.zero_point
                if (scale, zero) == (unit, self.result.zero_point):
                    return x
                return round_away(np.nan_to_num((x + zero).astype(f32) * ratio + -zero * ratio))
            case "abs":
                return double_rounding(abs(x), *split(real))
            case "leaky_relu":
                # LiteRT rounds before it takes the sign of a negative slope, which moves ties.
                below = double_rounding(x, *split(float(scale) * abs(self.slope) / float(unit)))
                below = -below if self.slope < 0 else below
                return np.where(x < 0, below, double_rounding(x, *split(real)))
            case "hard_swish":
                return _hard_swish(x, scale, unit)
            case "rsqrt":
                return _inverse_root(x, 1 / (math.sqrt(scale) * float(unit)))
        reals = _CURVES[self.function](x.astype(f32) * scale)
        return round_away(reals * (1 / unit))


def _hard_swish(x: Array, scale: np.float32, unit: np.float32) -> Array:
    """In 16 bits: x times a ramp from 0 at −3 to 1 at 3."""

    def short(real: np.float32) -> tuple[Array, int]:
        multiplier, exponent = split(real)
        return sat(up(multiplier, 16), 16), exponent

    x, scale = x << 7, scale / 128
    (to_result, shift), (to_ramp, exponent) = short(scale / unit), short(scale / f32(3 / 32768))
    if shift > 0:
        raise unsupported("its input's scale must be under 128 times its result's")
    ramp = mul16(sat(x << max(exponent - 1, 0), 16), to_ramp)
    ramp = sat(ramp << 1, 16) if exponent > 0 else away(ramp, -exponent)
    return away(divide_toward_zero((ramp + 32768 >> 1) * mul16(x, to_result), 32768), -shift)


def _inverse_root(x: Array, factor: float) -> Array:
    """What is not above 0 gives the highest level."""
    multiplier, exponent = split(factor)
    steps = double_rounding(_inverse_roots()[np.maximum(x, 0)], multiplier, exponent - 20)
    return np.where(x > 0, steps, 255)


@cache
def _inverse_roots() -> Array:
    """Of 0 to 255, with 20 bits after the point."""
    multipliers, exponents = np.array([inverse_square_root(x) for x in range(256)]).T
    return double_rounding(1, multipliers, exponents + 20)


def exp(x: Array) -> Array:
    return exponentials.exp(x).astype(FLOAT32)


def tanh(x: Array) -> Array:
    return exponentials.tanh(x).astype(FLOAT32)


_CURVES: dict[str, Callable[[Array], Array]] = {
    "sigmoid": lambda x: 1 / (1 + exp(-x)),
    "tanh": tanh,
    "exp": exp,
    "elu": lambda x: np.where(x < 0, exponentials.expm1(x).astype(FLOAT32), x),
}
