"""Moves that exporters write in several nodes. Only as a whole do they keep the rows apart."""

from __future__ import annotations

import math
from dataclasses import dataclass

from gemmserve.engine.graph.operation import NodeContext, Operation
from gemmserve.engine.graph.operations.movement.rearranging import Transpose
from gemmserve.engine.graph.operations.movement.shapes import Reshape
from gemmserve.engine.graph.operations.shared.along_axes import take
from gemmserve.engine.graph.operations.shared.axes import (
    one_whole_number,
    whole_numbers,
    with_one_scale,
)
from gemmserve.engine.graph.refusals import malformed
from gemmserve.engine.graph.view import View
from gemmserve.kernels.buffers import Array


@dataclass(frozen=True)
class TransposeAsMatrices(Operation):
    """x, and two shapes. It is x in the first shape, with axes 1 and 2 swapped, in the second.

    That is how PyTorch transposes the keys of attention.
    """

    any_type = keeps_values = True

    first: Reshape
    second: Reshape

    def lower(self, node: NodeContext) -> View:
        source = with_one_scale(node, node.operand(0))
        shapes = [node.constant(index, "shape") for index in (1, 2)]
        if not self._only_transposes(source.shape, shapes):
            stack = node.part(self.first, *node.inputs[:2])
            swapped = node.part(Transpose((0, 2, 1)), stack)
            return node.view(node.part(self.second, swapped, node.inputs[2]))
        grown = [node.if_grown(index, "shape") for index in (1, 2)]
        longer = (source.shape[0] + 1, *source.shape[1:])
        node.mixes_rows |= not self._only_transposes(longer, grown)
        last = source.rank - 1
        return source.transposed((*range(last - 1), last, last - 1))

    def _only_transposes(self, shape: tuple[int, ...], shapes: list[Array | None]) -> bool:
        first, second = map(whole_numbers, shapes)
        if len(shape) < 3 or first not in ((n, *shape[-2:]) for n in (-1, math.prod(shape[:-2]))):
            return False
        wanted = (*shape[:-2], shape[-1], shape[-2])
        unlike = [n for n, length in zip(second, wanted, strict=False) if n != length]
        return len(second) == len(wanted) and unlike in ([], [-1])


@dataclass(frozen=True)
class EveryToken(Operation):
    """A matrix x, and counts n and m. It gives `x[:n, None, None, :m]`, mostly all of x."""

    any_type = keeps_values = True

    def lower(self, node: NodeContext) -> View:
        source = node.operand(0).literal(node.builder).arranged(node.builder)
        counts = [one_whole_number(node.constant(index, "count")) for index in (1, 2)]
        if source.rank != 2 or any(n > most for n, most in zip(counts, source.shape, strict=True)):
            raise malformed(f"a mask of shape {list(source.shape)} does not cover {counts}")
        node.mixes_rows |= one_whole_number(node.if_grown(1, "count")) != source.shape[0] + 1
        for axis, count in enumerate(counts):
            if count < source.shape[axis]:
                source = take(node, source, axis, range(count))
        return View.of(source.value.reshape((counts[0], 1, 1, counts[1])), dtype=source.dtype)
