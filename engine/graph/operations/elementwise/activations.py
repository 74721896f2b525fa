"""The activations that tuned steps take in. The others are in formula_table.py."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from gemmserve.engine.compile.terms import TermLike, clamp
from gemmserve.engine.graph.operation import NodeContext, Operation
from gemmserve.engine.graph.operations.conversions.quantizing import quantized
from gemmserve.engine.graph.operations.shared.expressions import computed_like, term_of
from gemmserve.engine.graph.refusals import malformed, unsupported
from gemmserve.engine.graph.view import View, check_held
from gemmserve.engine.ops.parts import convert, pointwise
from gemmserve.engine.ops.parts.activation import Activation, as_float32, bit_patterns
from gemmserve.engine.ops.parts.output import Epilogue
from gemmserve.engine.ops.parts.rescale import saturated
from gemmserve.engine.tensors.dtypes import HELD_AS
from gemmserve.engine.tensors.tensor import reshaped
from gemmserve.kernels.buffers import FLOAT32, INT8, UINT8
from gemmserve.kernels.steps import Curve


@dataclass(frozen=True)
class Clamp(Operation):
    """x, [low], [high]. The fields stand for bounds that are left out."""

    any_type = keeps_order = keeps_values = True

    low: float = -math.inf
    high: float = math.inf

    def lower(self, node: NodeContext) -> View:
        source = node.operand(0)
        if (
            node.varies(1)
            or node.varies(2)
            or (source.dtype.kind != "f" and source.dtype.itemsize > 1)
        ):
            return self._by_terms(node, source)
        given = node.number(1, "lower bound", self.low), node.number(2, "upper bound", self.high)
        with np.errstate(over="ignore"):
            low, high = np.array(given, FLOAT32).tolist()
        if math.isnan(low) or math.isnan(high):
            raise malformed("its bounds cannot be NaN")
        bounds = Activation(min(low, high), high)
        if node.target and source.is_bytes():
            return source.holding(quantized(node, source, node.target, bounds).value)
        if source.dtype in (UINT8, INT8):
            levels = np.clip(bit_patterns(source.dtype).astype(FLOAT32), bounds.low, bounds.high)
            value, table = source.value, saturated(levels, source.dtype)
            return source.holding(pointwise.look_up(node.builder, value, table, value.info))
        source = source.floats(node.builder)
        return source.holding(convert.add_and_clamp(node.builder, source.value, None, bounds))

    def _by_terms(self, node: NodeContext, source: View) -> View:
        source, bounds = source.literal(node.builder), list[TermLike]()
        for index, default in ((1, self.low), (2, self.high)):
            if node.varies(index):
                bound, node.mixes_rows = node.operand(index).literal(node.builder), True
                if bound.value.info.size != 1 or bound.dtype != source.dtype:
                    raise malformed(f"each of its bounds must be one number of {source.dtype}")
                bounds.append(term_of(bound.value.reshape(())))
            elif math.isnan(number := node.number(index, "bound", default)):
                raise malformed("its bounds cannot be NaN")
            elif source.dtype == FLOAT32:
                bounds.append(number)
            else:
                if source.dtype in HELD_AS:  # a bound that no value could reach does no harm
                    check_held(
                        np.array(max(number, 0) if index == 1 else min(number, 0)), source.dtype
                    )
                bounds.append(int(saturated(np.array(number), source.value.dtype)))
        return computed_like(node, clamp(term_of(source), *bounds), source)


@dataclass(frozen=True)
class Activate(Operation):
    """x. Between two 8-bit tensors it is a table."""

    curve: Curve
    slope: float = 0.0

    def lower(self, node: NodeContext) -> View:
        source = node.operand(0)
        activation = Activation(curve=self.curve, slope=as_float32(self.slope, "its slope"))
        if node.target and source.is_bytes():
            final = reshaped(node.target, source.value.shape)
        else:
            source = source.floats(node.builder)
            final = source.value.info
        epilogue = Epilogue(source.value.info, final, activation)
        return source.holding(epilogue.apply_curve(node.builder, source.value))


@dataclass(frozen=True)
class HardSigmoid(Operation):
    """x. It gives `x·slope + offset`, clamped to 0 and 1."""

    slope: float
    offset: float

    def lower(self, node: NodeContext) -> View:
        source = node.operand(0).floats(node.builder)
        scale, shift = pointwise.scalar(self.slope), pointwise.scalar(self.offset)
        line = pointwise.affine(node.builder, source.value, scale, shift)
        return source.holding(convert.add_and_clamp(node.builder, line, None, Activation(0.0, 1.0)))


@dataclass(frozen=True)
class Dropout(Operation):
    """x, [whether it is training]. It does nothing, and refuses to train."""

    keeps_values = True

    def lower(self, node: NodeContext) -> View:
        if (training := node.constant(1, "training mode")) is not None and training.any():
            raise unsupported("it is in training mode; export the model after eval()")
        return node.operand(0)
