"""Norms. All but the batch norm take their statistics from the data."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from gemmserve.engine.compile import functions
from gemmserve.engine.compile.builder import Value
from gemmserve.engine.compile.terms import Term, equal, where
from gemmserve.engine.graph.operation import NodeContext, Operation
from gemmserve.engine.graph.operations.shared.along_axes import Lines, reduced
from gemmserve.engine.graph.operations.shared.axes import axes_of, broadcast, with_rank
from gemmserve.engine.graph.operations.shared.expressions import compute, computed_like, term_of
from gemmserve.engine.graph.refusals import malformed
from gemmserve.engine.graph.view import View, bare
from gemmserve.engine.ops.parts import pointwise
from gemmserve.engine.tensors.tensor import Tensor
from gemmserve.kernels.buffers import FLOAT32, Array, Buffer
from gemmserve.kernels.tensor_steps import Reducer
from gemmserve.kernels.transformer_steps import Normalize


@dataclass(frozen=True)
class BatchNorm(Operation):
    """x, and the gain, bias, mean and variance of each index of its axis 1."""

    epsilon: float

    def lower(self, node: NodeContext) -> View:
        source = node.operand(0).floats(node.builder)
        if source.rank < 2:
            raise malformed("its input needs a batch and channels")
        given = [node.constant(index, "statistics") for index in range(1, 5)]
        parameters = [one for one in given if one is not None and one.shape == source.shape[1:2]]
        if len(parameters) < len(given):
            raise malformed(f"its statistics need an entry for each of {source.shape[1]} channels")
        along = [-1 if axis == 1 else 1 for axis in source.order]
        scale, shift = (
            Value.constant(Tensor(array.reshape(along)))
            for array in self.scale_and_shift(parameters)
        )
        return source.holding(pointwise.affine(node.builder, source.value, scale, shift))

    @np.errstate(all="ignore")
    def scale_and_shift(self, parameters: Sequence[Array]) -> tuple[Array, Array]:
        """It is `x·scale + shift`, with just these roundings to float32.

        A last bit of either can move a quantized value by a step, which grows in later layers.
        """
        gain, bias, mean, variance = (array.astype(FLOAT32) for array in parameters)
        scale = 1 / np.sqrt(variance + np.float32(self.epsilon)) * gain
        return scale, bias - mean * scale


@dataclass(frozen=True)
class AxesNorm(Operation):
    """x, [gain], [bias], which broadcast to x. It normalizes `axis` and all later ones as one."""

    axis: int = -1
    epsilon: float = 1e-5
    centred: bool = True  # a layer norm. An RMS norm leaves the mean in

    def lower(self, node: NodeContext) -> View:
        lines = _trailing(node, self.axis)
        source, epsilon = lines.source, _epsilon(self.epsilon)
        gain, bias = (_parameter(node, index, source) for index in (1, 2))
        if not self.centred:
            x = term_of(source)
            factor = _inverse_root(node, _mean(node, x * x, source, _axes(lines)), epsilon)
            return _scaled(node, x * term_of(factor), source, gain, bias)
        given, row = [one for one in (gain, bias) if one], source.value.shape[lines.first :]
        by_row = all(one.shape == (1,) * lines.first + row for one in given)
        rows = source.value.buffer.reshape(-1, math.prod(row))
        step = Normalize(
            input=rows,
            epsilon=epsilon,
            scale=gain.buffer.reshape(-1) if gain and by_row else None,
            bias=bias.buffer.reshape(-1) if bias and by_row else None,
            output=Buffer(FLOAT32, rows.shape),
        )
        output = node.builder.emit(step).reshape(*source.value.shape)
        result = source.holding(bare(output))
        return result if by_row else _scaled(node, term_of(result), result, gain, bias)


@dataclass(frozen=True)
class NormStatistics(Operation):
    """x. It gives the mean and the inverse deviation of a centred `AxesNorm`."""

    axis: int = -1
    epsilon: float = 1e-5

    def lower(self, node: NodeContext) -> list[View]:
        lines = _trailing(node, self.axis)
        source, axes = lines.source, _axes(lines)
        mean = _mean(node, term_of(source), source, axes)
        rest = term_of(source) - term_of(mean)
        variance = _mean(node, rest * rest, source, axes)
        return [mean, _inverse_root(node, variance, _epsilon(self.epsilon))]


@dataclass(frozen=True)
class GroupNorm(Operation):
    """x, and a gain and a bias for each index of its axis 1, or for each group of those."""

    epsilon: float = 1e-5
    groups: int | None = None  # by default each channel is one, which is an instance norm

    def lower(self, node: NodeContext) -> View:
        source = node.operand(0).floats(node.builder)
        if source.rank < 2:
            raise malformed("its input needs a batch and channels")
        channels, plane = source.shape[1], range(2, source.rank)
        groups = channels if self.groups is None else self.groups
        if groups < 1 or channels % groups:
            raise malformed(f"its {channels} channels do not make {groups} equal groups")
        source = Lines.along(node, source, plane).source
        x, count = term_of(source), math.prod(source.shape[1:]) // groups
        rest = x - self._group_sums(node, source, groups) / count
        variance = self._group_sums(node, computed_like(node, rest * rest, source), groups) / count
        shape = tuple(source.shape[axis] if axis < 2 else 1 for axis in source.order)
        root = functions.sqrt(variance + _epsilon(self.epsilon))
        factor = compute(node, 1 / root, FLOAT32, shape)
        gain, bias = (self._by_channel(node, index, source, groups) for index in (1, 2))
        return _scaled(node, rest * term_of(factor), source, gain, bias)

    def _group_sums(self, node: NodeContext, source: View, groups: int) -> Term:
        """Of each channel's plane, and then of those. Each channel is given its group's."""
        sums = reduced(node, source, range(2, source.rank), Reducer.SUM).arranged(node.builder)
        if (members := source.shape[1] // groups) > 1:
            grouped = View.of(sums.value.reshape((source.shape[0], groups, members)))
            totals = reduced(node, grouped, [2], Reducer.SUM).value.buffer
            spread = node.builder.broadcast(totals, grouped.shape).reshape(*sums.shape)
            sums = sums.holding(Value(spread, sums.value.info))
        return term_of(sums.arranged(node.builder, source.order))

    def _by_channel(self, node: NodeContext, index: int, source: View, groups: int) -> Value:
        given, channels = node.operand(index).floats(node.builder), source.shape[1]
        if given.shape not in ((channels,), (groups,)):
            raise malformed(f"its gain and bias need an entry for each of {channels} channels")
        node.mixes_rows |= node.varies(index)
        column = given.value.buffer.reshape(-1, 1)
        spread = node.builder.broadcast(column, (column.size, channels // column.size))
        shape = [channels if axis == 1 else 1 for axis in source.order]
        return bare(spread.reshape(*shape))


@dataclass(frozen=True)
class UnitNorm(Operation):
    """x. It divides each line along an axis by its length, unless that is 0."""

    axis: int = -1
    euclidean: bool = True  # otherwise the length is the sum of the magnitudes

    def lower(self, node: NodeContext) -> View:
        source = node.operand(0).floats(node.builder)
        x, axes = term_of(source), axes_of([self.axis], source.rank)
        terms = computed_like(node, x * x if self.euclidean else abs(x), source)
        total = term_of(reduced(node, terms, axes, Reducer.SUM))
        length = functions.sqrt(total) if self.euclidean else total
        return computed_like(node, where(equal(length, 0), 0, x / length), source)


def _trailing(node: NodeContext, axis: int) -> Lines:
    source = node.operand(0)
    [first] = axes_of([axis], source.rank)
    lines = Lines.last(node, source, range(first, source.rank))
    return Lines(lines.source.floats(node.builder), lines.first, lines.end)


def _axes(lines: Lines) -> Collection[int]:
    return lines.source.order[lines.first : lines.end]


def _epsilon(epsilon: float) -> float:
    if not 0 <= epsilon <= float(np.finfo(FLOAT32).max):
        raise malformed("its epsilon must be finite, and not negative")
    return float(np.float32(epsilon))


def _parameter(node: NodeContext, index: int, source: View) -> Value | None:
    """A gain or a bias, with the source's rank and order."""
    if not node.has(index):
        return None
    given = node.operand(index).floats(node.builder)
    if broadcast(source.shape, given.shape) != source.shape:
        raise malformed(f"it cannot scale or shift {list(source.shape)} by {list(given.shape)}")
    given = with_rank(given, source.rank)
    node.mixes_rows |= node.varies(index) or given.shape[0] > 1
    return given.arranged(node.builder, source.order).value


def _mean(node: NodeContext, term: Term, like: View, axes: Collection[int]) -> View:
    total = reduced(node, computed_like(node, term, like), axes, Reducer.SUM)
    return computed_like(node, term_of(total) / math.prod(like.shape[i] for i in axes), total)


def _inverse_root(node: NodeContext, variance: View, epsilon: float) -> View:
    return computed_like(node, 1 / functions.sqrt(term_of(variance) + epsilon), variance)


def _scaled(node: NodeContext, x: Term, like: View, gain: Value | None, bias: Value | None) -> View:
    x = x * term_of(gain) if gain else x
    return computed_like(node, x + term_of(bias) if bias else x, like)
