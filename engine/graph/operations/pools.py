"""Pooling, and means along any axes."""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import dataclass, replace

from gemmserve.engine.graph.operation import Call, Operation
from gemmserve.engine.graph.operations.axes import axes_of, whole_numbers
from gemmserve.engine.graph.operations.windows import Window
from gemmserve.engine.graph.refusals import malformed
from gemmserve.engine.graph.view import View
from gemmserve.engine.ops.parts import pool
from gemmserve.engine.tensors.dtypes import is_8_bit


@dataclass(frozen=True)
class MaxPool(Operation):
    """x."""

    keeps_order = keeps_values = True

    window: Window

    def lower(self, call: Call) -> View:
        source, window = call.operand(0), self.window
        if not source.is_bytes() and not (is_8_bit(source.dtype) and source.axis is None):
            source = source.floats(call.builder)
        image = window.as_image(call.builder, source)
        sliding = window.sliding(source, window.size)
        output = pool.maximum(call.builder, image, sliding)
        return window.from_image(output, source.rank, source.dtype)


@dataclass(frozen=True)
class GlobalMaxPool(Operation):
    """x."""

    keeps_values = True

    channels_last: bool = False

    def lower(self, call: Call) -> View:
        window = Window(channels_last=self.channels_last)
        return MaxPool(replace(window, size=window.plane(call.operand(0)))).lower(call)


@dataclass(frozen=True)
class GlobalAveragePool(Operation):
    """x."""

    channels_last: bool = False

    def lower(self, call: Call) -> View:
        if (rank := call.operand(0).rank) < 3:
            raise malformed("its input needs a batch, channels and at least one more axis")
        return _mean(call, range(1, rank - 1) if self.channels_last else range(2, rank), keep=True)


@dataclass(frozen=True)
class AveragePool(Operation):
    """x."""

    window: Window
    counts_padding: bool = False

    def lower(self, call: Call) -> View:
        source, window = _summable(call), self.window
        image, sliding = window.as_image(call.builder, source), window.sliding(source, window.size)
        output = pool.average(call.builder, image, sliding, self.counts_padding, call.target)
        return window.from_image(output, source.rank, source.dtype)


@dataclass(frozen=True)
class Mean(Operation):
    """x, [axes]."""

    keep_axes: bool = True
    all_by_default: bool = True  # with no axes; otherwise it then does nothing

    def lower(self, call: Call) -> View:
        source = call.operand(0)
        axes = axes_of(whole_numbers(call.constant(1, "axes")), source.rank)
        if not source.rank or not (axes or self.all_by_default):
            return source
        return _mean(call, axes or range(source.rank), self.keep_axes)


def _summable(call: Call) -> View:
    source, target = call.operand(0), call.target
    in_integers = source.is_bytes() and target and target.dtype == source.value.dtype
    return source if in_integers else source.floats(call.builder)


def _mean(call: Call, axes: Collection[int], keep: bool) -> View:
    source = _summable(call)
    call.mixes_rows |= 0 in axes
    # The axes to sum must lie together.
    first = min(source.order.index(axis) for axis in axes)
    kept = [axis for axis in source.order if axis not in axes]
    source = source.arranged(call.builder, (*kept[:first], *sorted(axes), *kept[first:]))
    shape, end = source.value.shape, first + len(axes)
    lengths = [math.prod(part) for part in (shape[:first], shape[first:end], shape[end:])]
    output = pool.mean(call.builder, source.value.reshape(lengths), call.target)
    if keep:
        return source.holding(output.reshape((*shape[:first], *[1] * len(axes), *shape[end:])))
    order = tuple(sorted(kept).index(axis) for axis in kept)
    return View(output.reshape(shape[:first] + shape[end:]), order, source.dtype)
