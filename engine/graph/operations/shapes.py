"""Operations that read a shape, fill one, or give the same elements another."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from gemmserve.engine.compile.builder import Value
from gemmserve.engine.errors import GemmserveError
from gemmserve.engine.graph.budget import FoldBudget
from gemmserve.engine.graph.operation import Arrays, HostOnly, NodeContext, Operation, present
from gemmserve.engine.graph.operations.axes import axes_of, whole_numbers
from gemmserve.engine.graph.operations.movement import Movement, with_one_scale
from gemmserve.engine.graph.refusals import malformed, unsupported
from gemmserve.engine.graph.view import View
from gemmserve.engine.tensors.tensor import MAX_RANK, reshaped
from gemmserve.kernels.buffers import Array, Shape


@dataclass(frozen=True)
class ShapeOf(Operation):
    """x. It gives the lengths of a span of axes, in int64. The lowering itself knows them."""

    reads_data = False

    start: int = 0
    end: int | None = None


@dataclass(frozen=True)
class Fill(HostOnly):
    """A shape, and the one value that the result holds."""

    def fold(self, inputs: Arrays, budget: FoldBudget) -> Array:
        lengths, value = present(inputs)
        shape = whole_numbers(lengths)
        budget.claim(math.prod(shape), value.dtype)
        return np.broadcast_to(value.reshape(()), shape)


class _Reshaping(Movement):
    keeps_order = True

    def shape_for(self, shape: Shape, numbers: tuple[int, ...]) -> Shape:
        """`numbers` is the node's second input."""
        raise NotImplementedError

    def lower(self, node: NodeContext) -> View:
        source, numbers = node.operand(0), whole_numbers(node.constant(1, "shape or axes"))
        shape = self.shape_for(source.shape, numbers)
        # Rows stay apart if one more of them would only lengthen the result's first axis.
        follows, grown = False, whole_numbers(node.if_grown(1, "shape or axes"))
        if source.rank and shape:
            with suppress(GemmserveError):
                longer = self.shape_for((source.shape[0] + 1, *source.shape[1:]), grown)
                follows = longer == (shape[0] + 1, *shape[1:])
        node.mixes_rows |= not follows
        if shape == source.shape:
            return source
        source = with_one_scale(node, source).arranged(node.builder)
        value = Value(source.value.buffer.reshape(*shape), reshaped(source.value.info, shape))
        return View.of(value, dtype=source.dtype)

    def fold(self, inputs: Arrays, budget: FoldBudget) -> Array:
        data = present(inputs)[0]
        if not data.flags.c_contiguous and any(data.strides):  # so NumPy may copy it
            budget.claim(data.size, data.dtype)
        return data.reshape(self.shape_for(data.shape, whole_numbers([*inputs, None][1])))


@dataclass(frozen=True)
class Identity(_Reshaping):
    """x."""

    def shape_for(self, shape: Shape, numbers: tuple[int, ...]) -> Shape:
        return shape


@dataclass(frozen=True)
class Reshape(_Reshaping):
    """x, shape. A length of -1 takes what is left."""

    zero_keeps: bool = False  # a length of 0 is that of the same axis of x

    def shape_for(self, shape: Shape, numbers: tuple[int, ...]) -> Shape:
        kept = range(len(shape) if self.zero_keeps else 0)
        result = [shape[i] if n == 0 and i in kept else n for i, n in enumerate(numbers)]
        if result.count(-1) == 1:
            result[result.index(-1)] = math.prod(shape) // (-math.prod(result) or 1)
        if math.prod(result) != math.prod(shape) or min(result, default=0) < 0:
            raise malformed(f"{list(shape)} cannot be reshaped to {list(numbers)}")
        return tuple(result)


@dataclass(frozen=True)
class Flatten(_Reshaping):
    """x. The axes before `axis` become the rows of a matrix, and the rest its columns."""

    axis: int = 1

    def shape_for(self, shape: Shape, numbers: tuple[int, ...]) -> Shape:
        if abs(self.axis) > len(shape):
            raise malformed(f"its axis is out of range for {len(shape)} dimensions")
        return math.prod(shape[: self.axis]), math.prod(shape[self.axis :])


@dataclass(frozen=True)
class Squeeze(_Reshaping):
    """x, [axes]. By default it drops every axis of length 1."""

    def lower(self, node: NodeContext) -> View:
        # A batch of one would lose its first axis too.
        node.mixes_rows |= not whole_numbers(node.constant(1, "axes"))
        return super().lower(node)

    def shape_for(self, shape: Shape, numbers: tuple[int, ...]) -> Shape:
        dropped: Sequence[int] = axes_of(numbers, len(shape))
        for axis in dropped:
            if shape[axis] != 1:
                raise malformed(f"axis {axis} is {shape[axis]} long, so it cannot be dropped")
        dropped = dropped or [axis for axis, length in enumerate(shape) if length == 1]
        return tuple(length for axis, length in enumerate(shape) if axis not in dropped)


@dataclass(frozen=True)
class Unsqueeze(_Reshaping):
    """x, and the axes of the result that are new."""

    def shape_for(self, shape: Shape, numbers: tuple[int, ...]) -> Shape:
        if (rank := len(shape) + len(numbers)) > MAX_RANK:
            raise unsupported(f"tensors may have at most {MAX_RANK} dimensions")
        added, lengths = axes_of(numbers, rank), iter(shape)
        return tuple(1 if axis in added else next(lengths) for axis in range(rank))
