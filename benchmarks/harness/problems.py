"""Seeded operands for a shape, and the sums that they should give."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from benchmarks.harness.shapes import Gemm, Shape
from gemmserve.kernels.buffers import Array

INPUT_SCALE = float(np.float32(0.02))
OUTPUT_SPREAD = 32  # the standard deviation of 8-bit outputs, so that few of them clamp


@dataclass(frozen=True)
class Offsets:
    """What a problem adds to the bare product. Zero points concern 8-bit problems only."""

    bias: bool = False
    input: int = 128
    weights: int = 0
    output: int = 128


@dataclass(frozen=True, eq=False)
class Problem:
    """All float32, or uint8 × int8 with a scale for each channel → uint8."""

    shape: Shape
    offsets: Offsets
    input: Array
    weights: Array
    bias: Array | None
    weight_scale: Array
    output_scale: float = 1.0

    @property
    def quantized(self) -> bool:
        return self.input.dtype.kind != "f"

    @property
    def operations(self) -> int:
        return 2 * math.prod(self.shape.output) * self.shape.depth

    @property
    def sum_scale(self) -> Array:
        return np.float32(INPUT_SCALE) * self.weight_scale

    @property
    def real_bias(self) -> Array | None:
        if self.bias is None or not self.quantized:
            return self.bias
        return self.bias.astype(np.float32) * self.sum_scale

    @cached_property
    def sums(self) -> Array:
        """With the bias, in float64, which holds the integer ones exactly."""
        x, w = self.input.astype(np.float64), self.weights.astype(np.float64)
        if self.quantized:
            x, w = x - self.offsets.input, w - self.offsets.weights
        return multiply(self.shape, x, w) + (0 if self.bias is None else self.bias)


def multiply(shape: Shape, x: Array, w: Array) -> Array:
    if isinstance(shape, Gemm):
        return np.asarray(x @ w)
    margin = (shape.pad, shape.pad)
    x = np.pad(x, ((0, 0), margin, margin, (0, 0)))
    sums, span = np.zeros(shape.output), shape.output[1] * shape.stride
    for i, j in np.ndindex(shape.kernel, shape.kernel):
        tap = x[:, i : i + span : shape.stride, j : j + span : shape.stride]
        sums += tap * w[:, 0, i, j] if shape.depthwise else tap @ w[:, :, i, j].T.copy()
    return sums


def float_problem(shape: Shape, offsets: Offsets) -> Problem:
    rng = np.random.default_rng(0)
    channels = shape.output[-1]
    x = rng.standard_normal(shape.input, np.float32)
    w = rng.standard_normal(shape.weights, np.float32)
    bias = rng.standard_normal(channels, np.float32) if offsets.bias else None
    return Problem(shape, offsets, x, w, bias, np.ones(channels, np.float32))


def quantized_problem(shape: Shape, offsets: Offsets, distribution: str) -> Problem:
    """Inputs span their range. Weights are `uniform`, or `gaussian` up to ±127 in each channel."""
    rng = np.random.default_rng(0)
    channels = shape.output[-1]
    x = rng.integers(0, 256, shape.input, np.uint8)
    if distribution == "uniform":
        w = rng.integers(-127, 128, shape.weights, np.int8)
    else:
        real = rng.standard_normal(shape.weights, np.float32)
        depth_axes = tuple(set(range(real.ndim)) - {shape.channel_axis})
        w = np.rint(127 * real / np.abs(real).max(depth_axes, keepdims=True)).astype(np.int8)
    reach = round(3000 * math.sqrt(shape.depth))  # about as large as the sums
    bias = rng.integers(-reach, reach, channels, np.int32) if offsets.bias else None
    scale = rng.uniform(0.009, 0.011, channels).astype(np.float32)
    problem = Problem(shape, offsets, x, w, bias, scale)
    magnitude = np.sqrt(np.mean(np.square(problem.sums * problem.sum_scale)))
    return replace(problem, output_scale=float(np.float32(magnitude / OUTPUT_SPREAD)))
