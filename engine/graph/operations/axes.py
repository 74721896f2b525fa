"""Rules for axes and shapes, which constants and computed tensors both follow."""

from __future__ import annotations

from collections.abc import Sequence

from gemmserve.engine.compile.builder import Value
from gemmserve.engine.graph.operation import NodeContext
from gemmserve.engine.graph.refusals import malformed
from gemmserve.engine.graph.view import Order, View
from gemmserve.engine.tensors.tensor import MAX_RANK
from gemmserve.kernels.buffers import Array, Shape


def whole_numbers(array: Array | None) -> tuple[int, ...]:
    """A short list, such as a shape or some axes. One that was left out is empty."""
    if array is None:
        return ()
    if array.dtype.kind not in "iu" or array.ndim > 1 or array.size > 2 * MAX_RANK:
        raise malformed("a shape or a list of axes must be a few whole numbers")
    return tuple(array.reshape(-1).tolist())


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


def aligned(node: NodeContext, operands: Sequence[View]) -> tuple[list[Value], Order]:
    """A node's operands with one rank and the order of the largest, to broadcast as they lie."""
    rank, padded = len(broadcast(*(operand.shape for operand in operands))), []
    for index, operand in enumerate(operands):
        added = rank - operand.rank
        value = operand.value.reshape((1,) * added + operand.value.shape)
        order = (*range(added), *(axis + added for axis in operand.order))
        padded.append(View(value, order, operand.dtype) if added else operand)
        node.mixes_rows |= added > 0 if node.varies(index) else padded[-1].shape[:1] > (1,)
    # Of two that are equally large, one with its channels last decides.
    order = max(padded, key=lambda operand: (operand.value.info.size, operand.order)).order
    return [operand.arranged(node.builder, order).value for operand in padded], order
