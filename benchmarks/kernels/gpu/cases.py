"""The work that is timed, as steps on seeded random data."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np

from gemmserve.kernels import steps
from gemmserve.kernels.buffers import FLOAT32, INT8, INT32, Array, Buffer, Constant, DType, Shape
from gemmserve.kernels.reference.fixed_point import rescale_by
from gemmserve.kernels.stage import FloatStage, IntegerStage, OutputStage, Rule, type_range

_DEVIATION = 74  # of uniform bytes


def array_of(operand: Buffer) -> Array:
    assert isinstance(operand, Constant)
    return operand.load()


@cache
def random(dtype: DType, shape: Shape, seed: int = 0) -> Constant:
    rng = np.random.default_rng([seed, *shape])
    if dtype == FLOAT32:
        array = rng.random(shape, FLOAT32) - np.float32(0.5)
    else:
        array = np.frombuffer(rng.bytes(math.prod(shape)), dtype).reshape(shape)
    return Constant(dtype, shape, (dtype, shape, seed), lambda: array)


class Pace(NamedTuple):
    """A round is `repeats` launches back to back. Then the GPU idles for `rest` times as long."""

    repeats: int
    rounds: int
    rest: float


# A GPU that never rests reaches its power limit within a tenth of a second, and slows down.
BURSTS, SUSTAINED = Pace(20, 9, 6), Pace(20, 40, 0)


def multipliers(channels: int, depth: int) -> Array:
    """Such that results are about half the size of the input."""
    return (np.linspace(0.45, 0.55, channels) / (_DEVIATION * math.sqrt(depth))).astype(FLOAT32)


def _stage(output: DType, channels: int, depth: int) -> OutputStage:
    if output == FLOAT32:
        return FloatStage()
    low, high = type_range(output)
    if output == INT32:
        return IntegerStage(low=low, high=high)
    bias = Constant.of(np.arange(channels, dtype=INT32))
    rescale = rescale_by(Rule.DOUBLE, multipliers(channels, depth))
    return IntegerStage(bias=bias, rescale=rescale, low=low, high=high)


@dataclass(frozen=True)
class Gemm:
    rows: int
    depth: int
    columns: int
    output: DType = INT8
    copies: int = 1  # of the weights, taken in turn so that no cache can hold them
    pace: Pace = BURSTS

    def __str__(self) -> str:
        note = ", from memory" * (self.copies > 1) + ", sustained" * (self.pace == SUSTAINED)
        return f"{self.rows}×{self.depth}×{self.columns} to {self.output}{note}"

    def step(self, turn: int = 0) -> steps.Gemm:
        dtype = FLOAT32 if self.output == FLOAT32 else INT8
        return steps.Gemm(
            input=random(dtype, (1, self.rows, self.depth), seed=99),
            weights=random(dtype, (1, self.columns, self.depth), turn % self.copies),
            transposed=True,
            stage=_stage(self.output, self.columns, self.depth),
            output=Buffer(self.output, (1, self.rows, self.columns)),
        )


@dataclass(frozen=True)
class Conv:
    """3×3, with as many channels out as in."""

    images: int
    side: int
    channels: int
    pace: Pace = BURSTS

    def __str__(self) -> str:
        return f"3×3 on {self.images}×{self.side}×{self.side}×{self.channels} to int8"

    def step(self, turn: int = 0) -> steps.Conv:
        shape = (self.images, self.side, self.side, self.channels)
        return steps.Conv(
            input=random(INT8, shape),
            weights=random(INT8, (self.channels, 3, 3, self.channels)),
            input_zero_point=3,
            window=steps.Window((3, 3), padding=(1, 1)),
            stage=_stage(INT8, self.channels, 9 * self.channels),
            output=Buffer(INT8, shape),
        )


CASES: tuple[Gemm | Conv, ...] = (
    *(Gemm(size, size, size, output) for output in (INT8, INT32) for size in (4096, 8192)),
    Gemm(1024, 1024, 1024),
    Gemm(128, 768, 3072),
    Gemm(32, 4096, 4096),
    Gemm(32, 4096, 4096, copies=10),
    Gemm(1000, 3000, 5000),
    Gemm(1, 8192, 8192, copies=4),
    Conv(64, 56, 64),
    Conv(64, 14, 256),
    *(Gemm(size, size, size, FLOAT32) for size in (1024, 4096)),
    *(Gemm(*shape, FLOAT32) for shape in ((1, 512, 1000), (1, 4096, 4096), (16, 4096, 4096))),
    Gemm(8192, 8192, 8192, pace=SUSTAINED),
)
