"""Between real numbers and integers. Dequantizing only changes the `View`."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from gemmserve.engine.compile.builder import Value
from gemmserve.engine.errors import invalid
from gemmserve.engine.graph.operation import NodeContext, Operation
from gemmserve.engine.graph.operations.conversions import general_scales
from gemmserve.engine.graph.refusals import malformed, unsupported
from gemmserve.engine.graph.view import View
from gemmserve.engine.ops.parts import convert, pointwise
from gemmserve.engine.ops.parts.activation import NONE, Activation, bit_patterns
from gemmserve.engine.tensors.dtypes import BOOL, INT64, UINT16, is_8_bit
from gemmserve.engine.tensors.quantization import is_normal
from gemmserve.engine.tensors.tensor import TensorInfo, along_axis, identity, reshaped, transposed
from gemmserve.kernels.buffers import FLOAT32, INT8, INT16, UINT8, Array, Constant, DType, Shape
from gemmserve.kernels.stage import type_range


@dataclass(frozen=True)
class Quantize(Operation):
    """x, scale, [zero point]. Ties go to even."""

    any_type = True

    axis: int = 1  # that lists of scales lie along
    dtype: DType | None = None  # by default the zero point's, or else uint8
    block: int = 0  # if set, each run of this many along the axis has a scale of its own

    def lower(self, node: NodeContext) -> View:
        source, dtype = node.operand(0), self._type(node)
        if dtype == UINT16 or _needs_terms(node, self.block):
            return general_scales.quantize(node, dtype, self.axis, self.block)
        return quantized(node, source, self.result_info(node, source.shape))

    def result_info(self, node: NodeContext, shape: Shape) -> TensorInfo:
        return _described(node, shape, self._type(node), self.axis, _scale(node))

    def _type(self, node: NodeContext) -> DType:
        dtype = self.dtype
        if dtype is None:
            dtype = node.operand(2).dtype if node.has(2) else UINT8
        if dtype not in (UINT8, INT8, UINT16, INT16):
            raise unsupported(f"its result is {dtype}, but must be uint8, int8, uint16 or int16")
        return dtype


@dataclass(frozen=True)
class Dequantize(Operation):
    """Integers, scale, [zero point]."""

    any_type = True

    axis: int = 1  # that lists of scales lie along
    block: int = 0  # as in Quantize

    def lower(self, node: NodeContext) -> View:
        source = node.operand(0)
        if source.dtype in (FLOAT32, INT64, BOOL):
            raise malformed("its input must be integers of up to 32 bits")
        if source.dtype == UINT16 or _needs_terms(node, self.block):
            return general_scales.dequantize(node, self.axis, self.block)
        scale = _scale(node)
        tiny = not is_normal(scale) and np.isfinite(scale).all() and (scale >= 0).all()
        if tiny and isinstance(source.value.buffer, Constant):
            return self._on_host(node, source, scale)
        info = _described(node, source.shape, source.dtype, self.axis, scale)
        check_stated(node, 0, info)
        return source.described(info, FLOAT32)

    def _on_host(self, node: NodeContext, source: View, scale: Array) -> View:
        """A dead channel's scale can be too small for a tensor to state."""
        info = _described(node, source.shape, source.dtype, self.axis, np.ones_like(scale))
        centred = source.described(info, FLOAT32).arranged(node.builder).literal(node.builder)
        whole, factor = centred.value.buffer, along_axis(info, scale)
        assert isinstance(whole, Constant)

        @np.errstate(all="ignore")
        def load() -> Array:
            return np.asarray(whole.load() * factor)

        reals = Constant(FLOAT32, info.shape, (whole.key, scale.tobytes()), load)
        return centred.holding(Value(reals, centred.value.info))


def _needs_terms(node: NodeContext, block: int) -> bool:
    """Whether the scales and zero points are beyond what a tensor's description can state."""
    return bool(block) or not (node.is_known(1) and node.is_known(2))


def _scale(node: NodeContext) -> Array:
    scale = node.constant(1, "scale")
    assert scale is not None
    if scale.dtype != FLOAT32:
        raise unsupported(f"its scale is {scale.dtype}, but must be float32")
    return scale


def _described(
    node: NodeContext, shape: Shape, dtype: DType, axis: int, scale: Array
) -> TensorInfo:
    zero_point = node.constant(2, "zero point")
    if zero_point is not None and (zero_point.dtype, zero_point.size) != (dtype, scale.size):
        raise malformed(f"it needs a zero point in {dtype} for each scale")
    info = TensorInfo(shape, dtype, scale, zero_point, axis if scale.size > 1 else None)
    node.mixes_rows |= info.axis == 0
    return info


def check_stated(node: NodeContext, index: int, info: TensorInfo) -> None:
    """The model reads an operand as `info`, which a request's own quantization must not deny."""
    for name in sorted(node.tensors.carried.get(node.name(index), ())):
        stated = node.tensors.stated[name]
        pairs = [(stated.zero_point, info.zero_point)]
        scales = [(stated.scale, info.scale)] * (info.scale is not None)
        same = all(np.array_equal(*pair) for pair in (*pairs, *scales))  # type: ignore[arg-type]
        if not same or (name == node.name(index) and stated.axis not in (None, info.axis)):
            complaint = "states another scale or zero point than the model's; leave them out"
            raise invalid(f"inputs.{name}", complaint)


def quantized(node: NodeContext, source: View, info: TensorInfo, clamp: Activation = NONE) -> View:
    """Integers for real numbers. `info` has the source's shape, unless it has only one scale.

    `clamp` comes first, and is only for a source and a result that both have one scale and 8 bits.
    """
    builder, value = node.builder, source.value
    info = transposed(reshaped(info, source.shape, info.axis), source.order)
    if source.is_bytes() and is_8_bit(info.dtype) and info.axis is None:
        with np.errstate(over="ignore", under="ignore"):
            centred = bit_patterns(value.dtype).astype(FLOAT32) - np.float32(value.info.zero_point)
            reals = np.clip(centred * np.asarray(value.info.scale), clamp.low, clamp.high)
        table = _levels(reals, reshaped(info, reals.shape))
        return View.of(pointwise.look_up(builder, value, table, info), source.order)
    floats = source.floats(builder).value.buffer
    if isinstance(floats, Constant):  # weights that were saved before they were quantized
        key, load = (floats.key, identity(info)), floats.load
        constant = Constant(info.dtype, info.shape, key, lambda: _levels(load(), info))
        return View.of(Value(constant, info), source.order)
    return View.of(convert.quantize(builder, floats, info, node.blamed(0)), source.order)


@np.errstate(all="ignore")
def _levels(reals: Array, info: TensorInfo) -> Array:
    """The step `Quantize`, on the host."""
    if np.isnan(reals).any():
        raise malformed("the model quantizes a constant that holds NaN")
    steps = np.rint(reals / along_axis(info, info.scale)) + along_axis(info, info.zero_point)
    clamped: Array = np.clip(steps, *type_range(info.dtype))
    return clamped.astype(info.dtype)
