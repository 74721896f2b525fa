"""Pooling of NHWC images, for models. Averages of 8-bit values stay in their type."""

from __future__ import annotations

import math

import numpy as np

from gemmserve.engine.compile.builder import Builder, Value
from gemmserve.engine.compile.operator import Options
from gemmserve.engine.errors import invalid
from gemmserve.engine.ops.parts.rescale import derive_rescale
from gemmserve.engine.ops.parts.window import PaddingField, PairField, slide
from gemmserve.engine.tensors.tensor import TensorInfo, reshaped
from gemmserve.kernels.buffers import FLOAT32, Array
from gemmserve.kernels.steps import AveragePool, MaxPool, Pair, Window

_MOST_TAPS = 2**31 // 256  # whose 8-bit values int32 can sum


class Sliding(Options):
    size: PairField
    strides: PairField = (1, 1)
    dilations: PairField = (1, 1)
    pads: PaddingField = (0, 0, 0, 0)
    ceil: bool = False  # a last window may overhang, if it starts before the trailing padding

    @property
    def reach(self) -> list[int]:
        return [(n - 1) * gap + 1 for n, gap in zip(self.size, self.dilations, strict=True)]

    def over(self, image: Value) -> tuple[Window, Pair]:
        """The window, and the height and width of its result."""
        assert self.pads != "same"
        top, left, *after = self.pads
        for axis, before in enumerate((top, left)):
            length, reach = image.shape[1 + axis], self.reach[axis]
            if max(before, after[axis]) >= reach:
                raise invalid("pads", "must be smaller than the window")
            slack = before + length + after[axis] - reach
            overhang = -slack % self.strides[axis]
            if self.ceil and slack + overhang < before + length:
                after[axis] += overhang
        plane, pads = (image.shape[1], image.shape[2]), (top, left, after[0], after[1])
        return slide(plane, self.size, self.strides, self.dilations, pads, "input")

    def taps(self, axis: int, length: int, windows: int, with_padding: bool) -> Array:
        """How many of each window's taps along an axis lie on the image, or on its padding too."""
        assert self.pads != "same"
        before, after, gap = self.pads[axis], self.pads[axis + 2], self.dilations[axis]
        low, end = (-before, length + after) if with_padding else (0, length)
        starts = np.arange(windows) * self.strides[axis] - before
        first = np.maximum(-((starts - low) // gap), 0)
        last = np.minimum((end - 1 - starts) // gap, self.size[axis] - 1)
        counts: Array = np.maximum(last - first + 1, 1)
        return counts


def maximum(builder: Builder, image: Value, sliding: Sliding) -> Value:
    window, plane = sliding.over(image)
    output = builder.allocate(image.dtype, (image.shape[0], *plane, image.shape[3]))
    builder.emit(MaxPool(input=image.buffer, window=window, output=output))
    return Value(output, reshaped(image.info, output.shape))


def average(
    builder: Builder, image: Value, sliding: Sliding, with_padding: bool, target: TensorInfo | None
) -> Value:
    """`target` gives the quantization of an 8-bit result."""
    window, plane = sliding.over(image)
    builder.reserve_scales(math.prod(plane))  # a factor for each pixel
    counts = [sliding.taps(i, image.shape[1 + i], plane[i], with_padding) for i in (0, 1)]
    return _average(builder, image, window, np.outer(*counts), target)


def mean(builder: Builder, source: Value, target: TensorInfo | None) -> Value:
    """Along the middle axis of three."""
    outer, length, inner = source.shape
    image = source.reshape((outer, 1, length, inner))
    return _average(builder, image, Window((1, length)), np.full((1, 1), length), target)


def _average(
    builder: Builder, image: Value, window: Window, counts: Array, target: TensorInfo | None
) -> Value:
    output = builder.allocate(image.dtype, (image.shape[0], *counts.shape, image.shape[3]))
    source, divisors = image.info, counts.astype(FLOAT32)
    if image.dtype == FLOAT32:
        info, factor = TensorInfo(output.shape), 1 / divisors
    else:
        assert target is not None and target.scale is not None and source.scale is not None
        if counts.max() > _MOST_TAPS:
            raise invalid("input", f"cannot be averaged over more than {_MOST_TAPS} values")
        with np.errstate(over="ignore"):
            rescale = derive_rescale("float", source.scale, 1, target.scale * divisors)
        info, factor = reshaped(target, output.shape), rescale.multiplier
    builder.emit(
        AveragePool(
            input=image.buffer,
            window=window,
            factor=factor,
            input_zero_point=int(source.zero_point),
            output_zero_point=int(info.zero_point),
            output=output,
        )
    )
    return Value(output, info)
