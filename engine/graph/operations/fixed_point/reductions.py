"""Averages, sums and softmax of 8-bit values, in fixed point."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from gemmserve.engine.compile.builder import Builder
from gemmserve.engine.compile.terms import Term, clamp, to_bits, to_float, where
from gemmserve.engine.graph.operation import NodeContext, Operation
from gemmserve.engine.graph.operations.fixed_point.quantization import Quantization, split
from gemmserve.engine.graph.operations.shared.along_axes import Lines, looked_up, reduce_middle
from gemmserve.engine.graph.operations.shared.axes import axes_of, whole_numbers
from gemmserve.engine.graph.operations.shared.windows import WindowSpec
from gemmserve.engine.graph.refusals import malformed, unsupported
from gemmserve.engine.graph.view import View, bare
from gemmserve.engine.ops.parts.fixed_point import away, mul32, rescaled, shift_saturating
from gemmserve.engine.ops.parts.rescale import split_multiplier
from gemmserve.engine.tensors.dtypes import is_8_bit
from gemmserve.kernels.buffers import FLOAT32, INT32, Array, Buffer
from gemmserve.kernels.reference import fixed_point as host
from gemmserve.kernels.stage import type_range
from gemmserve.kernels.steps import AveragePool, Reduce
from gemmserve.kernels.tensor_steps import Reducer

_MOST_TERMS = 2**31 // 256  # whose 8-bit values int32 can sum
# A factor this much too large sends ties away from zero. Up to so many taps it moves nothing else.
_EXCESS, _MOST_TAPS = 1 + 2.0**-22, 4096


def _sums(builder: Builder, values: Buffer) -> Buffer:
    """Along the middle axis of three."""
    outer, length, inner = values.shape
    if length >= _MOST_TERMS:
        raise unsupported(f"it sums {length} values, but they must be under {_MOST_TERMS}")
    return builder.emit(Reduce(input=values, output=builder.allocate(INT32, (outer, inner))))


@dataclass(frozen=True)
class FixedAveragePool(Operation):
    """x. It averages the raw values on the image, with ties away from zero."""

    window: WindowSpec

    def lower(self, node: NodeContext) -> View:
        builder, source = node.builder, node.operand(0)
        if not is_8_bit(source.dtype):
            raise unsupported(f"its input is {source.dtype}, but must be 8-bit")
        image = self.window.as_image(builder, source)
        sliding = self.window.sliding(source, self.window.size)
        (window, plane), (batch, height, width, channels) = sliding.over(image), image.shape
        builder.reserve_scales(math.prod(plane))
        counts = np.outer(*(sliding.taps(i, image.shape[1 + i], plane[i], False) for i in (0, 1)))
        shape = (batch, *plane, channels)
        if counts.max() <= _MOST_TAPS:
            output, factor = builder.allocate(image.dtype, shape), _EXCESS / counts
            step = AveragePool(
                input=image.buffer, window=window, factor=factor.astype(FLOAT32), output=output
            )
            builder.emit(step)
        elif counts.tolist() == [[count := height * width]] and count < _MOST_TERMS // 2:
            total = Term.of(_sums(builder, image.buffer.reshape(batch, count, channels)))
            nudged = total + where(total < 0, -(count // 2), count // 2)
            output = builder.compute(nudged / count, image.dtype).reshape(*shape)
        else:
            raise unsupported(f"a window of over {_MOST_TAPS} pixels must cover its whole input")
        return self.window.from_image(bare(output), source.rank, source.dtype)


@dataclass(frozen=True)
class FixedSum(Operation):
    """x, axes. For a mean, the count is folded into the multiplier."""

    source: Quantization
    result: Quantization
    mean: bool
    keep_axes: bool

    def lower(self, node: NodeContext) -> View:
        source = self.source.operand(node, 0)
        axes = axes_of(whole_numbers(node.constant(1, "axes")), source.rank)
        lines = Lines.along(node, source, axes)
        sums, count = _sums(node.builder, lines.value.buffer), lines.value.shape[1]
        multiplier, exponent = split(self.source.scale / self.result.scale)
        if self.mean:
            shift = min(count.bit_length() - 1, 31 + exponent)
            multiplier, exponent = (multiplier << shift) // count, exponent - shift
        steps = rescaled(Term.of(sums) - self.source.zero_point * count, multiplier, exponent)
        levels = self.result.compute(node, steps, sums.shape)
        return lines.result(levels, [1] * len(axes) * self.keep_axes, levels.dtype)


@dataclass(frozen=True)
class FixedSoftmax(Operation):
    """x, along its last axis. The result counts 256ths from its type's least value."""

    source: Quantization
    beta: float = 1.0

    def lower(self, node: NodeContext) -> View:
        builder, source = node.builder, self.source.operand(node, 0)
        if not source.rank:
            raise malformed("its input cannot be a scalar")
        node.mixes_rows |= source.rank == 1
        x = source.arranged(builder).value.buffer.reshape(-1, source.shape[-1])

        def by_row(values: Buffer, reducer: Reducer) -> Term:
            return Term.of(reduce_middle(builder, values.reshape(*x.shape, 1), reducer))

        gaps = builder.compute(by_row(x, Reducer.MAX) - Term.of(x), INT32)
        powers = looked_up(builder, self._powers(), gaps)
        total = by_row(builder.compute(away(Term.of(powers), 12), INT32), Reducer.SUM)
        # From a total of 512 on, every share rounds to 0. From 4096 on, the total would wrap.
        matters = (total > 0) & (total < 512 << 19)
        if x.shape[1] >= 4096:
            rough = builder.compute(Term.of(powers) >> 24, INT32)
            matters = matters & (by_row(rough, Reducer.SUM) < 512 << 7)
        octave = clamp((to_bits(to_float(total >> 8)) >> 23) - (127 + 11), 0, 8)
        inverse = builder.compute(where(matters, _inverse(total << 11 - octave), 0), INT32)
        shift = builder.compute(octave + 23, INT32)
        shares = away(mul32(Term.of(inverse), Term.of(powers)), Term.of(shift))
        result = Quantization(source.dtype, 1 / 256, type_range(source.dtype)[0])
        return View.of(result.compute(node, shares, x.shape).reshape(source.shape))

    def _powers(self) -> Array:
        """e to the power of each gap below a row's maximum, as a fraction of 31 bits."""
        real = min(self.beta * self.source.scale * 2**26, 2**31 - 1)
        if not real > 1:
            raise unsupported("its beta times its input's scale must be above 2^-26")
        multiplier, exponent = split_multiplier(np.array(real))
        gaps = np.arange(256)
        kept = gaps <= (31 << 26) >> int(exponent)
        powers = _exp(host.mul32(-gaps * kept << exponent, multiplier))
        return np.asarray(powers * kept, INT32)


