"""QuantizeLinear and DequantizeLinear. The second only labels its input: see `Placed`."""

from __future__ import annotations

import numpy as np

from gemmserve.engine.compile.builder import Value
from gemmserve.engine.errors import invalid
from gemmserve.engine.graph.call import Call
from gemmserve.engine.graph.graph import malformed, unsupported
from gemmserve.engine.graph.placed import Placed
from gemmserve.engine.graph.read import element_type
from gemmserve.engine.ops.parts import convert, pointwise
from gemmserve.engine.ops.parts.activation import NONE, Activation, bit_patterns
from gemmserve.engine.tensors.dtypes import is_8_bit
from gemmserve.engine.tensors.tensor import (
    TensorInfo,
    along_axis,
    identity,
    quantization_of,
    reshaped,
    transposed,
)
from gemmserve.kernels.buffers import FLOAT32, INT8, INT16, UINT8, Array, Constant, DType, Shape
from gemmserve.kernels.stage import type_range


def quantize(call: Call) -> Placed:
    source = call.operand(0)
    return quantized(call, source, output_info(call, source.shape))


def dequantize(call: Call) -> Placed:
    source = call.operand(0)
    if source.dtype == FLOAT32:
        raise malformed("its input must be integers")
    info = _described(call, source.shape, source.dtype)
    stated = call.stated.get(name := call.node.inputs[0])
    if stated and quantization_of(stated) and stated != info:
        complaint = "states another scale or zero point than the model's; leave them out"
        raise invalid(f"inputs.{name}", complaint)
    return source.described(info, dequantized=True)


def cast(call: Call) -> Placed:
    source, dtype = call.operand(0), element_type(call["to"])
    if dtype == source.dtype:
        return source
    if dtype != FLOAT32:
        raise unsupported("only constants and shapes can be cast to other types than float32")
    return source.described(TensorInfo(source.shape, source.dtype, scale=1.0), dequantized=True)


def output_info(call: Call, shape: Shape) -> TensorInfo:
    """What a QuantizeLinear makes of a tensor of this shape."""
    zero_point = call.constant(2, "zero point")
    if zero_point is not None:
        dtype = zero_point.dtype
    else:
        dtype = element_type(call["output_dtype"]) if call["output_dtype"] else UINT8
    if dtype not in (UINT8, INT8, INT16):
        raise unsupported(f"its result is {dtype}, but must be uint8, int8 or int16")
    return _described(call, shape, dtype)


def _described(call: Call, shape: Shape, dtype: DType) -> TensorInfo:
    scale, zero_point = call.constant(1, "scale"), call.constant(2, "zero point")
    assert scale is not None
    if scale.dtype != FLOAT32:
        raise unsupported(f"its scale is {scale.dtype}, but must be float32")
    if zero_point is not None and (zero_point.dtype, zero_point.size) != (dtype, scale.size):
        raise malformed(f"it needs a zero point in {dtype} for each scale")
    info = TensorInfo(shape, dtype, scale, zero_point, call["axis"] if scale.size > 1 else None)
    call.mixes_rows |= info.axis == 0
    return info


def quantized(call: Call, source: Placed, info: TensorInfo, clamp: Activation = NONE) -> Placed:
    """Integers for real numbers. `info` has the source's shape, unless it has only one scale.

    `clamp` comes first, and is only for a source and a result that both have one scale and 8 bits.
    """
    builder, value = call.builder, source.value
    info = transposed(reshaped(info, source.shape, info.axis), source.order)
    if source.is_bytes() and is_8_bit(info.dtype) and info.axis is None:
        with np.errstate(over="ignore", under="ignore"):
            centred = bit_patterns(value.dtype).astype(FLOAT32) - np.float32(value.info.zero_point)
            reals = np.clip(centred * np.asarray(value.info.scale), clamp.low, clamp.high)
        table = _levels(reals, reshaped(info, reals.shape))
        return Placed(pointwise.look_up(builder, value, table, info), source.order)
    floats = source.floats(builder).value.buffer
    if isinstance(floats, Constant):  # weights that were saved before they were quantized
        key, load = (floats.key, identity(info)), floats.load
        constant = Constant(info.dtype, info.shape, key, lambda: _levels(load(), info))
        return Placed(Value(constant, info), source.order)
    name = call.node.inputs[0]
    label = f"inputs.{name}" if name in call.stated else f"the input of {call.node.label}"
    return Placed(convert.quantize(builder, floats, info, label), source.order)


@np.errstate(all="ignore")
def _levels(reals: Array, info: TensorInfo) -> Array:
    """`Quantize`, on the host."""
    if np.isnan(reals).any():
        raise malformed("the model quantizes a constant that holds NaN")
    steps = np.rint(reals / along_axis(info, info.scale)) + along_axis(info, info.zero_point)
    levels: Array = np.clip(steps, *type_range(info.dtype))
    return levels.astype(info.dtype)
