"""Transposing and joining, and what all operations that only move elements have in common."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gemmserve.engine.compile.builder import Value
from gemmserve.engine.graph.budget import FoldBudget
from gemmserve.engine.graph.operation import Arrays, Foldable, NodeContext, present
from gemmserve.engine.graph.operations.conversions.quantizing import quantized
from gemmserve.engine.graph.operations.shared.axes import axes_of
from gemmserve.engine.graph.refusals import malformed
from gemmserve.engine.graph.view import View
from gemmserve.engine.tensors.tensor import TensorInfo, quantization_of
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
