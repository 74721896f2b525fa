"""Conv, Gemm and MatMul: in integers if both operands are 8-bit, and otherwise in float32."""

from __future__ import annotations

from typing import Any

import numpy as np

from gemmserve.engine.compile.builder import Value
from gemmserve.engine.graph import shapes
from gemmserve.engine.graph.call import Call
from gemmserve.engine.graph.graph import malformed, unsupported
from gemmserve.engine.graph.placed import Placed
from gemmserve.engine.graph.rules import windows
from gemmserve.engine.ops.conv import Conv
from gemmserve.engine.ops.gemm import Gemm
from gemmserve.engine.ops.parts import pointwise
from gemmserve.engine.tensors.dtypes import is_8_bit
from gemmserve.engine.tensors.quantization import is_normal
from gemmserve.engine.tensors.tensor import TensorInfo
from gemmserve.kernels.buffers import FLOAT32, INT32

_MOST_CHANNELS = 1 << 22


def conv(call: Call) -> Placed:
    image, weights = call.operand(0), call.operand(1)
    if not (image.is_bytes() and weights.is_bytes(axis=0)):
        image, weights = image.floats(call.builder), weights.floats(call.builder)
    bias = call.operand(2) if call.has(2) else None
    return _convolve(call, image, weights, _stage(call, image, weights, bias))


def conv_integer(call: Call) -> Placed:
    return _convolve(call, _raw(call, 0, axis=1), _raw(call, 1, axis=0), {})


def gemm(call: Call) -> Placed:
    a, b = (
        _transposed(call.operand(index)) if call[flag] else call.operand(index)
        for index, flag in enumerate(("transA", "transB"))
    )
    if b.rank != 2:
        raise malformed("B must be a matrix")
    call.mixes_rows |= bool(call["transA"])
    c = call.operand(2) if call.has(2) and call["beta"] else None
    a, b, fields = _scaled_operands(call, a, b, call["alpha"])
    if c is None or (call["beta"] == 1 and c.shape in (b.shape[1:], (1, *b.shape[1:]))[: a.rank]):
        return _multiply(call, a, b, fields | _stage(call, a, b, c))
    product = _multiply(call, a, b, fields | {"output": "float32"}).value
    if shapes.broadcast(product.shape, c.shape) != product.shape:
        raise malformed(f"C has shape {list(c.shape)}, but the product {list(product.shape)}")
    call.mixes_rows |= c.rank == a.rank and c.shape[0] > 1
    addend = c.floats(call.builder).arranged(call.builder).value
    if call["beta"] != 1:
        addend = pointwise.affine(call.builder, addend, scale=pointwise.scalar(call["beta"]))
    return Placed.plain(pointwise.affine(call.builder, product, shift=addend))


def matmul(call: Call) -> Placed:
    a, b, fields = _scaled_operands(call, call.operand(0), call.operand(1), 1.0)
    return _multiply(call, a, b, fields | _stage(call, a, b, None))


def matmul_integer(call: Call) -> Placed:
    return _multiply(call, _raw(call, 0, axis=-2), _raw(call, 1, axis=-1), {})


def _convolve(call: Call, image: Placed, weights: Placed, stage: dict[str, Any]) -> Placed:
    if weights.rank != image.rank or call["kernel_shape"] not in ((), weights.shape[2:]):
        raise malformed(f"weights of shape {list(weights.shape)} do not fit its input and window")
    source, kernel = windows.as_image(call, image), windows.as_image(call, weights)
    window = windows.read(call, source, weights.shape[2:])
    _check_channels(weights.shape[0])
    fields = {"strides": window.strides, "dilations": window.dilations, "pads": window.pads}
    operator = Conv.parse(
        {"input": source, "weights": kernel, "layout": "NHWC", "groups": call["group"]}
        | fields
        | stage
    )
    call.mixes_rows |= call.varies(1) or call.varies(2)
    output = operator.lower(call.builder).results["output"]
    return windows.from_image(output, image.rank, is_8_bit(output.dtype))


