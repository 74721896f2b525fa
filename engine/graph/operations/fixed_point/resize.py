"""Resizing NHWC images as LiteRT does, which finds its pixels in float32 or in 1024ths."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from gemmserve.engine.compile.builder import Builder
from gemmserve.engine.compile.terms import Term, to_float, to_int
from gemmserve.engine.graph.operation import NodeContext, Operation
from gemmserve.engine.graph.operations.shared.along_axes import gather_middle
from gemmserve.engine.graph.operations.shared.axes import whole_numbers
from gemmserve.engine.graph.refusals import malformed, unsupported
from gemmserve.engine.graph.view import View, bare
from gemmserve.engine.ops.parts.fixed_point import away
from gemmserve.engine.ops.parts.rescale import round_away
from gemmserve.kernels.buffers import FLOAT32, INT8, INT32, UINT8, Array, Buffer, Constant

_LONGEST = 1 << 16  # side, in pixels
_LONGEST_SPREAD = 1 << 16  # row whose weights are repeated for each channel, to fill vectors


@dataclass(frozen=True)
class FixedResize(Operation):
    """An image, and its new height and width. Bilinear int8 is in integers, and all else floats."""

    bilinear: bool
    align_corners: bool = False
    half_pixel: bool = False

    def lower(self, node: NodeContext) -> View:
        builder, size = node.builder, whole_numbers(node.constant(1, "size"))
        source = node.operand(0).arranged(builder).literal(builder)
        if source.rank != 4 or len(size) != 2 or source.dtype not in (FLOAT32, UINT8, INT8):
            raise malformed("it needs an image of four axes, and a height and a width")
        image = source.value.buffer
        if min(size) < 1 or max(*size, *image.shape[1:3]) > _LONGEST:
            raise unsupported(f"heights and widths must be from 1 to {_LONGEST}")
        node.budget.spend(16 * sum(size))
        axes = list(zip(image.shape[1:3], size, strict=True))
        if self.bilinear:
            between = self._between_1024ths if image.dtype == INT8 else self._between
            output = _blended(builder, image, *(between(*axis) for axis in axes))
        else:
            rows, columns = (self._nearest(*axis) for axis in axes)
            output = _picked(builder, _picked(builder, image, 2, columns), 1, rows)
        return View.of(bare(output))

    def _spans(self, length: int, count: int) -> tuple[int, int]:
        """The lengths of the input and the result that match."""
        return (length - 1, count - 1) if self.align_corners and count > 1 else (length, count)

    def _places(self, length: int, count: int) -> Array:
        old, new = np.array(self._spans(length, count), FLOAT32)
        return np.asarray((np.arange(count, dtype=FLOAT32) + 0.5 * self.half_pixel) * (old / new))

    def _nearest(self, length: int, count: int) -> Array:
        places = self._places(length, count)
        return np.minimum(round_away(places) if self.align_corners else places, length - 1)

    def _between(self, length: int, count: int) -> _Taps:
        places = self._places(length, count) - 0.5 * self.half_pixel
        before = np.maximum(np.floor(places), 0)
        return _Taps(length, before, np.ceil(places), places - before)

    def _between_1024ths(self, length: int, count: int) -> _Taps:
        old, new = self._spans(length, count)
        step = (1024 * old + new // 2) // new
        places = np.arange(count) * step + (step // 2 - 512) * self.half_pixel
        before = np.maximum(places >> 10, 0)
        return _Taps(length, before, places + 1023 >> 10, places - 1024 * before)


class _Taps:
    """The pixels on either side of each place along an axis, and the share of the second."""

    def __init__(self, length: int, before: Array, after: Array, share: Array) -> None:
        if before[-1] >= length:
            raise unsupported(f"from {length} to {len(before)} pixels, LiteRT reads past its input")
        self.before, self.after, self.share = before, np.minimum(after, length - 1), share


def _picked(builder: Builder, image: Buffer, axis: int, pixels: Array) -> Buffer:
    indices, shape = pixels.astype(INT32), image.shape
    if np.array_equal(indices, np.arange(shape[axis])):
        return image
    table = image.reshape(math.prod(shape[:axis]), shape[axis], -1)
    picked = gather_middle(builder, table, Constant.of(indices[None]))
    return picked.reshape(*shape[:axis], len(indices), *shape[axis + 1 :])


def _blended(builder: Builder, image: Buffer, y: _Taps, x: _Taps) -> Buffer:
    """Results between the same two rows are a band. Those rows broadcast over it, uncopied."""
    dtype, (batch, height, _, channels) = image.dtype, image.shape
    if dtype != FLOAT32 and not (y.share.any() or x.share.any()):
        return _picked(builder, _picked(builder, image, 2, x.before), 1, y.before)
    below = np.minimum(y.before + 1, height - 1)  # with no share, any row of integers will do
    pairs = np.stack([y.before, np.where((y.share == 0) & (dtype != FLOAT32), below, y.after)])
    rows, starts, bands = np.unique(pairs, return_index=True, return_inverse=True, axis=1)
    places = np.arange(len(y.share)) - starts[bands]
    down = np.zeros((len(starts), places.max() + 1, 1, 1), y.share.dtype)
    down[bands, places, 0, 0] = y.share
    width = len(x.share)
    across = x.share[:, None].repeat(channels if width * channels <= _LONGEST_SPREAD else 1, 1)
    upper, lower = (_picked(builder, image, 1, row) for row in rows)
    corners = [
        _picked(builder, row, 2, columns).reshape(batch, -1, 1, width, channels)
        for columns in (x.before, x.after)
        for row in (upper, lower)
    ]
    if dtype == INT8:
        result = away(_in_1024ths(builder, corners, down, across, 0), 20)
    elif dtype == UINT8 and not any((one * 128 % 1).any() for one in (down, across)):
        # No float32 would be rounded, so integers give the same.
        down, across = (np.asarray(one * 1024, INT32) for one in (down, across))
        result = _in_1024ths(builder, corners, down, across, 1 << 19) >> 20
    else:
        total = _in_floats(corners, down, across)
        result = to_int(total + 0.5) if dtype == UINT8 else total
    banded = builder.compute(result, dtype, (batch, *down.shape[:2], width, channels))
    rows_kept = bands * down.shape[1] + places
    return _picked(builder, banded.reshape(batch, -1, width, channels), 1, rows_kept)


def _in_1024ths(
    builder: Builder, corners: list[Buffer], down: Array, across: Array, offset: int
) -> Term:
    """Exact sums can be made across first, once for a whole band."""
    upper, lower = (
        (Term.of(left) << 10) + (Term.of(right) - Term.of(left)) * Term.of(across)
        for left, right in zip(corners[:2], corners[2:], strict=True)
    )
    start, rise = (builder.compute(one, INT32) for one in ((upper << 10) + offset, lower - upper))
    return Term.of(start) + Term.of(rise) * Term.of(down)


def _in_floats(corners: list[Buffer], down: Array, across: Array) -> Term:
    upper_left, lower_left, upper_right, lower_right = (to_float(Term.of(one)) for one in corners)
    upper, lower, left, right = map(Term.of, (1 - down, down, 1 - across, across))
    total = upper_left * upper * left + lower_left * lower * left
    return total + upper_right * upper * right + lower_right * lower * right
