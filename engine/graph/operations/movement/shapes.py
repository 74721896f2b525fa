"""Operations that read a shape, fill one, or give the same elements another."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from gemmserve.engine.errors import GemmserveError
from gemmserve.engine.graph.budget import FoldBudget
from gemmserve.engine.graph.operation import Arrays, HostOnly, NodeContext, Operation, present
from gemmserve.engine.graph.operations.movement.rearranging import Movement
from gemmserve.engine.graph.operations.shared.axes import (
    axes_of,
    broadcast,
    check_rank,
    whole_numbers,
    with_one_scale,
    with_rank,
)
from gemmserve.engine.graph.operations.shared.expressions import one_type
from gemmserve.engine.graph.refusals import malformed, unsupported
from gemmserve.engine.graph.view import Order, View
from gemmserve.engine.tensors.dtypes import INT64
from gemmserve.kernels.buffers import Array, Shape


@dataclass(frozen=True)
class ShapeOf(Operation):
    """x. It gives the lengths of a span of axes, in int64. The lowering itself knows them."""

    reads_data = False

    start: int = 0
    end: int | None = None


@dataclass(frozen=True)
class Range(HostOnly):
    """A start, a limit and a step. Element i is `start + i·step`."""

    def fold(self, inputs: Arrays, budget: FoldBudget) -> Array:
        dtype = one_type(*(array.dtype for array in present(inputs)))
        start, limit, step = (array.reshape(()) for array in present(inputs))
        if not step:
            raise ValueError
        if dtype.kind == "f":
            count = max(math.ceil((float(limit) - float(start)) / float(step)), 0)
        else:
            count = len(range(int(start), int(limit), int(step)))
        budget.claim(count, INT64)
        values: Array = start + np.arange(count).astype(dtype) * step
        return values


class _Shaping(Movement):
    """Its second input, which may be left out, decides its result's shape."""

    def shape_for(self, shape: Shape, numbers: tuple[int, ...]) -> Shape:
        raise NotImplementedError

    def result_shape(self, node: NodeContext) -> Shape:
        """Rows stay apart if one more of them would only lengthen the result's first axis."""
        given, numbers = node.operand(0).shape, whole_numbers(node.constant(1, "shape or axes"))
        shape = self.shape_for(given, numbers)
        follows, grown = False, whole_numbers(node.if_grown(1, "shape or axes"))
        if shape and (given or not node.varies(0)):
            with suppress(GemmserveError):
                longer = (given[0] + 1, *given[1:]) if node.varies(0) else given
                follows = self.shape_for(longer, grown) == (shape[0] + 1, *shape[1:])
        node.mixes_rows |= not follows
        node.makes_rows = follows and self.repeats
        return shape


@dataclass(frozen=True)
class Expand(_Shaping):
    """x, and a shape to broadcast it with."""

    repeats = True

    def shape_for(self, shape: Shape, numbers: tuple[int, ...]) -> Shape:
        if min(numbers, default=0) < 0:
            raise malformed(f"{list(numbers)} is not a shape")
        check_rank(len(numbers))
        return broadcast(shape, numbers)

    def lower(self, node: NodeContext) -> View:
        shape = _not_empty(self.result_shape(node))
        source = with_rank(with_one_scale(node, node.operand(0)), len(shape))
        buffer = node.builder.broadcast(source.value.buffer, [shape[i] for i in source.order])
        return source.moved(buffer)

    def fold(self, inputs: Arrays, budget: FoldBudget) -> Array:
        data, numbers = present(inputs)
        shape = self.shape_for(data.shape, whole_numbers(numbers))
        budget.claim(math.prod(shape), data.dtype)
        return np.broadcast_to(data, shape)


@dataclass(frozen=True)
class Tile(_Shaping):
    """x, and how many times to repeat it along each axis."""

    repeats = True

    def shape_for(self, shape: Shape, numbers: tuple[int, ...]) -> Shape:
        if len(numbers) != len(shape) or min(numbers, default=0) < 0:
            raise malformed(f"it needs a count for each of {len(shape)} axes")
        return tuple(length * count for length, count in zip(shape, numbers, strict=True))

    def lower(self, node: NodeContext) -> View:
        shape = _not_empty(self.result_shape(node))
        source = with_one_scale(node, node.operand(0))
        buffer, lying = source.value.buffer, [shape[axis] for axis in source.order]
        for place, length in reversed(list(enumerate(source.value.shape))):
            runs = buffer.reshape(math.prod(source.value.shape[:place]), 1, -1)
            buffer = node.builder.broadcast(
                runs, (runs.shape[0], lying[place] // length, runs.shape[2])
            )
        return source.moved(buffer.reshape(*lying))

    def fold(self, inputs: Arrays, budget: FoldBudget) -> Array:
        data, counts = present(inputs)
        shape = self.shape_for(data.shape, whole_numbers(counts))
        budget.claim(size := math.prod(shape), data.dtype)
        return np.tile(data, whole_numbers(counts)) if size else np.empty(shape, data.dtype)


def _not_empty(shape: Shape) -> Shape:
    if 0 in shape:
        raise unsupported(f"its result would have the empty shape {list(shape)}")
    return shape


class _Reshaping(_Shaping):
    keeps_order = True

    def lower(self, node: NodeContext) -> View:
        source, shape = node.operand(0), self.result_shape(node)
        if shape == source.shape:
            return source
        check_rank(len(shape))
        source = with_one_scale(node, source)
        if (order := _order_in_place(source, shape)) is None:
            source, order = source.arranged(node.builder), tuple(range(len(shape)))
        return View(source.value.reshape([shape[axis] for axis in order]), order, source.dtype)

    def fold(self, inputs: Arrays, budget: FoldBudget) -> Array:
        data = present(inputs)[0]
        if not data.flags.c_contiguous and any(data.strides):  # so NumPy may copy it
            budget.claim(data.size, data.dtype)
        return data.reshape(self.shape_for(data.shape, whole_numbers([*inputs, None][1])))


def _order_in_place(source: View, shape: Shape) -> Order | None:
    """How the new axes lie if nothing moves. None if axes that must be joined lie apart."""
    lying = [axis for axis in source.order if source.shape[axis] > 1]
    old, places = iter(sorted(lying)), []
    place, spare = -1, 1  # the old axis that is being split, and how much of it is left
    for length in shape:
        while spare % length:
            last, place = place, lying.index(axis := next(old))
            if spare > 1 and place != last + 1:
                return None
            spare *= source.shape[axis]
        spare //= length
        places.append(place)
    return tuple(sorted(range(len(shape)), key=places.__getitem__))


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
        check_rank(rank := len(shape) + len(numbers))
        added, lengths = axes_of(numbers, rank), iter(shape)
        return tuple(1 if axis in added else next(lengths) for axis in range(rank))
