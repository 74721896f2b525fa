"""Operations that take parts of a tensor, at places that are known before it is."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np

from gemmserve.engine.compile.builder import Value
from gemmserve.engine.graph.budget import FoldBudget
from gemmserve.engine.graph.operation import Arrays, NodeContext, present
from gemmserve.engine.graph.operations.axes import axes_of, whole_numbers
from gemmserve.engine.graph.operations.movement import Movement, with_one_scale
from gemmserve.engine.graph.refusals import malformed, unsupported
from gemmserve.engine.graph.view import View
from gemmserve.engine.tensors.tensor import MAX_RANK, reshaped
from gemmserve.kernels.buffers import Array, Constant, Shape

_MOST_PICKED = 256  # each is a step of its own
_LONGEST = range(2**31 - 1)


@dataclass(frozen=True)
class Slice(Movement):
    """x, starts, ends, [axes], [steps]. As in Python, but a start is moved onto the axis."""

    def lower(self, node: NodeContext) -> View:
        bounds = [node.constant(index, "bounds") for index in range(1, 5)]
        source = _source(node)
        for axis, span in enumerate(_spans(source.shape, bounds)):
            if _LONGEST[span] != _LONGEST:  # it does not keep an axis of any length
                source = _take(node, source, axis, range(source.shape[axis])[span])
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
        source = _source(node)
        axis, spans = self._spans(source.shape, node.constant(1, "lengths"))
        return [_take(node, source, axis, span) for span in spans]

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
    """x, and constant indices into one of its axes, which their own axes replace."""

    axis: int = 0

    def lower(self, node: NodeContext) -> View:
        indices, source = node.constant(1, "indices"), _source(node)
        assert indices is not None
        [axis] = axes_of([self.axis], source.rank)
        length, added = source.shape[axis], indices.ndim - 1
        if indices.dtype.kind != "i" or ((indices < -length) | (indices >= length)).any():
            raise malformed(f"its indices must be whole numbers within an axis of {length}")
        if source.rank + added > MAX_RANK:
            raise unsupported(f"tensors may have at most {MAX_RANK} dimensions")
        picked = indices.flat[: _MOST_PICKED + 1].tolist()
        taken = _take(node, source, axis, [index % length for index in picked])
        place, shape = source.order.index(axis), taken.value.shape
        value = taken.value.reshape((*shape[:place], *indices.shape, *shape[place + 1 :]))
        order = [other + added * (other > axis) for other in source.order]
        order[place : place + 1] = range(axis, axis + indices.ndim)
        return View(value, tuple(order), source.dtype)

    def fold(self, inputs: Arrays, budget: FoldBudget) -> Array:
        data, indices = present(inputs)
        copied = 0 if data.flags.c_contiguous and data.flags.aligned else data.size
        budget.claim(copied + data.size // max(data.shape[self.axis], 1) * indices.size, data.dtype)
        return np.take(data, indices, self.axis)


def _source(node: NodeContext) -> View:
    source = node.operand(0)
    if isinstance(source.value.buffer, Constant):
        raise unsupported("a constant cannot be taken apart after it is dequantized")
    return with_one_scale(node, source)


def _take(node: NodeContext, source: View, axis: int, indices: Sequence[int]) -> View:
    builder, whole, place = node.builder, source.value.buffer, source.order.index(axis)
    node.mixes_rows |= axis == 0
    if not indices:
        raise unsupported(f"its result would be empty, from an axis of {source.shape[axis]}")
    if isinstance(indices, range) and indices.step > 0:
        buffer = builder.cut(whole, place, indices)
    elif len(indices) <= _MOST_PICKED:
        parts = [builder.cut(whole, place, range(index, index + 1)) for index in indices]
        buffer = builder.concat(parts, place)
    else:
        length = source.shape[axis]
        raise unsupported(f"it may pick or reverse at most {_MOST_PICKED} of an axis of {length}")
    return source.holding(Value(buffer, reshaped(source.value.info, buffer.shape)))
