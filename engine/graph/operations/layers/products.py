"""Convolutions and matrix products: in integers if both operands are 8-bit, or else in float32.

A bias is real numbers, or int32 in the units of the sums.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any

import numpy as np

from gemmserve.engine.compile.builder import Value
from gemmserve.engine.compile.terms import Term
from gemmserve.engine.graph.operation import NodeContext, Operation
from gemmserve.engine.graph.operations.conversions.quantizing import check_stated
from gemmserve.engine.graph.operations.shared.axes import broadcast
from gemmserve.engine.graph.operations.shared.windows import WindowSpec
from gemmserve.engine.graph.refusals import malformed, unsupported
from gemmserve.engine.graph.view import View, bare
from gemmserve.engine.ops import conv, gemm
from gemmserve.engine.ops.parts import pointwise
from gemmserve.engine.tensors.dtypes import is_8_bit
from gemmserve.engine.tensors.quantization import is_normal
from gemmserve.engine.tensors.tensor import TensorInfo
from gemmserve.kernels.buffers import FLOAT32, INT32, Array, DType

_MOST_CHANNELS = 1 << 22
_NEGLIGIBLE = 2.0**-80  # as a multiplier of int32 sums
_TINIEST = float(np.finfo(FLOAT32).smallest_subnormal)


@dataclass(frozen=True)
class Conv(Operation):
    """x, weights, [bias]."""

    any_rounding = True

    window: WindowSpec
    groups: int = 1

    def lower(self, node: NodeContext) -> View:
        image, weights = node.operand(0), node.operand(1)
        if not (image.is_bytes() and weights.is_bytes(axis=0) and _has_unit(node, image, weights)):
            image, weights = image.floats(node.builder), weights.floats(node.builder)
        bias = node.operand(2) if node.has(2) else None
        return self._convolve(node, image, weights, _stage(node, image, weights, bias))

    def _convolve(
        self, node: NodeContext, image: View, weights: View, stage: dict[str, Any]
    ) -> View:
        window, size = self.window, self.window.plane(weights)
        if weights.rank != image.rank or window.size not in ((), size):
            raise malformed(
                f"weights of shape {list(weights.shape)} do not fit its input and window"
            )
        source, kernel = (window.as_image(node.builder, one) for one in (image, weights))
        sliding = window.sliding(image, size)
        _check_channels(weights.shape[0])
        fields = {
            "input": source,
            "weights": _lift_dead_channels(source, kernel, stage.get("output")),
            "layout": "NHWC",
            "weights_layout": "OHWI",
            "groups": self.groups,
            "strides": sliding.strides,
            "dilations": sliding.dilations,
            "pads": sliding.pads,
        }
        node.mixes_rows |= node.varies(1) or node.varies(2)
        output = conv.Conv.parse(fields | stage).lower(node.builder).results["output"]
        return window.from_image(output, image.rank, _seen_as(output))


@dataclass(frozen=True)
class IntegerConv(Conv):
    """x and weights in 8 bits, and the [zero point] of each. It gives the sums, in int32."""

    def lower(self, node: NodeContext) -> View:
        builder, window = node.builder, self.window
        image, weights = raw(node, 0, -1 if window.channels_last else 1), raw(node, 1, axis=0)
        if not node.is_known(3):
            raise unsupported("its weights' zero point must be a constant")
        if node.is_known(2):
            return self._convolve(node, image, weights, {})
        if (zero_point := node.operand(2).value).info.size > 1:
            raise malformed("its input takes one zero point")
        # With the zero point in the padding too, it adds the same to every pixel's sums.
        pixels = window.as_image(builder, image).buffer
        sliding = window.sliding(image, window.plane(weights))
        assert sliding.pads != "same"
        for axis in (1, 2):
            pads = (sliding.pads[axis - 1], sliding.pads[axis + 1])
            shapes = ((*pixels.shape[:axis], n, *pixels.shape[axis + 1 :]) for n in pads)
            before, after = (
                [builder.broadcast(zero_point.buffer.reshape(), shape)] if shape[axis] else []
                for shape in shapes
            )
            pixels = builder.concat([*before, pixels, *after], axis)
        patch = builder.broadcast(zero_point.buffer.reshape(), (1, *sliding.reach, pixels.shape[3]))
        unpadded = replace(self, window=replace(window, pads=()))
        views = (window.from_image(bare(one), image.rank, one.dtype) for one in (pixels, patch))
        sums, excess = (unpadded._convolve(node, view, weights, {}) for view in views)
        node.mixes_rows = True
        return _difference(node, sums, excess)


@dataclass(frozen=True)
class Dense(Operation):
    """a, a matrix b, [c]. It gives `alpha·ab + beta·c`, where c broadcasts."""

    any_rounding = True

    alpha: float = 1.0
    beta: float = 1.0
    transpose_a: bool = False
    transpose_b: bool = False

    def lower(self, node: NodeContext) -> View:
        builder = node.builder
        a = _transposed(node.operand(0)) if self.transpose_a else node.operand(0)
        b = _transposed(node.operand(1)) if self.transpose_b else node.operand(1)
        if b.rank != 2:
            raise malformed("its second operand must be a matrix")
        node.mixes_rows |= self.transpose_a
        c = node.operand(2) if node.has(2) and self.beta else None
        a, b, fields = _scaled_operands(node, a, b, self.alpha)
        if c is None or (self.beta == 1 and c.shape in (b.shape[1:], (1, *b.shape[1:]))[: a.rank]):
            return _multiply(node, a, b, fields | _stage(node, a, b, c))
        product = _multiply(node, a, b, fields | _float_result(node)).value
        if broadcast(product.shape, c.shape) != product.shape:
            raise malformed(f"it cannot add {list(c.shape)} to a product of {list(product.shape)}")
        node.mixes_rows |= c.rank == a.rank and c.shape[0] > 1
        addend = c.floats(builder).arranged(builder).value
        if self.beta != 1:
            addend = pointwise.affine(builder, addend, scale=pointwise.scalar(self.beta))
        return View.of(pointwise.affine(builder, product, shift=addend))


@dataclass(frozen=True)
class MatMul(Operation):
    """a, b, as in NumPy."""

    any_rounding = True

    def lower(self, node: NodeContext) -> View:
        a, b, fields = _scaled_operands(node, node.operand(0), node.operand(1), 1.0)
        return _multiply(node, a, b, fields | _stage(node, a, b, None))


@dataclass(frozen=True)
class IntegerMatMul(Operation):
    """a and b in 8 bits, and the [zero point] of each. It gives the sums, in int32."""

    def lower(self, node: NodeContext) -> View:
        a, b = raw(node, 0, axis=-2), raw(node, 1, axis=-1)
        # A zero point that comes from data is taken off afterwards, as a product of its own.
        rows, columns = [a, *_zero_points(node, 0, axis=-2)], [b, *_zero_points(node, 1, axis=-1)]
        difference = partial(_difference, node)
        sums = ([_multiply(node, left, right, {}) for right in columns] for left in rows)
        return reduce(difference, (reduce(difference, each) for each in sums))


def _zero_points(node: NodeContext, index: int, axis: int) -> list[View]:
    """Those of an operand, repeated to take its place in a product. None if they are constants."""
    if node.is_known(index + 2):
        return []
    shape, given = node.operand(index).shape, node.operand(index + 2)
    if len(shape) < 2 or given.rank > 1 or (count := given.value.info.size) not in (1, shape[axis]):
        raise unsupported("a zero point from data must be a number or a list, for a matrix")
    node.mixes_rows = True
    listed, matrix = [1, 1], list(shape[-2:])
    listed[axis] = matrix[axis] = count
    return [View.of(bare(node.builder.broadcast(given.value.buffer.reshape(*listed), matrix)))]


def _difference(node: NodeContext, sums: View, excess: View) -> View:
    term = Term.of(sums.value.buffer) - Term.of(excess.value.buffer)
    return sums.holding(bare(node.builder.compute(term, INT32, sums.value.shape)))


def _multiply(node: NodeContext, a: View, b: View, fields: dict[str, Any]) -> View:
    if not a.rank or not b.rank:
        raise malformed("its operands cannot be scalars")
    # The kernels take `b` either way round.
    transposed = b.rank > 1 and b.order == (*range(b.rank - 2), b.rank - 1, b.rank - 2)
    left, right = a.arranged(node.builder).value, b.value
    if not transposed:
        right = b.arranged(node.builder).value
    left = left.reshape((1, *a.shape)) if a.rank == 1 else left
    right = right.reshape((*b.shape, 1)) if b.rank == 1 else right
    _check_channels(b.shape[-1])
    right = _lift_dead_channels(left, right, fields.get("output"))
    operator = gemm.Gemm.parse({"a": left, "b": right, "transpose_b": transposed} | fields)
    lowered = operator.lower(node.builder)
    by_row = bool(lowered.row_fields) and a.rank > 1 and not node.varies(1)
    paired = a.rank == b.rank > 2 and node.varies(0) and node.varies(1)  # as in attention
    node.mixes_rows |= not (by_row or paired) or node.varies(2)
    output = lowered.results["output"]
    *batch, rows, columns = output.shape
    shape = (*batch, *[rows] * (a.rank > 1), *[columns] * (b.rank > 1))
    return View.of(output.reshape(shape), dtype=_seen_as(output))


@np.errstate(all="ignore")
def _lift_dead_channels(input: Value, weights: Value, output: object) -> Value:
    """Raises the scales whose multipliers would underflow. Every sum still rounds to zero."""
    if not isinstance(output, TensorInfo):
        return weights
    info, least = weights.info, np.asarray(input.info.scale).min()
    scale, result = np.asarray(info.scale), np.asarray(output.scale)
    dead = least * scale / result < np.finfo(FLOAT32).smallest_normal
    if not dead.any():
        return weights
    lifted = np.where(dead, result / least * _NEGLIGIBLE, scale)
    return Value(
        weights.buffer, TensorInfo(info.shape, info.dtype, lifted, info.zero_point, info.axis)
    )


def _seen_as(output: Value) -> DType:
    return FLOAT32 if is_8_bit(output.dtype) else output.dtype


def _check_channels(channels: int) -> None:
    if channels > _MOST_CHANNELS:
        raise unsupported(f"it has {channels} output channels, over the limit of {_MOST_CHANNELS}")


def _transposed(tensor: View) -> View:
    """With its last two axes swapped."""
    axes = list(range(tensor.rank))
    return tensor.transposed(axes[:-2] + axes[-2:][::-1])


def _scaled_operands(
    node: NodeContext, a: View, b: View, alpha: float
) -> tuple[View, View, dict[str, Any]]:
    """Both in 8 bits with `alpha` in b's scale, or both in float32 with `alpha` as a field."""
    if a.is_bytes(a.rank - 2) and b.is_bytes(b.rank - 1 if b.rank > 1 else None):
        info = b.value.info
        with np.errstate(all="ignore"):
            scale = np.float32(alpha) * np.asarray(info.scale)
        if is_normal(scale) and _has_unit(node, a, b):
            scaled = TensorInfo(b.shape, info.dtype, scale, info.zero_point, b.axis)
            return a, b.described(scaled, FLOAT32), {}
    return a.floats(node.builder), b.floats(node.builder), {"alpha": alpha}


