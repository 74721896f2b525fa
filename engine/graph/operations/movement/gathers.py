"""Operations that pick elements by indices, which may be data. A stray index fails the request."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from gemmserve.engine.compile.builder import Value
from gemmserve.engine.compile.terms import Term, TermLike, require, where
from gemmserve.engine.graph.operation import NodeContext, Operation
from gemmserve.engine.graph.operations.shared.along_axes import gathered, reduced
from gemmserve.engine.graph.operations.shared.axes import (
    axes_of,
    check_rank,
    places,
    with_one_scale,
)
from gemmserve.engine.graph.operations.shared.expressions import (
    computed_like,
    few_constants,
    term_of,
)
from gemmserve.engine.graph.refusals import malformed
from gemmserve.engine.graph.view import View
from gemmserve.engine.tensors.tensor import Tensor
from gemmserve.kernels.buffers import INT32
from gemmserve.kernels.tensor_steps import Reducer


def checked_indices(node: NodeContext, indices: View, lengths: Value | int) -> Term:
    """The node's second input, counted from the front of axes of these lengths."""
    if indices.dtype.kind not in "iu":
        raise malformed(f"its indices are {indices.dtype}, but must be whole numbers")
    limit: TermLike = lengths if isinstance(lengths, int) else term_of(lengths)
    index = term_of(indices)
    counted = where(index < 0, index + limit, index)
    if isinstance(lengths, int):
        within = f"an axis of {lengths}"
        if (known := few_constants(indices)) is not None:
            if not -lengths <= known.min().item() <= known.max().item() < lengths:
                raise malformed(f"its indices must be whole numbers within {within}")
            return counted
    else:
        within = "its axes"
    name, stray = node.name(1), f"an index outside {within}"
    fine = (counted >= 0) & (counted < limit)
    if name in node.tensors.stated:
        return require(counted, fine, f"inputs.{name}", f"gives {node.label} {stray}")
    return require(counted, fine, "inputs", f"give {node.label} {stray}")


@dataclass(frozen=True)
class PickElements(Operation):
    """x, and indices of the same rank. Each replaces its own place along one axis."""

    any_type = keeps_values = True

    axis: int = 0

    def lower(self, node: NodeContext) -> View:
        source, indices = with_one_scale(node, node.operand(0)), node.operand(1)
        [axis] = axes_of([self.axis], source.rank)
        if indices.rank != source.rank:
            raise malformed(f"its indices need {source.rank} dimensions")
        for other, (length, wanted) in enumerate(zip(source.shape, indices.shape, strict=True)):
            if other != axis and wanted > length:
                raise malformed(f"its indices are {wanted} long on an axis of {length}")
        node.mixes_rows |= not node.varies(1) or node.varies(0) == (axis == 0)
        indices = indices.arranged(node.builder, source.order)
        shape = source.value.shape
        # Each row has a table of its own if it can, so that any number of them fits the plan.
        shared = int(source.order[0] != axis and shape[0] == indices.value.shape[0])
        offset = checked_indices(node, indices, source.shape[axis])
        offset *= math.prod(shape[source.order.index(axis) + 1 :])
        for place, other in enumerate(source.order[shared:], shared):
            if other != axis:
                offset += Term.of(places(node, indices, other) * math.prod(shape[place + 1 :]))
        offsets = computed_like(node, offset, indices, INT32).value
        outer = math.prod(shape[:shared])
        table = source.value.reshape((outer, math.prod(shape[shared:]), 1))
        picked = gathered(node, table, offsets.buffer.reshape(outer, -1))
        return source.holding(picked.reshape(offsets.shape))


@dataclass(frozen=True)
class PickSlices(Operation):
    """x, and indices whose last axis holds a place on each of several axes of x."""

    any_type = keeps_values = True

    batch_axes: int = 0  # the first ones, which both have

    def lower(self, node: NodeContext) -> View:
        source = with_one_scale(node, node.operand(0)).arranged(node.builder)
        indices, first = node.operand(1).arranged(node.builder), self.batch_axes
        if not 0 <= first < indices.rank or (end := first + indices.shape[-1]) > source.rank:
            raise malformed(f"indices of shape {list(indices.shape)} do not fit its input's rank")
        batch, lengths, rest = source.shape[:first], source.shape[first:end], source.shape[end:]
        if indices.shape[:first] != batch:
            raise malformed(f"its indices must start with the lengths {list(batch)}")
        check_rank(len(shape := (*indices.shape[:-1], *rest)))
        node.mixes_rows |= not node.varies(1) or node.varies(0) == (first == 0)
        strides = np.array([math.prod(lengths[axis + 1 :]) for axis in range(len(lengths))])
        limits = Value.constant(Tensor(np.array(lengths, INT32)))
        parts = checked_indices(node, indices, limits) * Term.of(strides)
        terms = computed_like(node, parts, indices, INT32)
        offsets = reduced(node, terms, [indices.rank - 1], Reducer.SUM).value.buffer
        table = source.value.reshape([math.prod(part) for part in (batch, lengths, rest)])
        picked = gathered(node, table, offsets.reshape(math.prod(batch), -1))
        return View.of(picked.reshape(shape), dtype=source.dtype)
