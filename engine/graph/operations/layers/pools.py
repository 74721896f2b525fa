"""Pooling, and means along any axes."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, replace

from gemmserve.engine.graph.operation import NodeContext, Operation
from gemmserve.engine.graph.operations.conversions.casts import Convert
from gemmserve.engine.graph.operations.layers.reductions import Reduce
from gemmserve.engine.graph.operations.shared.along_axes import Lines
from gemmserve.engine.graph.operations.shared.axes import axes_of, whole_numbers
from gemmserve.engine.graph.operations.shared.expressions import computed_like, term_of
from gemmserve.engine.graph.operations.shared.windows import WindowSpec
from gemmserve.engine.graph.refusals import malformed
from gemmserve.engine.graph.view import View
from gemmserve.engine.ops.parts import pool
from gemmserve.engine.tensors.dtypes import INT64, is_8_bit
from gemmserve.kernels.buffers import INT32


@dataclass(frozen=True)
class MaxPool(Operation):
    """x."""

    keeps_order = keeps_values = True

    window: WindowSpec

    def lower(self, node: NodeContext) -> View:
        source, window = node.operand(0), self.window
        if not source.is_bytes() and not (is_8_bit(source.dtype) and source.axis is None):
            source = source.floats(node.builder)
        image = window.as_image(node.builder, source)
        sliding = window.sliding(source, window.size)
        output = pool.maximum(node.builder, image, sliding)
        return window.from_image(output, source.rank, source.dtype)


@dataclass(frozen=True)
class GlobalMaxPool(Operation):
    """x."""

    keeps_values = True

    channels_last: bool = False

    def lower(self, node: NodeContext) -> View:
        window = WindowSpec(channels_last=self.channels_last)
        return MaxPool(replace(window, size=window.plane(node.operand(0)))).lower(node)


@dataclass(frozen=True)
class GlobalAveragePool(Operation):
    """x."""

    channels_last: bool = False

    def lower(self, node: NodeContext) -> View:
        if (rank := node.operand(0).rank) < 3:
            raise malformed("its input needs a batch, channels and at least one more axis")
        return _mean(node, range(1, rank - 1) if self.channels_last else range(2, rank), keep=True)


@dataclass(frozen=True)
class AveragePool(Operation):
    """x."""

    window: WindowSpec
    counts_padding: bool = False

    def lower(self, node: NodeContext) -> View:
        source, window = _summable(node), self.window
        image, sliding = window.as_image(node.builder, source), window.sliding(source, window.size)
        output = pool.average(node.builder, image, sliding, self.counts_padding, node.target)
        return window.from_image(output, source.rank, source.dtype)


@dataclass(frozen=True)
class Mean(Operation):
    """x, [axes]. That of int32 or int64 rounds toward zero, and fails as a sum of int64 does."""

    any_type = True

    keep_axes: bool = True
    all_by_default: bool = True  # with no axes; otherwise it then does nothing

    def lower(self, node: NodeContext) -> View:
        source = node.operand(0)
        axes = axes_of(whole_numbers(node.constant(1, "axes")), source.rank)
        if not source.rank or not (axes or self.all_by_default):
            return source
        if source.dtype not in (INT32, INT64):
            return _mean(node, axes or range(source.rank), self.keep_axes)
        wide = node.part(Convert(INT64), node.name(0))
        total = node.view(node.part(Reduce("sum", self.keep_axes), wide, node.name(1)))
        count = source.value.info.size // total.value.info.size
        return computed_like(node, term_of(total) / count, total, source.dtype)


def _summable(node: NodeContext) -> View:
    source, target = node.operand(0), node.target
    in_integers = source.is_bytes() and target and target.dtype == source.value.dtype
    return source if in_integers else source.floats(node.builder)


def _mean(node: NodeContext, axes: Collection[int], keep: bool) -> View:
    lines = Lines.along(node, _summable(node), axes)
    return lines.result(pool.mean(node.builder, lines.value, node.target), [1] * len(axes) * keep)
