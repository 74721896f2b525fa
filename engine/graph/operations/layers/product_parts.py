"""What convolutions and matrix products share: their 8-bit operands and their output stage.

A bias is real numbers, or int32 in the units of the sums.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from gemmserve.engine.compile.builder import Value
from gemmserve.engine.compile.terms import Term
from gemmserve.engine.graph.operation import NodeContext
from gemmserve.engine.graph.operations.conversions.quantizing import check_stated
from gemmserve.engine.graph.refusals import malformed, unsupported
from gemmserve.engine.graph.view import View, bare
from gemmserve.engine.tensors.dtypes import is_8_bit
from gemmserve.engine.tensors.quantization import is_normal
from gemmserve.engine.tensors.tensor import TensorInfo
from gemmserve.kernels.buffers import FLOAT32, INT32, Array, DType

_MOST_CHANNELS = 1 << 22
_NEGLIGIBLE = 2.0**-80  # as a multiplier of int32 sums
_TINIEST = float(np.finfo(FLOAT32).smallest_subnormal)


def difference(node: NodeContext, sums: View, excess: View) -> View:
    term = Term.of(sums.value.buffer) - Term.of(excess.value.buffer)
    return sums.holding(bare(node.builder.compute(term, INT32, sums.value.shape)))


@np.errstate(all="ignore")
def lift_dead_channels(input: Value, weights: Value, output: object) -> Value:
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


def seen_as(output: Value) -> DType:
    return FLOAT32 if is_8_bit(output.dtype) else output.dtype


def check_channels(channels: int) -> None:
    if channels > _MOST_CHANNELS:
        raise unsupported(f"it has {channels} output channels, over the limit of {_MOST_CHANNELS}")


@np.errstate(all="ignore")
def has_unit(node: NodeContext, input: View, weights: View) -> bool:
    """Whether integer sums could be turned into the result. A dead channel's unit may underflow."""
    first, second = (np.asarray(one.value.info.scale).min() for one in (input, weights))
    return bool(node.target) or input.axis is not None or is_normal(first * second)


def output_stage(
    node: NodeContext, input: View, weights: View, bias: View | None
) -> dict[str, Any]:
    """The output stage. It stays in integers if the bias can be added to the accumulators."""
    offsets = None
    if bias is not None:
        if input.dequantized and _is_in_units(bias, input, weights):
            offsets = bare(bias.value.buffer.reshape(-1))
        else:
            offsets = bias.floats(node.builder).arranged(node.builder).value
    if node.target and input.dequantized and (offsets is None or offsets.dtype == INT32):
        return {"bias": offsets, "output": node.target, "rounding": node.rounding}
    return {"bias": offsets} | float_result(node)


def float_result(node: NodeContext) -> dict[str, Any]:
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
