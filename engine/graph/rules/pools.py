"""Pooling, and means along any axes."""

from __future__ import annotations

import math
from collections.abc import Collection

from gemmserve.engine.graph import shapes
from gemmserve.engine.graph.call import Call
from gemmserve.engine.graph.graph import malformed
from gemmserve.engine.graph.placed import Placed
from gemmserve.engine.graph.rules import windows
from gemmserve.engine.ops.parts import pool
from gemmserve.engine.tensors.dtypes import is_8_bit


def max_pool(call: Call) -> Placed:
    source = call.operand(0)
    if not source.is_bytes() and not (is_8_bit(source.dtype) and source.axis is None):
        source = source.floats(call.builder)
    image = windows.as_image(call, source)
    if call.node.op == "GlobalMaxPool":
        window = pool.Sliding.parse({"size": image.shape[1:3]})
    else:
        window = windows.read(call, image, call["kernel_shape"])
    output = pool.maximum(call.builder, image, window)
    return windows.from_image(output, source.rank, source.dequantized)


def average_pool(call: Call) -> Placed:
    source = _summable(call)
    image = windows.as_image(call, source)
    window = windows.read(call, image, call["kernel_shape"])
    output = pool.average(call.builder, image, window, call["count_include_pad"], call.target)
    return windows.from_image(output, source.rank, source.dequantized)


def global_average_pool(call: Call) -> Placed:
    if (rank := call.operand(0).rank) < 3:
        raise malformed("its input needs a batch, channels and at least one more axis")
    return _mean(call, range(2, rank), keep=True)


def reduce_mean(call: Call) -> Placed:
    source = call.operand(0)
    axes = shapes.axes_of(call.numbers(1, "axes"), source.rank)
    if not source.rank or (not axes and call["noop_with_empty_axes"]):
        return source
    return _mean(call, axes or range(source.rank), call["keepdims"])


def _summable(call: Call) -> Placed:
    source, target = call.operand(0), call.target
    in_integers = source.is_bytes() and target and target.dtype == source.value.dtype
    return source if in_integers else source.floats(call.builder)


def _mean(call: Call, axes: Collection[int], keep: bool) -> Placed:
    source = _summable(call)
    call.mixes_rows |= 0 in axes
    # The axes to sum must lie together.
    first = min(source.order.index(axis) for axis in axes)
    kept = [axis for axis in source.order if axis not in axes]
    source = source.arranged(call.builder, (*kept[:first], *sorted(axes), *kept[first:]))
    shape, end = source.value.shape, first + len(axes)
    view = [math.prod(part) for part in (shape[:first], shape[first:end], shape[end:])]
    output = pool.mean(call.builder, source.value.reshape(view), call.target)
    if keep:
        return source.holding(output.reshape((*shape[:first], *[1] * len(axes), *shape[end:])))
    order = tuple(sorted(kept).index(axis) for axis in kept)
    return Placed(output.reshape(shape[:first] + shape[end:]), order, source.dequantized)
