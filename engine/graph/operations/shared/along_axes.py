"""A tensor seen as [outer, length, inner], which is how steps work along axes."""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from gemmserve.engine.compile.builder import Builder, Value
from gemmserve.engine.graph.operation import NodeContext
from gemmserve.engine.graph.operations.shared.expressions import LARGEST_DERIVED
from gemmserve.engine.graph.refusals import unsupported
from gemmserve.engine.graph.view import View
from gemmserve.engine.tensors.dtypes import INT64
from gemmserve.engine.tensors.tensor import TensorInfo, reshaped
from gemmserve.kernels.buffers import INT32, Array, Buffer, Constant, DType
from gemmserve.kernels.tensor_steps import Gather, ReduceAxis, Reducer

_FINDERS = Reducer.ARG_MAX, Reducer.ARG_MIN


@dataclass(frozen=True)
class Lines:
    """The middle spans the value's axes from `first` to `end`. The source has at most one scale."""

    source: View
    first: int
    end: int

    @classmethod
    def along(cls, node: NodeContext, source: View, axes: Collection[int]) -> Lines:
        """These axes lie together and in the model's order, so no layout can change a sum."""
        node.mixes_rows |= 0 in axes
        first = min((source.order.index(axis) for axis in axes), default=source.rank)
        kept = [axis for axis in source.order if axis not in axes]
        order = (*kept[:first], *sorted(axes), *kept[first:])
        return cls(source.arranged(node.builder, order), first, first + len(axes))

    @classmethod
    def last(cls, node: NodeContext, source: View, axes: Collection[int]) -> Lines:
        """With nothing inner."""
        order = (*(axis for axis in source.order if axis not in axes), *sorted(axes))
        return cls.along(node, source.arranged(node.builder, order), axes)

    @property
    def value(self) -> Value:
        shape = self.source.value.shape
        parts = shape[: self.first], shape[self.first : self.end], shape[self.end :]
        return self.source.value.reshape(list(map(math.prod, parts)))

    def result(self, value: Value, middle: Collection[int], dtype: DType | None = None) -> View:
        """What a step made of them. `middle` has a length for each of their axes, or none."""
        source, shape = self.source, self.source.value.shape
        order = list(source.order)
        if not middle:
            del order[self.first : self.end]
        value = value.reshape((*shape[: self.first], *middle, *shape[self.end :]))
        ranks = tuple(map(sorted(order).index, order))
        return View(value, ranks, source.dtype if dtype is None else dtype)


def reduced(
    node: NodeContext, source: View, axes: Collection[int], reducer: Reducer, keep: bool = True
) -> View:
    """Sums and products are of float32 or int32."""
    lines = Lines.along(node, source, axes)
    value, finds = lines.value, reducer in _FINDERS
    output = reduce_middle(node.builder, value.buffer.reshape(*value.shape), reducer)
    info = TensorInfo(output.shape, INT32) if finds else reshaped(value.info, output.shape)
    middle = [1] * len(axes) * keep
    return lines.result(Value(output, info), middle, INT64 if finds else None)


def gathered(node: NodeContext, table: Value, indices: Buffer) -> Value:
    output = gather_middle(node.builder, table.buffer.reshape(*table.shape), indices)
    return Value(output, reshaped(table.info, output.shape))


def reduce_middle(builder: Builder, values: Buffer, reducer: Reducer) -> Buffer:
    """The step `ReduceAxis`."""
    dtype = INT32 if reducer in _FINDERS else values.dtype
    output = builder.allocate(dtype, values.shape[::2])
    return builder.emit(ReduceAxis(input=values, reducer=reducer, output=output))


def gather_middle(builder: Builder, table: Buffer, indices: Buffer) -> Buffer:
    """The step `Gather`."""
    outer, _, inner = table.shape
    output = builder.allocate(table.dtype, (outer, indices.shape[1], inner))
    return builder.emit(Gather(table=table, indices=indices, output=output))


def looked_up(builder: Builder, table: Array, indices: Buffer) -> Buffer:
    """The table's entry for each index, as if the table were flat."""
    entries = Constant.of(table).reshape(1, -1, 1)
    return gather_middle(builder, entries, indices.reshape(1, -1)).reshape(*indices.shape)


def take(node: NodeContext, source: View, axis: int, indices: range | Array) -> View:
    """The part at these indices of one axis, which all lie within it."""
    if not len(indices):
        raise unsupported(f"its result would be empty, from an axis of {source.shape[axis]}")
    lines, whole = Lines.along(node, source, [axis]), source.value.buffer
    if len(indices) == 1:
        indices = range(int(indices[0]), int(indices[0]) + 1)
    is_dear = isinstance(whole, Constant) and whole.size > LARGEST_DERIVED
    if isinstance(indices, range) and indices.step > 0 and not is_dear:
        buffer = node.builder.cut(whole, lines.first, indices)
        return source.moved(buffer)
    node.budget.spend(len(indices) * INT64.itemsize)
    if isinstance(indices, range):
        indices = np.arange(indices.start, indices.stop, indices.step)
    listed = Constant.of(indices.astype(INT32)[None])
    return lines.result(gathered(node, lines.value, listed), [len(indices)])


def reversed_along(node: NodeContext, source: View, axis: int) -> View:
    return take(node, source, axis, range(source.shape[axis])[::-1])
