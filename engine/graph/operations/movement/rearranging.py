"""Operations that move elements: transposing, joining, padding, and between pixels and channels."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from gemmserve.engine.compile.builder import Value, check_size
from gemmserve.engine.graph.budget import FoldBudget
from gemmserve.engine.graph.operation import Arrays, Foldable, NodeContext, Operation, present
from gemmserve.engine.graph.operations.conversions.quantizing import quantized
from gemmserve.engine.graph.operations.shared.along_axes import take
from gemmserve.engine.graph.operations.shared.axes import axes_of, whole_numbers, with_one_scale
from gemmserve.engine.graph.refusals import malformed, unsupported
from gemmserve.engine.graph.view import View, check_held
from gemmserve.engine.ops.parts import pointwise
from gemmserve.engine.tensors.dtypes import HELD_AS
from gemmserve.engine.tensors.tensor import TensorInfo, quantization_of, reshaped
from gemmserve.kernels.buffers import FLOAT32, INT32, Array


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
    return source.holding(Value(buffer, reshaped(source.value.info, buffer.shape)))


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
    return int(pointwise.saturated(np.array(fill), info.dtype))


@dataclass(frozen=True)
class _Blocks(Operation):
    """Images. Each square block of pixels stands for as many groups of channels."""

    any_type = keeps_order = keeps_values = True

    block: int
    channel_first: bool = False  # a channel's pixels lie together, and not a pixel's channels
    channels_last: bool = False

    def _moved(self, node: NodeContext, before: Sequence[str], after: Sequence[str]) -> View:
        """Each word is an axis, and its letters are its parts. y and x lie within a block."""
        source = with_one_scale(node, node.operand(0))
        if source.rank != 4 or self.block < 1:
            raise malformed("it needs an input of 4 dimensions, and a positive size of block")
        if self.channels_last:
            before, after = ([words[axis] for axis in (0, 2, 3, 1)] for words in (before, after))
        lengths = dict.fromkeys("yx", self.block)
        for word, length in zip(before, source.shape, strict=True):
            lengths[word.strip("yx")], rest = divmod(length, self.block ** (len(word) - 1))
            if rest:
                raise malformed(f"blocks of {self.block} do not fit an axis of {length}")
        stored, wanted = ("".join(words[i] for i in source.order) for words in (before, after))
        strides = [math.prod(map(lengths.__getitem__, stored.partition(p)[2])) for p in wanted]
        buffer = node.builder.gather(source.value.buffer, [lengths[p] for p in wanted], strides)
        shape = [math.prod(lengths[part] for part in after[axis]) for axis in source.order]
        return source.holding(Value(buffer.reshape(*shape), reshaped(source.value.info, shape)))

    @property
    def _deep(self) -> list[str]:
        return ["n", "cyx" if self.channel_first else "yxc", "h", "w"]


@dataclass(frozen=True)
class DepthToSpace(_Blocks):
    """x."""

    def lower(self, node: NodeContext) -> View:
        return self._moved(node, self._deep, ["n", "c", "hy", "wx"])


@dataclass(frozen=True)
class SpaceToDepth(_Blocks):
    """x."""

    def lower(self, node: NodeContext) -> View:
        return self._moved(node, ["n", "c", "hy", "wx"], self._deep)
