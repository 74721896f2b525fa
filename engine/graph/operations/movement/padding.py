"""Padding with a constant, or with elements of the tensor itself."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import numpy as np

from gemmserve.engine.compile.builder import check_size
from gemmserve.engine.graph.operation import NodeContext, Operation
from gemmserve.engine.graph.operations.shared.along_axes import take
from gemmserve.engine.graph.operations.shared.axes import axes_of, whole_numbers, with_one_scale
from gemmserve.engine.graph.refusals import malformed, unsupported
from gemmserve.engine.graph.view import View, check_held
from gemmserve.engine.ops.parts.rescale import saturated
from gemmserve.engine.tensors.dtypes import HELD_AS
from gemmserve.kernels.buffers import FLOAT32, INT32, Array


@dataclass(frozen=True)
class Pad(Operation):
    """x, pads, [value], [axes]. All pads before come first. Negative ones cut."""

    any_type = keeps_values = True

    mode: Literal["constant", "edge", "reflect", "symmetric", "wrap"] = "constant"  # as in NumPy

    def lower(self, node: NodeContext) -> View:
        source = node.operand(0)
        fill = node.number(2, "value", 0.0) if self.mode == "constant" else 0.0
        axes = axes_of(whole_numbers(node.constant(3, "axes")), source.rank) or range(source.rank)
        pads = whole_numbers(node.constant(1, "pads"))
        if len(pads) != 2 * len(axes):
            raise malformed(f"it needs {2 * len(axes)} pads")
        source = with_one_scale(node, source.literal(node.builder) if fill else source)
        for axis, before, after in zip(axes, pads, pads[len(axes) :], strict=False):
            if (length := source.shape[axis]) + before + after < 1:
                raise unsupported(f"its result would be empty, from an axis of {length}")
            if (before or after) and self.mode == "constant":
                source = _bordered(node, source, axis, before, after, held_number(fill, source))
            elif before or after:
                source = take(node, source, axis, self._indices(node, length, before, after))
        return source

    def _indices(self, node: NodeContext, length: int, before: int, after: int) -> Array:
        """It cuts first, and repeats what is left."""
        kept, added = (
            range(max(-before, 0), length + min(after, 0)),
            (max(before, 0), max(after, 0)),
        )
        if not kept:
            raise malformed(f"its pads leave nothing to repeat, of an axis of {length}")
        check_size([len(kept) + sum(added)])
        node.budget.spend((len(kept) + sum(added)) * INT32.itemsize)
        return np.pad(np.arange(kept.start, kept.stop, dtype=INT32), added, self.mode)


def _bordered(
    node: NodeContext, source: View, axis: int, before: int, after: int, fill: float
) -> View:
    node.mixes_rows |= axis == 0
    builder, place, shape = node.builder, source.order.index(axis), source.value.shape
    first, last = (
        [builder.filled(source.value.dtype, (*shape[:place], n, *shape[place + 1 :]), fill)]
        if n > 0
        else []
        for n in (before, after)
    )
    buffer = builder.concat([*first, source.value.buffer, *last], place)
    if min(before, after) < 0:
        kept = range(max(-before, 0), buffer.shape[place] + min(after, 0))
        buffer = builder.cut(buffer, place, kept)
    return source.moved(buffer)


@np.errstate(all="ignore")
def held_number(fill: float, source: View) -> float:
    """A value to fill with, as the source holds it. Of a dequantized source it must be 0."""
    info = source.value.info
    if source.dequantized:
        return int(info.zero_point)
    if info.dtype == FLOAT32:
        return float(np.float32(fill))
    if source.dtype in HELD_AS:
        check_held(np.array(fill), source.dtype)
    return int(saturated(np.array(fill), info.dtype))
