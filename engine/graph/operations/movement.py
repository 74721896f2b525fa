"""Operations that move elements: transposing, joining and padding."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gemmserve.engine.compile.builder import Value
from gemmserve.engine.graph.budget import FoldBudget
from gemmserve.engine.graph.operation import Arrays, Foldable, NodeContext, Operation, present
from gemmserve.engine.graph.operations.axes import axes_of, whole_numbers
from gemmserve.engine.graph.operations.conversions import quantized
from gemmserve.engine.graph.refusals import malformed, unsupported
from gemmserve.engine.graph.view import View, check_held
from gemmserve.engine.ops.parts import pointwise
from gemmserve.engine.tensors.dtypes import HELD_AS
from gemmserve.engine.tensors.tensor import TensorInfo, quantization_of, reshaped
from gemmserve.kernels.buffers import FLOAT32, Array


class Movement(Foldable):
    """Its results hold elements of its first input, of whatever type."""

    any_type = keeps_values = True

    def is_linear(self, changing: Sequence[bool]) -> bool:
        return not any(changing[1:])


@dataclass(frozen=True)
class Transpose(Movement):
    """x."""

    order: tuple[int, ...] = ()  # by default the axes are reversed

    def lower(self, node: NodeContext) -> View:
        source = node.operand(0)
        order = self._order(source.rank)
        node.mixes_rows |= order[:1] != [0]
        return source.transposed(order)

    def fold(self, inputs: Arrays, budget: FoldBudget) -> Array:
        [data] = present(inputs)
        return data.transpose(self._order(data.ndim))

    def _order(self, rank: int) -> list[int]:
        order = axes_of(self.order or range(rank)[::-1], rank)
        if len(order) != rank:
            raise malformed(f"it must list all {rank} axes")
        return order


@dataclass(frozen=True)
class Concat(Movement):
    """One or more parts."""

    axis: int

    def lower(self, node: NodeContext) -> View:
        builder, parts = node.builder, node.operands()
        [axis] = axes_of([self.axis], parts[0].rank)
        _check_joinable(parts, axis)
        node.mixes_rows |= axis == 0 or not all(map(node.varies, range(len(parts))))
        dtype = FLOAT32 if node.target else parts[0].dtype
        if node.target:
            parts = [quantized(node, part, node.target) for part in parts]
        else:
            parts = [part.literal(builder) for part in parts]
        order = max(part.order for part in parts)
        values = [part.arranged(builder, order).value for part in parts]
        buffer = builder.concat([value.buffer for value in values], order.index(axis))
        stated = quantization_of(node.target) if node.target else {}
        return View(Value(buffer, TensorInfo(buffer.shape, buffer.dtype, **stated)), order, dtype)

    def fold(self, inputs: Arrays, budget: FoldBudget) -> Array:
        parts = present(inputs)
        budget.claim(sum(part.size for part in parts), parts[0].dtype)
        return np.concatenate(parts, self.axis, casting="no")

    def is_linear(self, changing: Sequence[bool]) -> bool:
        return True


def _check_joinable(parts: Sequence[View], axis: int) -> None:
    first = parts[0]
    for part in parts:
        if (part.dtype, part.rank) != (first.dtype, first.rank):
            kinds = (f"{one.dtype} of {one.rank} dimensions" for one in (first, part))
            raise malformed(f"it cannot join {' with '.join(kinds)}")
        for other, (a, b) in enumerate(zip(first.shape, part.shape, strict=True)):
            if a != b and other != axis:
                raise malformed(
                    f"its inputs may differ only along axis {axis}, "
                    f"but are {a} and {b} long on axis {other}"
                )


@dataclass(frozen=True)
class Pad(Operation):
    """x, pads, [value], [axes]. All pads before come first. Negative ones cut."""

    any_type = keeps_values = True

    def lower(self, node: NodeContext) -> View:
        source, fill = node.operand(0), node.number(2, "value", 0.0)
        axes = axes_of(whole_numbers(node.constant(3, "axes")), source.rank) or range(source.rank)
        pads = whole_numbers(node.constant(1, "pads"))
        if len(pads) != 2 * len(axes):
            raise malformed(f"it needs {2 * len(axes)} pads")
        source = with_one_scale(node, source.literal(node.builder) if fill else source)
        buffer, info, fill = source.value.buffer, source.value.info, _held(fill, source)
        for axis, before, after in zip(axes, pads, pads[len(axes) :], strict=False):
            place, shape = source.order.index(axis), buffer.shape
            if shape[place] + before + after < 1:
                raise unsupported(f"its result would be empty, from an axis of {shape[place]}")
            first, last = (
                [node.builder.filled(info.dtype, (*shape[:place], n, *shape[place + 1 :]), fill)]
                if n > 0
                else []
                for n in (before, after)
            )
            buffer = node.builder.concat([*first, buffer, *last], place)
            if min(before, after) < 0:
                kept = range(max(-before, 0), buffer.shape[place] + min(after, 0))
                buffer = node.builder.cut(buffer, place, kept)
            node.mixes_rows |= axis == 0 and bool(before or after)
        return source.holding(Value(buffer, reshaped(info, buffer.shape)))


@np.errstate(all="ignore")
def _held(fill: float, source: View) -> float:
    """A pad's value, as the source holds it."""
    info = source.value.info
    if source.dequantized:
        return int(info.zero_point)
    if info.dtype == FLOAT32:
        return float(np.float32(fill))
    if source.dtype in HELD_AS:
        check_held(np.array(fill), source.dtype)
    return int(pointwise.saturated(np.array(fill), info.dtype))


def with_one_scale(node: NodeContext, source: View) -> View:
    if source.axis is None:
        return source
    if source.dequantized:
        return source.literal(node.builder)
    return source.described(TensorInfo(source.shape, source.value.dtype), source.dtype)
