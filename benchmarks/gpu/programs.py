"""The work that is timed, as steps on seeded random data."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from gemmserve.kernels import steps
from gemmserve.kernels.buffers import FLOAT32, INT8, INT32, UINT8, Buffer, Constant, DType, Shape
from gemmserve.kernels.program import Program
from gemmserve.kernels.stage import (
    FloatStage,
    IntegerStage,
    OutputStage,
    QuantizedSum,
    Rescale,
    Residual,
    Rule,
    type_range,
)
from tests.reference.fixed_point import rescale_by

_DEVIATION = 74  # of uniform bytes


@cache
def random(dtype: DType, shape: Shape, seed: int = 0) -> Constant:
    rng = np.random.default_rng([seed, *shape])
    if dtype == FLOAT32:
        array = rng.random(shape, FLOAT32) - np.float32(0.5)
    else:
        array = np.frombuffer(rng.bytes(math.prod(shape)), dtype).reshape(shape)
    return Constant(dtype, shape, (dtype, shape, seed), lambda: array)


def _rescale(rule: Rule, channels: int, depth: int, gain: float) -> Rescale:
    """Per channel, and such that results are about `gain` times the size of the input."""
    factors = np.linspace(0.9, 1.1, channels) * gain / (_DEVIATION * math.sqrt(depth))
    return rescale_by(rule, factors.astype(FLOAT32))


def _stage(output: DType, channels: int, depth: int, rule: Rule, gain: float = 0.5) -> OutputStage:
    if output == FLOAT32:
        return FloatStage()
    low, high = type_range(output)
    if output == INT32:
        return IntegerStage(low=low, high=high)
    bias = Constant.of(np.arange(channels, dtype=INT32))
    return IntegerStage(
        bias=bias, rescale=_rescale(rule, channels, depth, gain), low=low, high=high
    )


@dataclass(frozen=True)
class Gemm:
    rows: int
    depth: int
    columns: int
    output: DType = INT8
    copies: int = 1  # of the weights, taken in turn so that no cache can hold them

    def __str__(self) -> str:
        cold = ", from memory" if self.copies > 1 else ""
        return f"{self.rows}×{self.depth}×{self.columns} to {self.output}{cold}"

    def step(self, turn: int = 0) -> steps.Gemm:
        dtype = FLOAT32 if self.output == FLOAT32 else INT8
        return steps.Gemm(
            input=random(dtype, (1, self.rows, self.depth), seed=99),
            weights=random(dtype, (1, self.columns, self.depth), turn % self.copies),
            transposed=True,
            stage=_stage(self.output, self.columns, self.depth, Rule.DOUBLE),
            output=Buffer(self.output, (1, self.rows, self.columns)),
        )


@dataclass(frozen=True)
class Conv:
    """3×3, with as many channels out as in."""

    images: int
    side: int
    channels: int

    def __str__(self) -> str:
        return f"3×3 on {self.images}×{self.side}×{self.side}×{self.channels}"

    def step(self, turn: int = 0) -> steps.Conv:
        image = random(INT8, (self.images, self.side, self.side, self.channels))
        return replace(_conv(image, self.channels, 3, 1, INT8), input_zero_point=3)


def _conv(x: Buffer, filters: int, size: int, stride: int, output: DType = UINT8) -> steps.Conv:
    images, side, _, channels = x.shape
    side = (side - 1) // stride + 1
    return steps.Conv(
        input=x,
        weights=random(INT8, (filters, size, size, channels)),
        window=steps.Window((size, size), (stride, stride), padding=(size // 2, size // 2)),
        stage=_stage(output, filters, size * size * channels, Rule.FLOAT, gain=1.6),
        output=Buffer(output, (images, side, side, filters)),
    )


def resnet50(images: int) -> Program:
    """From float32 NCHW images to float32 logits, in the steps of a quantized ONNX model."""
    chain: list[steps.Step] = []

    def then(step: steps.Step) -> Buffer:
        chain.append(step)
        return step.output

    pixels, plane = Buffer(FLOAT32, (1, 1, images * 3 * 224 * 224)), 224 * 224
    levels = steps.Levels(
        zero_point=np.array([128], INT32), low=np.array([0], INT32), high=np.array([255], INT32)
    )
    scale, x = np.array([1 / 256], FLOAT32), Buffer(UINT8, pixels.shape)
    then(steps.Quantize(input=pixels, scale=scale, levels=levels, label="input", output=x))
    nhwc = Buffer(UINT8, (images, plane, 3))
    x = then(steps.Copy(input=x, strides=(3 * plane, 1, plane), output=nhwc))
    x = then(replace(_conv(x.reshape(images, 224, 224, 3), 64, 7, 2), input_zero_point=128))
    window = steps.Window((3, 3), (2, 2), padding=(1, 1))
    x = then(steps.MaxPool(input=x, window=window, output=Buffer(UINT8, (images, 56, 56, 64))))
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            stride = 2 if block == 0 and width > 64 else 1
            shortcut = x if block else then(_conv(x, 4 * width, 1, stride))
            narrow = then(_conv(x, width, 1, 1))
            last = _conv(then(_conv(narrow, width, 3, stride)), 4 * width, 1, 1)
            residual = Residual(shortcut, QuantizedSum(0.5, 0.625, -0.25, 0, 255), False)
            x = then(replace(last, stage=replace(last.stage, residual=residual)))
    factor, pooled = np.full((1, 1), 1 / 49, FLOAT32), Buffer(UINT8, (images, 1, 1, 2048))
    x = then(steps.AveragePool(input=x, window=steps.Window((7, 7)), factor=factor, output=pooled))
    classifier = steps.Gemm(
        input=x.reshape(1, images, 2048),
        weights=random(INT8, (1, 2048, 1000)),
        stage=FloatStage(scale=np.full(1000, 1e-4, FLOAT32)),
        output=Buffer(FLOAT32, (1, images, 1000)),
    )
    return Program((pixels,), (then(classifier),), tuple(chain))
