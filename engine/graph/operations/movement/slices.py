"""Operations that take parts of a tensor."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np

from gemmserve.engine.graph.budget import FoldBudget
from gemmserve.engine.graph.operation import Arrays, NodeContext, present
from gemmserve.engine.graph.operations.movement.gathers import checked_indices
from gemmserve.engine.graph.operations.movement.rearranging import Movement
from gemmserve.engine.graph.operations.shared.along_axes import Lines, gathered, take
from gemmserve.engine.graph.operations.shared.axes import (
    axes_of,
    check_rank,
    whole_numbers,
    with_one_scale,
)
from gemmserve.engine.graph.operations.shared.expressions import computed_like, few_constants
from gemmserve.engine.graph.refusals import malformed
from gemmserve.engine.graph.view import View
from gemmserve.kernels.buffers import INT32, Array, Shape

_LONGEST = range(2**31 - 1)


@dataclass(frozen=True)
class Slice(Movement):
    """x, starts, ends, [axes], [steps]. As in Python, but a start is moved onto the axis."""

    def lower(self, node: NodeContext) -> View:
        bounds = [node.constant(index, "bounds") for index in range(1, 5)]
        source = with_one_scale(node, node.operand(0))
        for axis, span in enumerate(_spans(source.shape, bounds)):
            if _LONGEST[span] != _LONGEST:  # it does not keep an axis of any length
                source = take(node, source, axis, range(source.shape[axis])[span])
        return source

    def fold(self, inputs: Arrays, budget: FoldBudget) -> Array:
        data = present(inputs)[0]
        return data[_spans(data.shape, [*inputs[1:], None, None][:4])]


def _spans(shape: Shape, bounds: Arrays) -> tuple[slice, ...]:
    starts, ends, given, steps = map(whole_numbers, bounds)
    axes, steps = axes_of(given or range(len(starts)), len(shape)), steps or (1,) * len(starts)
    if 0 in steps or not len(starts) == len(ends) == len(axes) == len(steps):
        raise malformed("each of its axes needs a start, an end, and a step that is not 0")
    spans = [slice(0, None, 1)] * len(shape)
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        # Going backwards, Python would take nothing from before the first element.
        spans[axis] = slice(start if step > 0 else max(start, -shape[axis]), end, step)
    return tuple(spans)


@dataclass(frozen=True)
class Split(Movement):
    """x, [lengths]. Without them the parts are equal, but for a shorter last one."""

    axis: int
    parts: int  # as many as the node has results

    def lower(self, node: NodeContext) -> list[View]:
        source = with_one_scale(node, node.operand(0))
        axis, spans = self._spans(source.shape, node.constant(1, "lengths"))
        return [take(node, source, axis, span) for span in spans]

    def fold(self, inputs: Arrays, budget: FoldBudget) -> list[Array]:
        data = present(inputs)[0]
        axis, spans = self._spans(data.shape, [*inputs, None][1])
        return np.split(data, [span.start for span in spans[1:]], axis)

    def _spans(self, shape: Shape, given: Array | None) -> tuple[int, list[range]]:
        [axis] = axes_of([self.axis], len(shape))
        if given is None:
            each = -(-shape[axis] // self.parts)
            lengths = [each] * (self.parts - 1) + [shape[axis] - each * (self.parts - 1)]
        elif given.dtype.kind == "i" and given.shape == (self.parts,):
            lengths = given.tolist()
        else:
            raise malformed(f"it needs a whole number for each of its {self.parts} parts")
        if sum(lengths) != shape[axis] or min(lengths) < 0:
            raise malformed(f"its parts do not add up to an axis of {shape[axis]}")
        return axis, [range(*span) for span in pairwise([0, *accumulate(lengths)])]


@dataclass(frozen=True)
class Pick(Movement):
    """x, and indices into one of its axes, which their own axes replace."""

    axis: int = 0

    def lower(self, node: NodeContext) -> View:
        source, indices = with_one_scale(node, node.operand(0)), node.operand(1)
        [axis] = axes_of([self.axis], source.rank)
        length, added = source.shape[axis], indices.rank - 1
        check_rank(source.rank + added)
        counted = checked_indices(node, indices, length)
        if (known := few_constants(indices)) is not None and not node.varies(1):
            taken = take(node, source, axis, known.reshape(-1).astype(INT32) % length).value
        else:
            listed = computed_like(node, counted, indices, INT32).value.buffer.reshape(1, -1)
            taken = gathered(node, Lines.along(node, source, [axis]).value, listed)
            node.mixes_rows = (node.varies(0) or axis > 0) if node.varies(1) else axis == 0
        place, shape = source.order.index(axis), source.value.shape
        value = taken.reshape((*shape[:place], *indices.value.shape, *shape[place + 1 :]))
        order = [other + added * (other > axis) for other in source.order]
        order[place : place + 1] = [axis + other for other in indices.order]
        return View(value, tuple(order), source.dtype)

    def fold(self, inputs: Arrays, budget: FoldBudget) -> Array:
        data, indices = present(inputs)
        copied = 0 if data.flags.c_contiguous and data.flags.aligned else data.size
        budget.claim(copied + data.size // max(data.shape[self.axis], 1) * indices.size, data.dtype)
        return np.take(data, indices, self.axis)
