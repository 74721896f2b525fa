"""Slice and Gather of computed tensors. torchvision's Inception takes its input apart."""

from __future__ import annotations

from collections.abc import Sequence

from gemmserve.engine.compile.builder import Value
from gemmserve.engine.graph import shapes
from gemmserve.engine.graph.call import Call
from gemmserve.engine.graph.graph import malformed, unsupported
from gemmserve.engine.graph.placed import Placed
from gemmserve.engine.graph.rules.movement import with_one_scale
from gemmserve.engine.tensors.tensor import MAX_RANK, reshaped
from gemmserve.kernels.buffers import Constant

_MOST_PICKED = 256  # each is a step of its own


def slice_(call: Call) -> Placed:
    operands = [call.constant(index, "bounds") for index in range(1, 5)]
    source = _source(call)
    for axis, span in enumerate(shapes.spans(call.node, source.rank, operands)):
        if range(2**31 - 1)[span] != range(2**31 - 1):  # it does not keep an axis of any length
            source = _take(call, source, axis, range(source.shape[axis])[span])
    return source


def gather(call: Call) -> Placed:
    indices, source = call.constant(1, "indices"), _source(call)
    assert indices is not None
    [axis] = shapes.axes_of([call["axis"]], source.rank)
    length, added = source.shape[axis], indices.ndim - 1
    if indices.dtype.kind != "i" or ((indices < -length) | (indices >= length)).any():
        raise malformed(f"its indices must be whole numbers within an axis of {length}")
    if source.rank + added > MAX_RANK:
        raise unsupported(f"tensors may have at most {MAX_RANK} dimensions")
    picked = indices.flat[: _MOST_PICKED + 1].tolist()
    taken = _take(call, source, axis, [index % length for index in picked])
    # The axes of the indices stand where the one that they index stood.
    place, shape = source.order.index(axis), taken.value.shape
    value = taken.value.reshape((*shape[:place], *indices.shape, *shape[place + 1 :]))
    order = [other + added * (other > axis) for other in source.order]
    order[place : place + 1] = range(axis, axis + indices.ndim)
    return Placed(value, tuple(order), source.dequantized)


def _source(call: Call) -> Placed:
    source = call.operand(0)
    if isinstance(source.value.buffer, Constant):
        raise unsupported("a constant cannot be taken apart after it is dequantized")
    return with_one_scale(call, source)


def _take(call: Call, source: Placed, axis: int, indices: Sequence[int]) -> Placed:
    builder, whole, place = call.builder, source.value.buffer, source.order.index(axis)
    call.mixes_rows |= axis == 0
    if not indices:
        raise unsupported("its result would be empty")
    if isinstance(indices, range) and indices.step > 0:
        buffer = builder.cut(whole, place, indices)
    elif len(indices) <= _MOST_PICKED:
        parts = [builder.cut(whole, place, range(index, index + 1)) for index in indices]
        buffer = builder.concat(parts, place)
    else:
        raise unsupported(f"it may pick or reverse at most {_MOST_PICKED} indices of an axis")
    return source.holding(Value(buffer, reshaped(source.value.info, buffer.shape)))
