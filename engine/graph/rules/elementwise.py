"""Arithmetic with broadcasting, activations, BatchNormalization and Softmax."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from gemmserve.engine.compile.builder import Value
from gemmserve.engine.graph import norms, shapes
from gemmserve.engine.graph.call import Call
from gemmserve.engine.graph.graph import malformed
from gemmserve.engine.graph.placed import Order, Placed
from gemmserve.engine.graph.rules import linear
from gemmserve.engine.ops.parts import convert, pointwise
from gemmserve.engine.ops.parts.activation import Activation, as_float32, bit_patterns
from gemmserve.engine.ops.parts.output import Target
from gemmserve.engine.tensors.dtypes import is_8_bit
from gemmserve.engine.tensors.tensor import Tensor, reshaped
from gemmserve.kernels.buffers import FLOAT32
from gemmserve.kernels.steps import Curve

CURVES = {
    "Sigmoid": Curve.SIGMOID,
    "Tanh": Curve.TANH,
    "HardSwish": Curve.HARD_SWISH,
    "LeakyRelu": Curve.LEAKY_RELU,
}


def add(call: Call) -> Placed:
    terms = call.operands()
    if call.target and len(terms) == 2 and all(term.is_bytes() for term in terms):
        (a, b), order = _aligned(call, terms)
        return Placed(pointwise.add(call.builder, a, b, call.target), order, dequantized=True)
    (total, *others), order = _aligned(call, [term.floats(call.builder) for term in terms])
    for other in others:
        larger, smaller = _larger_first(total, other)
        total = pointwise.affine(call.builder, larger, shift=smaller)
    return Placed(total, order)


def subtract(call: Call) -> Placed:
    (a, b), order = _aligned(call, [term.floats(call.builder) for term in call.operands()])
    larger, smaller = _larger_first(a, pointwise.affine(call.builder, b, pointwise.scalar(-1)))
    return Placed(pointwise.affine(call.builder, larger, shift=smaller), order)


def multiply(call: Call) -> Placed:
    factors, order = _aligned(call, [term.floats(call.builder) for term in call.operands()])
    return Placed(pointwise.affine(call.builder, *_larger_first(*factors)), order)


def _larger_first(a: Value, b: Value) -> tuple[Value, Value]:
    return (a, b) if a.info.size >= b.info.size else (b, a)


def _aligned(call: Call, operands: Sequence[Placed]) -> tuple[list[Value], Order]:
    """With one rank, and in the order of the largest, so that they broadcast as they lie."""
    shape = operands[0].shape
    for operand in operands[1:]:
        shape = shapes.broadcast(shape, operand.shape)
    rank, padded = len(shape), []
    for index, operand in enumerate(operands):
        added = rank - operand.rank
        value = operand.value.reshape((1,) * added + operand.value.shape)
        order = (*range(added), *(axis + added for axis in operand.order))
        padded.append(Placed(value, order, operand.dequantized) if added else operand)
        call.mixes_rows |= added > 0 if call.varies(index) else padded[-1].shape[:1] > (1,)
    # Of two that are equally large, one with its channels last decides.
    order = max(padded, key=lambda operand: (operand.value.info.size, operand.order)).order
    return [operand.arranged(call.builder, order).value for operand in padded], order


def clamp(call: Call) -> Placed:
    source, bounds = call.operand(0), Activation(low=0.0)
    if call.node.op == "Clip":
        with np.errstate(over="ignore"):
            low, high = np.array([call.number(1, "min"), call.number(2, "max")], FLOAT32).tolist()
        if math.isnan(low) or math.isnan(high):
            raise malformed("its bounds cannot be NaN")
        bounds = Activation(min(low, high), high)
    if call.target and source.is_bytes():
        return replace(linear.quantized(call, source, call.target, bounds), dequantized=True)
    if is_8_bit(source.dtype):
        levels = np.clip(bit_patterns(source.dtype).astype(FLOAT32), bounds.low, bounds.high)
        value, table = source.value, pointwise.saturated(levels, source.dtype)
        return source.holding(pointwise.look_up(call.builder, value, table, value.info))
    source = source.floats(call.builder)
    return source.holding(convert.adjust(call.builder, source.value, None, bounds))


def curve(call: Call) -> Placed:
    slope = as_float32(call.node.attributes.get("alpha", 0.0), "alpha")
    source, activation = call.operand(0), Activation(curve=CURVES[call.node.op], slope=slope)
    if call.target and source.is_bytes():
        final = reshaped(call.target, source.value.shape)
    else:
        source = source.floats(call.builder)
        final = source.value.info
    target = Target(source.value.info, final, activation)
    return source.holding(target.apply_curve(call.builder, source.value))


def hard_sigmoid(call: Call) -> Placed:
    source = call.operand(0).floats(call.builder)
    scale, shift = pointwise.scalar(call["alpha"]), pointwise.scalar(call["beta"])
    line = pointwise.affine(call.builder, source.value, scale, shift)
    return source.holding(convert.adjust(call.builder, line, None, Activation(0.0, 1.0)))


def batch_normalization(call: Call) -> Placed:
    source = call.operand(0).floats(call.builder)
    given = [call.constant(index, "statistics") for index in range(1, 5)]
    parameters = [one for one in given if one is not None and one.shape == source.shape[1:2]]
    if source.rank < 2 or len(parameters) < len(given):
        raise malformed(f"its statistics need an entry for each channel of {list(source.shape)}")
    along = [-1 if axis == 1 else 1 for axis in source.order]
    scale, shift = (
        Value.constant(Tensor(array.reshape(along)))
        for array in norms.scale_and_shift(call.node, parameters)
    )
    return source.holding(pointwise.affine(call.builder, source.value, scale, shift))


def softmax(call: Call) -> Placed:
    source = call.operand(0)
    [axis] = shapes.axes_of([call["axis"]], source.rank)
    axes = range(axis, axis + 1 if call.node.opset >= 13 else source.rank)
    call.mixes_rows |= axis == 0
    order = sorted(source.order, key=lambda other: other in axes)
    source = source.arranged(call.builder, order).floats(call.builder)
    length = math.prod(source.shape[other] for other in axes)
    return source.holding(pointwise.softmax(call.builder, source.value, length))
