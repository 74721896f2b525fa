"""The quantization that these operations have as a field, and the ways into 8-bit levels."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from gemmserve.engine.compile.builder import Value
from gemmserve.engine.compile.terms import Term, clamp
from gemmserve.engine.graph.budget import FoldBudget
from gemmserve.engine.graph.operation import Arrays, Foldable, NodeContext, Operation, present
from gemmserve.engine.graph.refusals import malformed, unsupported
from gemmserve.engine.graph.view import View
from gemmserve.engine.ops.parts import convert
from gemmserve.engine.ops.parts.rescale import split_multiplier
from gemmserve.engine.tensors.dtypes import is_8_bit
from gemmserve.engine.tensors.quantization import is_normal
from gemmserve.engine.tensors.tensor import TensorInfo
from gemmserve.kernels.buffers import FLOAT32, INT8, INT16, UINT8, Array, DType, Shape
from gemmserve.kernels.stage import type_range


@dataclass(frozen=True)
class Quantization:
    dtype: DType
    scale: float  # a float32
    zero_point: int

    def __post_init__(self) -> None:
        low, high = type_range(self.dtype)
        fits = self.dtype in (UINT8, INT8, INT16) and low <= self.zero_point <= high
        if not (fits and is_normal(np.array(self.scale))):
            raise malformed("a tensor's scale or zero point is out of range")

    def of(self, shape: Shape) -> TensorInfo:
        return TensorInfo(shape, self.dtype, self.scale, self.zero_point)

    def arrays(self) -> tuple[Array, Array]:
        """As `Quantize` and `Dequantize` take it."""
        return np.array(self.scale, FLOAT32), np.array(self.zero_point, self.dtype)

    def operand(self, node: NodeContext, index: int) -> View:
        """An 8-bit operand that has this quantization."""
        view = node.operand(index)
        if view.dtype != self.dtype or not is_8_bit(view.dtype):
            raise unsupported(f"an operand is {view.dtype}, but must be 8-bit and as declared")
        return view.described(self.of(view.shape))

    def compute(self, node: NodeContext, steps: Term, shape: Shape) -> Value:
        """The levels that lie so many steps from the zero point, as far as there are any."""
        low, high = (end - self.zero_point for end in type_range(self.dtype))
        levels = clamp(steps, low, high) + self.zero_point
        return Value(node.builder.compute(levels, self.dtype, shape), self.of(shape))

    def levels(self, steps: Array) -> Array:
        """The same on the host."""
        levels: Array = np.clip(steps + self.zero_point, *type_range(self.dtype))
        return levels.astype(self.dtype)


def split(real: float | np.float32) -> tuple[int, int]:
    """The multiplier and the exponent."""
    if not abs(float(real)) < 2**30:
        raise malformed("its scales are out of proportion: a multiplier must be under 2^30")
    multiplier, exponent = split_multiplier(np.array(real))
    return int(multiplier), int(exponent)


@dataclass(frozen=True)
class Describe(Foldable):
    """Integers. It gives the same ones, which then state this quantization to users."""

    quantization: Quantization

    def lower(self, node: NodeContext) -> View:
        source = node.operand(0)
        if source.dtype != self.quantization.dtype:
            raise malformed(f"its result is {source.dtype}, and not {self.quantization.dtype}")
        return source.described(self.quantization.of(source.shape))

    def fold(self, inputs: Arrays, budget: FoldBudget) -> Array:
        return present(inputs)[0]


@dataclass(frozen=True)
class QuantizeAway(Operation):
    """x in float32. Unlike those of `Quantize`, its ties go away from zero."""

    result: Quantization

    def lower(self, node: NodeContext) -> View:
        source = node.operand(0).floats(node.builder)
        floats, info = source.value.buffer, self.result.of(source.value.shape)
        levels = convert.quantize(node.builder, floats, info, node.blamed(0), ties_away=True)
        return View.of(levels, source.order)
