"""The steps that transformers add to the contract of steps.py.

Sequences lie end to end as the rows of one matrix, with no padding. Their `ends` are int32
[sequences], rising strictly to the number of rows. No sequence's result depends on another's.
docs/arithmetic.md gives every rounding.
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum
from typing import ClassVar

from gemmserve.kernels.buffers import Buffer
from gemmserve.kernels.steps import Reduction, Step

LARGEST_ROTATION = 128
LARGEST_HEAD = 128


@dataclass(frozen=True, eq=False, kw_only=True)
class Gather(Step):
    """The rows of float32 [entries, width] that int32 [rows] name. Stray indices are clamped."""

    table: Buffer
    indices: Buffer


@dataclass(frozen=True, eq=False, kw_only=True)
class CumulativeSum(Step):
    """int32 [N] → the sums of its first 1 to N values, which fit. This turns lengths into ends."""

    input: Buffer


@dataclass(frozen=True, eq=False, kw_only=True)
class Normalize(Step):
    """Layer norm of each row of float32 [rows, C], then times `scale` and plus `bias`."""

    input: Buffer
    epsilon: float
    scale: Buffer | None = None  # [C]
    bias: Buffer | None = None  # [C]


@dataclass(frozen=True, eq=False, kw_only=True)
class QuantizeRotated(Step):
    """float32 [rows, K] → uint8 with the zero point 128, and a float32 scale for each row.

    A row is multiplied by `balance`, and then each block of it by a Hadamard matrix, which spreads
    its outliers. If that gives a NaN or an infinity, the run raises `NotFiniteError(label)`.
    """

    written: ClassVar[tuple[str, ...]] = ("output", "scale")

    input: Buffer
    balance: Buffer  # float32 [K]
    block: int  # a power of two that divides K, up to LARGEST_ROTATION
    scale: Buffer
    label: str


@dataclass(frozen=True, eq=False, kw_only=True)
class Rotary(Step):
    """Rotary positions on float32 [rows, heads, D]: value d turns with value d + D/2."""

    input: Buffer
    angles: Buffer  # float32 [rows, D]: the D/2 cosines, then the sines
    turned: int  # this many of the heads. The others are copied


@dataclass(frozen=True, eq=False, kw_only=True)
class Attention(Step):
    """Queries, keys and values as float32 [rows, 3, heads, D] → [rows, heads, D].

    A query averages the values of its own sequence, weighted by 2 to the power of
    `query·key·scale + bias`. A result that is not finite raises `NotFiniteError(label)`.
    """

    input: Buffer  # D is at most LARGEST_HEAD
    ends: Buffer
    longest: int  # no sequence has more rows
    scale: float
    # float32 [heads, 2·R + 1], by the key's place less the query's, clamped to ±R
    bias: Buffer | None = None
    reach: int | None = None  # keys further than this from the query take no part
    label: str

    @property
    def operations(self) -> int:
        keys = self.longest if self.reach is None else min(self.longest, 2 * self.reach + 1)
        return 4 * self.output.size * min(keys, self.output.shape[0])


class Pooling(IntEnum):
    FIRST = 0
    LAST = 1
    MAX = 2  # as in MaxPool
    MEAN = 3  # the rows are added to 0 one by one, and divided by their number
    ROOT_MEAN = 4  # the same, divided by the square root of their number


@dataclass(frozen=True, eq=False, kw_only=True)
class PoolSequences(Reduction):
    """float32 [rows, C] → [sequences, C]."""

    ends: Buffer
    pooling: Pooling
    skipped: Buffer | None = None  # int32 [sequences]: leading rows to leave out, but never all
