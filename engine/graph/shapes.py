"""ONNX's rules for axes and shapes, which constants and computed tensors both follow."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import zip_longest

import numpy as np

from gemmserve.engine.graph.graph import Node, malformed, unsupported
from gemmserve.engine.tensors.tensor import MAX_RANK
from gemmserve.kernels.buffers import Array, Shape

RESHAPES = ("Identity", "Flatten", "Reshape", "Squeeze", "Unsqueeze")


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


def permutation(node: Node, rank: int) -> list[int]:
    order = axes_of(node.attributes["perm"] or range(rank)[::-1], rank)
    if len(order) != rank:
        raise malformed(f"perm must have {rank} entries")
    return order


def spans(node: Node, rank: int, operands: Sequence[Array | None]) -> tuple[slice, ...]:
    """What a Slice keeps of each axis. `operands` are its inputs after the first."""
    starts, ends, axes, steps = (
        node.attributes.get(name) or whole_numbers(array)
        for name, array in zip_longest(("starts", "ends", "axes", "steps"), operands)
    )
    axes, steps = axes_of(axes or range(len(starts)), rank), steps or [1] * len(starts)
    if 0 in steps or not len(starts) == len(ends) == len(axes) == len(steps):
        raise malformed("each of its axes needs a start, an end, and a step that is not 0")
    found = dict(zip(axes, map(slice, starts, ends, steps), strict=True))
    return tuple(found.get(axis, slice(0, None, 1)) for axis in range(rank))


def broadcast(*shapes: Shape) -> Shape:
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        listed = " and ".join(str(list(shape)) for shape in shapes)
        raise malformed(f"the shapes {listed} do not broadcast") from None


def reshaped(node: Node, shape: Shape, operand: Array | None) -> Shape:
    """The result of one of RESHAPES. `operand` is the node's second input."""
    numbers = node.attributes.get("axes") or whole_numbers(operand)
    if node.op == "Flatten":
        if abs(axis := node.attributes["axis"]) > len(shape):
            raise malformed(f"axis is out of range for {len(shape)} dimensions")
        return math.prod(shape[:axis]), math.prod(shape[axis:])
    if node.op == "Squeeze":
        ones = [axis for axis, length in enumerate(shape) if length == 1]
        dropped = axes_of(numbers, len(shape)) or ones
        if not set(dropped) <= set(ones):
            raise malformed(f"only axes of length 1 can be squeezed from {list(shape)}")
        return tuple(length for axis, length in enumerate(shape) if axis not in dropped)
    if node.op == "Unsqueeze":
        if (rank := len(shape) + len(numbers)) > MAX_RANK:
            raise unsupported(f"tensors may have at most {MAX_RANK} dimensions")
        added, lengths = axes_of(numbers, rank), iter(shape)
        return tuple(1 if axis in added else next(lengths) for axis in range(rank))
    return _resolved(node, shape, numbers) if node.op == "Reshape" else shape


def _resolved(node: Node, shape: Shape, wanted: Shape) -> Shape:
    """0 keeps an axis's length, and -1 takes what is left."""
    keeps = range(0 if node.attributes["allowzero"] else len(shape))
    result = [shape[i] if length == 0 and i in keeps else length for i, length in enumerate(wanted)]
    if result.count(-1) == 1:
        result[result.index(-1)] = math.prod(shape) // (-math.prod(result) or 1)
    if math.prod(result) != math.prod(shape) or min(result, default=0) < 0:
        raise malformed(f"{list(shape)} cannot be reshaped to {list(wanted)}")
    return tuple(result)
