"""Rules for axes and shapes, which constants and computed tensors both follow."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from gemmserve.engine.compile.builder import Value
from gemmserve.engine.graph.operation import NodeContext
from gemmserve.engine.graph.refusals import malformed, unsupported
from gemmserve.engine.graph.view import Order, View
from gemmserve.engine.tensors.tensor import MAX_RANK, TensorInfo
from gemmserve.kernels.buffers import INT32, Array, Shape


def whole_numbers(array: Array | None) -> tuple[int, ...]:
    """A short list, such as a shape or some axes. One that was left out is empty."""
    if array is None:
        return ()
    if array.dtype.kind not in "iu" or array.ndim > 1 or array.size > 2 * MAX_RANK:
        raise malformed("a shape or a list of axes must be a few whole numbers")
    return tuple(array.reshape(-1).tolist())


def one_whole_number(array: Array | None) -> int:
    """One that was left out is 0."""
    if array is not None and (array.dtype.kind not in "iu" or array.size != 1):
        raise malformed("a count or an axis must be one whole number")
    return 0 if array is None else int(array.item())


def check_rank(rank: int) -> None:
    if rank > MAX_RANK:
        raise unsupported(f"tensors may have at most {MAX_RANK} dimensions")


def axes_of(given: Sequence[int], rank: int) -> list[int]:
    """Counted from the front."""
    axes = [axis % rank for axis in given[: rank + 1] if -rank <= axis < rank]
    if len(set(axes)) != len(given):
        raise malformed(f"its axes must differ, and index {rank} dimensions")
    return axes


def broadcast(*shapes: Shape) -> Shape:
    rank, result = max(map(len, shapes)), []
    for axis, lengths in enumerate(zip(*((1,) * (rank - len(s)) + s for s in shapes), strict=True)):
        if len(longer := sorted(set(lengths) - {1})) > 1:
            raise malformed(
                f"lengths of {longer[0]} and {longer[1]} on axis {axis} do not broadcast"
            )
        result.append(longer[0] if longer else 1)
    return tuple(result)


def places(node: NodeContext, tensor: View, axis: int) -> Array:
    """Each element's index along an axis, shaped to broadcast against the tensor as it lies."""
    node.budget.spend(tensor.shape[axis] * INT32.itemsize)
    along = [-1 if other == axis else 1 for other in tensor.order]
    return np.arange(tensor.shape[axis], dtype=INT32).reshape(along)


def with_rank(operand: View, rank: int) -> View:
    """With axes of 1 in front. It has at most one scale."""
    if not (added := rank - operand.rank):
        return operand
    value = operand.value.reshape((1,) * added + operand.value.shape)
    return View(value, (*range(added), *(axis + added for axis in operand.order)), operand.dtype)


def with_one_scale(node: NodeContext, source: View) -> View:
    if source.axis is None:
        return source
    if source.dequantized:
        return source.literal(node.builder)
    return source.described(TensorInfo(source.shape, source.value.dtype), source.dtype)


def aligned(node: NodeContext, operands: Sequence[View]) -> tuple[list[Value], Order]:
    """A node's operands with one rank and the order of the largest, to broadcast as they lie."""
    rank, padded = len(broadcast(*(operand.shape for operand in operands))), []
    for index, operand in enumerate(operands):
        padded.append(with_rank(with_one_scale(node, operand), rank))
        node.mixes_rows |= (
            operand.rank < rank if node.varies(index) else padded[-1].shape[:1] > (1,)
        )
    # Of two that are equally large, one with its channels last decides.
    order = max(padded, key=lambda operand: (operand.value.info.size, operand.order)).order
    return [operand.arranged(node.builder, order).value for operand in padded], order
