"""Moves between the pixels of an image and its channels."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from gemmserve.engine.graph.operation import NodeContext, Operation
from gemmserve.engine.graph.operations.shared.axes import with_one_scale
from gemmserve.engine.graph.refusals import malformed
from gemmserve.engine.graph.view import View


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
        buffer = node.builder.strided(source.value.buffer, [lengths[p] for p in wanted], strides)
        shape = [math.prod(lengths[part] for part in after[axis]) for axis in source.order]
        return source.moved(buffer.reshape(*shape))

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
