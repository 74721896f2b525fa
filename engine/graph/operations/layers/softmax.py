"""Softmax and its logarithm."""

from __future__ import annotations

import math
from dataclasses import dataclass

from gemmserve.engine.graph.operation import NodeContext, Operation
from gemmserve.engine.graph.operations.layers.reductions import log_sum_exp
from gemmserve.engine.graph.operations.shared.along_axes import Lines
from gemmserve.engine.graph.operations.shared.axes import axes_of
from gemmserve.engine.graph.operations.shared.expressions import computed_like, term_of
from gemmserve.engine.graph.view import View
from gemmserve.engine.ops.parts import pointwise


@dataclass(frozen=True)
class _AlongAxis(Operation):
    axis: int = -1
    with_later_axes: bool = False  # it takes them and `axis` as one

    def _axes(self, rank: int) -> range:
        [axis] = axes_of([self.axis], rank)
        return range(axis, rank if self.with_later_axes else axis + 1)


@dataclass(frozen=True)
class Softmax(_AlongAxis):
    """x."""

    def lower(self, node: NodeContext) -> View:
        lines = Lines.last(node, source := node.operand(0), self._axes(source.rank))
        source = lines.source.floats(node.builder)
        length = math.prod(source.value.shape[lines.first :])
        return source.holding(pointwise.softmax(node.builder, source.value, length))


@dataclass(frozen=True)
class LogSoftmax(_AlongAxis):
    """x."""

    def lower(self, node: NodeContext) -> View:
        source = node.operand(0).floats(node.builder)
        lines = Lines.along(node, source, self._axes(source.rank))
        (top, excess), x = log_sum_exp(node, lines), View.of(lines.value)
        result = computed_like(node, term_of(x) - top - term_of(excess), x).value
        return lines.source.holding(result.reshape(lines.source.value.shape))
