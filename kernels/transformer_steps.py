"""The steps that transformers add to the contract of steps.py.

Sequences lie end to end as the rows of one matrix, with no padding. Their `ends` are int32
[sequences], rising strictly to the number of rows. No sequence's result depends on another's.
docs/arithmetic.md gives every rounding.

Float16 only saves memory. It is computed on as float32, keeps its subnormals, and may hold any NaN.
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum
from typing import ClassVar

from gemmserve.kernels.buffers import Buffer
from gemmserve.kernels.steps import Reduction, Step

LARGEST_ROTATION = 128
LARGEST_HEAD = 128
LONGEST_SEQUENCE = 32_768


@dataclass(frozen=True, eq=False, kw_only=True)
class Normalize(Step):
    """Layer norm of each row of float32 [rows, C], then times `scale` and plus `bias`."""

    input: Buffer
    epsilon: float
    scale: Buffer | None = None  # [C]
    bias: Buffer | None = None  # [C]


@dataclass(frozen=True, eq=False, kw_only=True)
class Rotation(Step):
    """Rows [rows, K] → uint8 with the zero point 128, and a float32 scale for each row.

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
class QuantizeRotated(Rotation):
    """The input is float32 or float16, and may be activated first."""

    gelu: bool = False  # a short form of it, whose error is well below a level
    gate: Buffer | None = None  # like the input, and multiplies its GELU


@dataclass(frozen=True, eq=False, kw_only=True)
class QuantizeNormalized(Rotation):
    """`Normalize` and then `QuantizeRotated` in one pass, with the results of both."""

    written: ClassVar[tuple[str, ...]] = ("output", "scale", "normalized")

    epsilon: float
    gain: Buffer | None = None  # the `scale` of Normalize
    bias: Buffer | None = None
    normalized: Buffer


@dataclass(frozen=True, eq=False, kw_only=True)
class Rotary(Step):
    """Rotary positions on float32 or float16 [rows, heads, D]: value d turns with value d + D/2."""

    input: Buffer
    angles: Buffer  # float32 [rows, D]: the D/2 cosines, then the sines
    turned: int  # this many of the heads. The others are copied


@dataclass(frozen=True, eq=False, kw_only=True)
class Attention(Step):
    """Queries, keys and values as [rows, 3, heads, D] → [rows, heads, D].

    A query averages the values of its own sequence, weighted by 2 to the power of
    `query·key·scale + bias`.
    """

    input: Buffer  # D is at most LARGEST_HEAD
    ends: Buffer
    longest: int  # no sequence has more rows. At most LONGEST_SEQUENCE
    scale: float  # above 0, and at most 2^10
    # Finite float32 [heads, 2·R + 1], by the key's place less the query's, clamped to ±R
    bias: Buffer | None = None
    reach: int | None = None  # keys further than this from the query take no part
    label: str

    @property
    def operations(self) -> int:
        keys = self.longest if self.reach is None else min(self.longest, 2 * self.reach + 1)
        return 4 * self.output.size * min(keys, self.output.shape[0])


@dataclass(frozen=True, eq=False, kw_only=True)
class FloatAttention(Attention):
    """In float32. A result that is not finite raises `NotFiniteError(label)`."""

    mask: Buffer | None = None  # float32 [rows]: a key's own term, added to its scores last


@dataclass(frozen=True, eq=False, kw_only=True)
class IntegerAttention(Attention):
    """From float16 to float16, with both products in integers, which are exact in any order.

    Queries, keys and values are quantized to 8 bits, and weights to 15. An input that is not finite
    raises `NotFiniteError(label)`.
    """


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