def _exp(x: Array) -> Array:
    """gemmlowp's, of numbers up to 0 with 26 bits after the point."""
    quarter = 1 << 24
    rest = (x & quarter - 1) - quarter  # from −1/4 to 0, where a series around −1/8 serves
    t = (rest << 5) + (1 << 28)
    square = host.mul32(t, t)
    tail = host.away(host.mul32(square, square), 2) + host.mul32(square, t)
    series = t + host.away(host.mul32(tail, round(2**31 / 3)) + square, 1)
    y = _EXP_OF_EIGHTH + host.mul32(_EXP_OF_EIGHTH, series)
    for bit, factor in enumerate(_EXP_OF_QUARTERS):
        y = np.where((rest - x) & quarter << bit, host.mul32(y, factor), y)
    return np.where(x == 0, 2**31 - 1, y)


_EXP_OF_EIGHTH = 1895147668  # e^(−1/8), and below e^(−1/4), e^(−1/2), … e^(−16)
_EXP_OF_QUARTERS = (1672461947, 1302514674, 790015084, 290630308, 39332535, 720401, 242)


def _inverse(half: Term) -> Term:
    """1/x by Newton's method, as gemmlowp's. It takes x/2, of an x from 1 to 2."""
    guess = mul32(half, -round(32 / 17 * 2**29)) + round(48 / 17 * 2**29)
    for _ in range(3):
        guess = guess + (mul32(guess, 2**29 - mul32(half, guess)) << 2)
    return shift_saturating(guess, 1)
