"""Operators that move elements, or only see them another way."""

from __future__ import annotations

from contextlib import suppress

import numpy as np

from gemmserve.engine.compile.builder import Value
from gemmserve.engine.errors import GemmserveError
from gemmserve.engine.graph import shapes
from gemmserve.engine.graph.call import Call
from gemmserve.engine.graph.graph import malformed, unsupported
from gemmserve.engine.graph.placed import Placed
from gemmserve.engine.graph.rules import linear
from gemmserve.engine.ops.parts import pointwise
from gemmserve.engine.tensors.tensor import TensorInfo, quantization_of, reshaped
from gemmserve.kernels.buffers import FLOAT32


def reshape(call: Call) -> Placed:
    source, operand = call.operand(0), call.constant(1, "shape or axes")
    shape = shapes.reshaped(call.node, source.shape, operand)
    # Rows stay apart if one more of them would only lengthen the result's first axis.
    follows = False
    if source.rank and shape:
        with suppress(GemmserveError):
            grown = call.tensors.grown.get(call.node.input(1), operand)
            longer = shapes.reshaped(call.node, (source.shape[0] + 1, *source.shape[1:]), grown)
            follows = longer == (shape[0] + 1, *shape[1:])
    call.mixes_rows |= not follows
    if shape == source.shape:
        return source
    source = with_one_scale(call, source).arranged(call.builder)
    info = reshaped(source.value.info, shape)
    return Placed.plain(Value(source.value.buffer.reshape(*shape), info), source.dequantized)


def transpose(call: Call) -> Placed:
    source = call.operand(0)
    order = shapes.permutation(call.node, source.rank)
    call.mixes_rows |= order[:1] != [0]
    return source.transposed(order)


def dropout(call: Call) -> Placed:
    if (training := call.constant(2, "training_mode")) is not None and training.any():
        raise unsupported("it is in training mode; export the model after eval()")
    return call.operand(0)


def concat(call: Call) -> Placed:
    builder, parts = call.builder, call.operands()
    [axis] = shapes.axes_of([call["axis"]], parts[0].rank)
    if len({(p.dtype, p.rank, p.shape[:axis], p.shape[axis + 1 :]) for p in parts}) > 1:
        found = ", ".join(list(dict.fromkeys(f"{p.dtype} {list(p.shape)}" for p in parts))[:8])
        raise malformed(f"its inputs may differ only along axis {axis}, but are {found}")
    call.mixes_rows |= axis == 0 or not all(map(call.varies, range(len(parts))))
    if call.target:
        parts = [linear.quantized(call, part, call.target) for part in parts]
    else:
        parts = [part.literal(builder) for part in parts]
    order = max(part.order for part in parts)
    values = [part.arranged(builder, order).value for part in parts]
    buffer = builder.concat([value.buffer for value in values], order.index(axis))
    stated = quantization_of(call.target) if call.target else {}
    info = TensorInfo(buffer.shape, buffer.dtype, **stated)
    return Placed(Value(buffer, info), order, dequantized=bool(call.target))


def pad(call: Call) -> Placed:
    builder, source, fill = call.builder, call.operand(0), call.number(2, "value")
    axes = shapes.axes_of(call.numbers(3, "axes"), source.rank) or range(source.rank)
    pads = call.numbers(1, "pads")
    if len(pads) != 2 * len(axes):
        raise malformed(f"it needs {2 * len(axes)} pads")
    if min(pads, default=0) < 0:
        raise unsupported("its pads cannot be negative")
    source = with_one_scale(call, source.literal(builder) if fill else source)
    buffer, info = source.value.buffer, source.value.info
    if source.dequantized:
        fill = int(info.zero_point)
    with np.errstate(all="ignore"):
        level = np.array(fill, FLOAT32 if info.dtype == FLOAT32 else np.float64)
        fill = (level if info.dtype == FLOAT32 else pointwise.saturated(level, info.dtype)).item()
    for axis, before, after in zip(axes, pads, pads[len(axes) :], strict=False):
        place, shape = source.order.index(axis), buffer.shape
        first, last = (
            [builder.filled(info.dtype, (*shape[:place], n, *shape[place + 1 :]), fill)]
            if n
            else []
            for n in (before, after)
        )
        if first or last:
            buffer = builder.concat([*first, buffer, *last], place)
            call.mixes_rows |= axis == 0
    return source.holding(Value(buffer, reshaped(info, buffer.shape)))


def with_one_scale(call: Call, source: Placed) -> Placed:
    if source.axis is None:
        return source
    if source.dequantized:
        return source.literal(call.builder)
    return source.described(TensorInfo(source.shape, source.dtype))