@np.errstate(all="ignore")
def _has_unit(node: NodeContext, input: View, weights: View) -> bool:
    """Whether integer sums could be turned into the result. A dead channel's unit may underflow."""
    first, second = (np.asarray(one.value.info.scale).min() for one in (input, weights))
    return bool(node.target) or input.axis is not None or is_normal(first * second)


def _stage(node: NodeContext, input: View, weights: View, bias: View | None) -> dict[str, Any]:
    """The output stage. It stays in integers if the bias can be added to the accumulators."""
    offsets = None
    if bias is not None:
        if input.dequantized and _is_in_units(bias, input, weights):
            buffer = bias.value.buffer.reshape(-1)
            offsets = Value(buffer, TensorInfo(buffer.shape, INT32))
        else:
            offsets = bias.floats(node.builder).arranged(node.builder).value
    if node.target and input.dequantized and (offsets is None or offsets.dtype == INT32):
        return {"bias": offsets, "output": node.target, "rounding": node.rounding}
    return {"bias": offsets} | _float_result(node)


def _float_result(node: NodeContext) -> dict[str, Any]:
    if node.target and node.rounding != "float":
        raise unsupported(f"to round by {node.rounding}, it needs 8 bits and an int32 bias")
    return {"output": "float32"}


def _is_in_units(bias: View, input: View, weights: View) -> bool:
    info = bias.value.info
    if info.dtype != INT32 or np.any(info.zero_point):
        return False
    scales = (np.asarray(one.value.info.scale) for one in (bias, input, weights))
    return not bias.dequantized or is_unit(*scales)


def is_unit(scale: Array, input_scale: Array, weight_scale: Array) -> bool:
    """Whether a bias of this scale is in the units of the sums, as nearly as float32 can say."""
    if input_scale.size > 1 or len({scale.size, weight_scale.size} - {1}) > 1:
        return False
    with np.errstate(all="ignore"):
        unit = input_scale.astype(np.float64) * weight_scale
        return np.allclose(scale.astype(np.float64), unit, rtol=1e-5, atol=_TINIEST)


def raw(node: NodeContext, index: int, axis: int) -> View:
    """An operand of an integer product, with its zero point unless that comes from data."""
    operand = node.operand(index)
    if not is_8_bit(operand.dtype) or (
        node.has(index + 2) and node.operand(index + 2).dtype != operand.dtype
    ):
        raise malformed("each operand must be 8-bit, with a zero point of its own type")
    zero_point = node.constant(index + 2, "zero point") if node.is_known(index + 2) else None
    listed = zero_point is not None and zero_point.size > 1
    node.mixes_rows |= listed and index == 0
    info = TensorInfo(operand.shape, operand.dtype, None, zero_point, axis if listed else None)
    check_stated(node, index, info)
    return operand.described(info)