def _multiply(call: Call, a: Placed, b: Placed, fields: dict[str, Any]) -> Placed:
    if not a.rank or not b.rank:
        raise malformed("its operands cannot be scalars")
    # The kernels take `b` either way round.
    transposed = b.rank > 1 and b.order == (*range(b.rank - 2), b.rank - 1, b.rank - 2)
    left, right = a.arranged(call.builder).value, b.value
    if not transposed:
        right = b.arranged(call.builder).value
    left = left.reshape((1, *a.shape)) if a.rank == 1 else left
    right = right.reshape((*b.shape, 1)) if b.rank == 1 else right
    _check_channels(b.shape[-1])
    operator = Gemm.parse({"a": left, "b": right, "transpose_b": transposed} | fields)
    lowered = operator.lower(call.builder)
    call.mixes_rows |= not lowered.row_fields or a.rank == 1 or call.varies(1) or call.varies(2)
    output = lowered.results["output"]
    *batch, rows, columns = output.shape
    shape = (*batch, *[rows] * (a.rank > 1), *[columns] * (b.rank > 1))
    return Placed.plain(output.reshape(shape), is_8_bit(output.dtype))


def _check_channels(channels: int) -> None:
    if channels > _MOST_CHANNELS:
        raise unsupported(f"a product may have at most {_MOST_CHANNELS} output channels")


def _transposed(tensor: Placed) -> Placed:
    """With its last two axes swapped."""
    axes = list(range(tensor.rank))
    return tensor.transposed(axes[:-2] + axes[-2:][::-1])


def _scaled_operands(
    call: Call, a: Placed, b: Placed, alpha: float
) -> tuple[Placed, Placed, dict[str, Any]]:
    """Both in 8 bits with `alpha` in b's scale, or both in float32 with `alpha` as a field."""
    if a.is_bytes(a.rank - 2) and b.is_bytes(b.rank - 1 if b.rank > 1 else None):
        info = b.value.info
        with np.errstate(all="ignore"):
            scale = np.float32(alpha) * np.asarray(info.scale)
        if is_normal(scale):
            scaled = TensorInfo(b.shape, info.dtype, scale, info.zero_point, b.axis)
            return a, b.described(scaled, dequantized=True), {}
    return a.floats(call.builder), b.floats(call.builder), {"alpha": alpha}


def _stage(call: Call, input: Placed, weights: Placed, bias: Placed | None) -> dict[str, Any]:
    """The output stage. It stays in integers if the bias can be added to the accumulators."""
    offsets = None
    if bias is not None:
        if input.dequantized and _is_in_units(bias, input, weights):
            buffer = bias.value.buffer.reshape(-1)
            offsets = Value(buffer, TensorInfo(buffer.shape, INT32))
        else:
            offsets = bias.floats(call.builder).arranged(call.builder).value
    whole = input.dequantized and (offsets is None or offsets.dtype == INT32)
    output = call.target if whole and call.target else "float32"
    return {"bias": offsets, "output": output, "rounding": "float"}


def _is_in_units(bias: Placed, input: Placed, weights: Placed) -> bool:
    info = bias.value.info
    if info.dtype != INT32 or np.any(info.zero_point):
        return False
    if not bias.dequantized:
        return True
    scale, first, second = (
        np.asarray(tensor.value.info.scale, np.float64) for tensor in (bias, input, weights)
    )
    fits = first.size == 1 and len({scale.size, second.size} - {1}) < 2
    return fits and np.allclose(scale, first * second, rtol=1e-5, atol=0)


def _raw(call: Call, index: int, axis: int) -> Placed:
    """An operand of ConvInteger or MatMulInteger, with its zero point."""
    operand, zero_point = call.operand(index), call.constant(index + 2, "zero point")
    if operand.dtype == FLOAT32 or not (zero_point is None or zero_point.dtype == operand.dtype):
        raise malformed("each operand must be 8-bit, with a zero point of its own type")
    listed = zero_point is not None and zero_point.size > 1
    call.mixes_rows |= listed and index == 0
    return operand.described(
        TensorInfo(operand.shape, operand.dtype, None, zero_point, axis if listed else None)
    )
