"""Transposed convolution, as plain ones whose channels are then spread over the pixels.

With a stride of s, result `q·s + r` is the sum of `x[q - t]·w[r + t·s]` over t. So each *phase* r
is a convolution with every s-th tap, and no zeros are put between the input's pixels. Phases with
equally many taps share one convolution, which leaves at most two for each axis.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import NamedTuple

import numpy as np

from gemmserve.engine.compile.builder import Builder, Value, check_size
from gemmserve.engine.graph.operation import NodeContext, Operation
from gemmserve.engine.graph.operations.layers.convolutions import Conv
from gemmserve.engine.graph.operations.shared.along_axes import take
from gemmserve.engine.graph.operations.shared.windows import Same, WindowSpec, for_two_axes
from gemmserve.engine.graph.refusals import malformed, unsupported
from gemmserve.engine.graph.view import View, bare
from gemmserve.engine.tensors.tensor import TensorInfo, reshaped
from gemmserve.kernels.buffers import FLOAT32, Array, Buffer, Constant

_BYTES_PER_TAP = 48  # while its place is worked out


class _Phases(NamedTuple):
    """Those of one axis that have equally many taps."""

    taps: Array  # [phases, taps]: places in the kernel, of which the one past its end holds zero
    dilation: int
    pads: tuple[int, int]


@dataclass(frozen=True)
class _Axis:
    length: int  # of the input
    size: int  # of the kernel
    stride: int
    dilation: int
    kept: range  # the results that are wanted, counted from the first that the kernel touches

    @property
    def spacing(self) -> int:
        """With a stride, a dilation becomes zeros in the kernel."""
        return self.dilation if self.stride > 1 else 1

    @property
    def extent(self) -> int:
        """Of the kernel with its zeros. Every phase has at least one tap."""
        return max((self.size - 1) * self.spacing + 1, self.stride)

    @property
    def span(self) -> range:
        """The values of q that are computed. No convolution then needs a negative pad."""
        reach = (self.extent // self.stride - 1) * self.dilation // self.spacing
        first = min(self.kept.start // self.stride, reach)
        return range(first, max(-(-self.kept.stop // self.stride), self.length))

    def phases(self) -> Iterator[_Phases]:
        count, longer = divmod(self.extent, self.stride)
        dilation = self.dilation // self.spacing
        for first, end, taps in ((0, longer, count + 1), (longer, self.stride, count)):
            if first < end:
                places = np.arange(first, end)[:, None] + np.arange(taps)[::-1] * self.stride
                tap, between = np.divmod(places, self.spacing)
                pads = (taps - 1) * dilation - self.span.start, self.span.stop - self.length
                yield _Phases(np.where(between, self.size, tap.clip(0, self.size)), dilation, pads)


@dataclass(frozen=True)
class ConvTranspose(Operation):
    """x, weights, [bias]. The weights are IOHW, or OHWI with channels last. Pads cut the result."""

    any_rounding = True

    window: WindowSpec
    groups: int = 1
    extra: tuple[int, ...] = ()  # results that are added at the end of each axis
    plane: tuple[int, ...] = ()  # the result's lengths, if the pads are `Same` and they are given

    def lower(self, node: NodeContext) -> View:
        builder, source, given = node.builder, node.operand(0), node.operand(1)
        window, size = self.window, self.window.plane(given)
        if given.rank != source.rank or window.size not in ((), size):
            raise malformed(f"weights of shape {list(given.shape)} do not fit its input and window")
        image = View.of(window.as_image(builder, source), dtype=source.dtype)
        weights = self._weights(node, image.shape[3])
        down, across = self._axes(source, image, size)
        node.budget.spend((down.extent + across.extent) * _BYTES_PER_TAP)
        node.mixes_rows |= node.varies(1) or node.varies(2)
        rows = []
        for vertical in down.phases():
            parts = [self._convolve(node, image, weights, vertical, one) for one in across.phases()]
            rows.append(builder.concat([part.buffer for part in parts], 4))
        pixels = _interleaved(builder, builder.concat(rows, 3), down, across)
        result = Value(pixels, reshaped(parts[0].info, pixels.shape))
        return window.from_image(result, source.rank, FLOAT32)

    def _convolve(
        self, node: NodeContext, image: View, weights: View, down: _Phases, across: _Phases
    ) -> Value:
        """Gives [batch·height, width, groups, phases down, phases across, outputs of a group]."""
        builder, (channels, outputs, *_) = node.builder, weights.shape
        copies = len(down.taps) * len(across.taps)
        builder.reserve_scales(count := self.groups * copies * outputs)
        taps = _taps(node, _taps(node, weights, 2, down.taps), 3, across.taps).value
        shape = self.groups, channels // self.groups, outputs, *down.taps.shape, *across.taps.shape
        kernel = builder.transpose(taps.reshape(shape, 2), (0, 3, 5, 2, 4, 6, 1))
        inputs = [node.named(image, node.name(0))]
        buffer = kernel.buffer.reshape(count, *kernel.shape[4:])
        inputs.append(node.named(_repeated(weights, buffer, 1, count // outputs), node.name(1)))
        if node.has(2):
            bias = node.operand(2)
            if bias.shape != (self.groups * outputs,):
                raise malformed(f"its bias must have {self.groups * outputs} entries")
            by_group = bias.value.buffer.reshape(self.groups, 1, outputs)
            buffer = builder.broadcast(by_group, (self.groups, copies, outputs)).reshape(-1)
            inputs.append(node.named(_repeated(bias, buffer, self.groups, copies), node.name(2)))
        dilations, pads = (down.dilation, across.dilation), zip(down.pads, across.pads, strict=True)
        window = WindowSpec((), (), dilations, tuple(chain(*pads)), channels_last=True)
        conv = Conv(window, self.groups)
        result = conv.lower(replace(node, operation=conv, inputs=tuple(inputs))).value
        batch, height, width, _ = result.shape
        phases = len(down.taps), len(across.taps)
        return result.reshape((batch * height, width, self.groups, *phases, outputs))

    def _weights(self, node: NodeContext, channels: int) -> View:
        """As [inputs, outputs of a group, height, width]."""
        weights = node.operand(1)
        if self.window.channels_last:
            weights = weights.transposed([weights.rank - 1, *range(weights.rank - 1)])
        if weights.shape[0] != channels or self.groups < 1 or channels % self.groups:
            raise malformed(f"its weights and groups do not fit an input of {channels} channels")
        if not weights.is_bytes(axis=1) or np.ptp(weights.value.info.zero_point):
            weights = weights.floats(node.builder)
        value = weights.arranged(node.builder).value
        if value.rank == 3:
            value = value.reshape((*value.shape[:2], 1, value.shape[2]), value.info.axis)
        return View.of(value, dtype=FLOAT32)

    def _axes(self, source: View, image: View, size: tuple[int, ...]) -> list[_Axis]:
        count, pads = source.rank - 2, self.window.pads
        sliding = replace(self.window, pads=()).sliding(source, size)
        pair, axes = partial(for_two_axes, count), []
        for i, (length, stride) in enumerate(zip(image.shape[1:3], sliding.strides, strict=True)):
            whole = (length - 1) * stride + sliding.reach[i] + pair(self.extra)[i]
            if isinstance(pads, Same):
                wanted = pair(self.plane)[i] or length * stride
                cut = max(whole - wanted, 0)
                first = cut // 2 if pads is Same.AFTER else cut - cut // 2
                kept = range(first, first + wanted)
            else:
                kept = range(pair(pads[:count])[i], whole - pair(pads[count:])[i])
            if not kept:
                raise unsupported(f"its result would be empty, from an axis of {length}")
            axes.append(_Axis(length, sliding.size[i], stride, sliding.dilations[i], kept))
        return axes


def _taps(node: NodeContext, weights: View, axis: int, taps: Array) -> View:
    """Constants stay so, and are packed only once."""
    builder, info, whole = node.builder, weights.value.info, weights.value.buffer
    if taps.max() == weights.shape[axis]:
        slot = (*whole.shape[:axis], 1, *whole.shape[axis + 1 :])
        zeros = builder.filled(whole.dtype, slot, int(np.ravel(info.zero_point)[0]))
        whole = builder.concat([whole, zeros], axis)
    shape = (*whole.shape[:axis], taps.size, *whole.shape[axis + 1 :])
    check_size(shape)
    if isinstance(whole, Constant):
        key, load = (whole.key, whole.shape, axis, taps.tobytes()), whole.load
        taken: Buffer = Constant(whole.dtype, shape, key, lambda: load().take(taps.ravel(), axis))
    else:
        taken = take(node, View.of(bare(whole)), axis, taps.ravel()).value.buffer
    return weights.holding(Value(taken, reshaped(info, shape, info.axis)))


def _repeated(source: View, buffer: Buffer, runs: int, copies: int) -> View:
    """A buffer whose first axis has each of these runs of the source's channels several times."""
    info = source.value.info
    scale, zero_point = (
        np.tile(part.reshape(runs, -1), copies).ravel() if isinstance(part, np.ndarray) else part
        for part in (info.scale, info.zero_point)
    )
    value = Value(buffer, TensorInfo(buffer.shape, info.dtype, scale, zero_point, 0))
    return View.of(value, dtype=source.dtype)


def _interleaved(builder: Builder, phases: Buffer, down: _Axis, across: _Axis) -> Buffer:
    """From channels to pixels, of which those that are wanted are kept."""
    height, width = (len(axis.span) * axis.stride for axis in (down, across))
    pixels = builder.transpose(bare(phases), (0, 3, 1, 4, 2, 5)).buffer
    channels = phases.shape[2] * phases.shape[5]
    strides = height * width * channels, width * channels, channels, 1
    top, left = (axis.kept.start - axis.span.start * axis.stride for axis in (down, across))
    shape = pixels.size // strides[0], len(down.kept), len(across.kept), channels
    return builder.strided(pixels, shape, strides, top * strides[1] + left * channels)
