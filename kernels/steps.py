"""The steps that programs are made of: the contract between the engine and a backend.

tensor_steps.py and transformer_steps.py have the rest of them.

Steps arrive validated. Every dimension is at least 1, an integer sum of products fits int32, and no
output shares memory with an input, except that `plan_arena` may put one over its residual. Buffers
are read on every run; NumPy arrays are parameters that were derived on the host. A Python float in
a step is exact in float32.

Float32 keeps its subnormals. A step that computes gives every NaN as the bits 7FC00000; one that
only moves or picks values keeps their bits.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, ClassVar

from gemmserve.kernels.buffers import Array, Buffer
from gemmserve.kernels.stage import OutputStage, QuantizedSum, Rescale

Pair = tuple[int, int]  # height, width


@dataclass(frozen=True, eq=False, kw_only=True)
class Step:
    written: ClassVar[tuple[str, ...]] = ("output",)

    output: Buffer

    @property
    def writes(self) -> list[Buffer]:
        return [getattr(self, name) for name in self.written]

    @property
    def reads(self) -> list[Buffer]:
        parts = [part for name, part in vars(self).items() if name not in self.written]
        return list(leaves(tuple(parts), Buffer))

    @property
    def operations(self) -> int:
        """Arithmetic operations, with a multiply-add counted as two."""
        return self.output.size


def leaves(value: object, kind: type) -> Iterator[Any]:
    """Every instance of `kind` in a step or a part of one."""
    waiting = [value]
    while waiting:
        if isinstance(part := waiting.pop(), kind):
            yield part
        elif isinstance(part, tuple):
            waiting += reversed(part)
        elif hasattr(part, "__dataclass_fields__") and not isinstance(part, Buffer):
            waiting += reversed(vars(part).values())


# ---------------------------------------------------------------------------------- products


@dataclass(frozen=True, eq=False, kw_only=True)
class Product(Step):
    """Sums of `(input - input_zero_point)·(weights - weight_zero_point)`, then the output stage.

    Both operands are float32, or each is uint8 or int8. Constant weights are packed once, through
    the weight cache; others are packed as part of every run.

    A float32 sum starts at 0 and takes one `fma` for each term, in ascending depth: for `Conv`, in
    the order of a filter's elements. A sum that ends as zero is +0, so padding the depth is free.
    """

    input: Buffer
    weights: Buffer
    input_zero_point: int = 0
    weight_zero_point: Array | None = None  # int32 [N]; None means all zero
    stage: OutputStage


@dataclass(frozen=True, eq=False, kw_only=True)
class Gemm(Product):
    """input [G, M, K] × weights [W, K, N] → [G, M, N]. Matrix g uses `weights[g % W]`."""

    transposed: bool = False  # the weights are [W, N, K]
    row_zero_point: Buffer | None = None  # int32 [G·M], in place of input_zero_point

    @property
    def operations(self) -> int:
        return 2 * self.output.size * self.input.shape[-1]


@dataclass(frozen=True)
class Window:
    """Where a sliding window reads. Taps outside the image are padding."""

    size: Pair
    strides: Pair = (1, 1)
    dilations: Pair = (1, 1)
    padding: Pair = (0, 0)  # above and to the left; the output's shape implies the rest


@dataclass(frozen=True, eq=False, kw_only=True)
class Conv(Product):
    """input NHWC, weights [O, H, W, C / groups] → NHWC. Padding holds the input's zero point."""

    window: Window
    groups: int = 1

    @property
    def operations(self) -> int:
        return 2 * self.output.size * math.prod(self.weights.shape[1:])


# ---------------------------------------------------------------------------------- movement


@dataclass(frozen=True, eq=False, kw_only=True)
class Copy(Step):
    """`output[i, j, …] = input.flat[start + i·strides[0] + j·strides[1] + …]`, of rank 1 to 8.

    This transposes, slices and, with a stride of 0, broadcasts. Neighbouring axes arrive merged.
    """

    input: Buffer
    strides: tuple[int, ...]
    start: int = 0


@dataclass(frozen=True, eq=False, kw_only=True)
class Concat(Step):
    """Inputs [rows, width of each] side by side → [rows, total width]."""

    inputs: tuple[Buffer, ...]
    # An input without a table has the output's type. One with a table is 8-bit, as the output
    # then is, and each of its bit patterns indexes the 256 entries.
    tables: tuple[Array | None, ...]


@dataclass(frozen=True, eq=False, kw_only=True)
class Lookup(Step):
    """`output = table[bit pattern of input]`. Both are 8-bit, or both int16."""

    input: Buffer
    table: Array


# ---------------------------------------------------------------------------------- conversion


@dataclass(frozen=True, eq=False, kw_only=True)
class Levels:
    """A channel's result is `clamp(value + zero_point, low, high)`. Each field is int32 [C]."""

    zero_point: Array
    low: Array
    high: Array


@dataclass(frozen=True, eq=False, kw_only=True)
class Quantize(Step):
    """float32 [outer, C, inner] → any integer type: `f32(x / scale)` to the nearest integer.

    Infinities clamp. A NaN makes the run raise `NotFiniteError(label)`; with an empty label, it
    counts as minus infinity.
    """

    input: Buffer
    scale: Array  # float32 [C]
    levels: Levels
    ties_away: bool = False  # otherwise to even
    label: str


@dataclass(frozen=True, eq=False, kw_only=True)
class QuantizeRows(Step):
    """float32 [rows, K] → symmetric int8, and a float32 scale for each row.

    `scale = f32(max|row| / 127)`, or 1 if that is zero or subnormal, and `f32(x / scale)` rounds
    to even. A NaN or an infinity makes the run raise `NotFiniteError(label)`.
    """

    written: ClassVar[tuple[str, ...]] = ("output", "scale")

    input: Buffer
    scale: Buffer
    label: str


@dataclass(frozen=True, eq=False, kw_only=True)
class FromIntegers(Step):
    """Starts from `sat32(q - input_zero_point + bias)` of any integer type, [outer, C, inner]."""

    input: Buffer
    input_zero_point: Array  # int32 [C]
    bias: Buffer | None = None  # int32 [B]; element i of the flat input takes bias[i % B]


@dataclass(frozen=True, eq=False, kw_only=True)
class Dequantize(FromIntegers):
    """→ float32: `f32(f32(x)·scale)`."""

    scale: Array  # float32 [C]


@dataclass(frozen=True, eq=False, kw_only=True)
class Requantize(FromIntegers):
    """→ any integer type."""

    rescale: Rescale | None  # [C]; None keeps the value
    levels: Levels


# ---------------------------------------------------------------------------------- pointwise


class Curve(IntEnum):
    """Float32 activations. docs/arithmetic.md gives each rounding, so that devices agree."""

    IDENTITY = 0
    SIGMOID = 1
    TANH = 2
    HARD_SWISH = 3
    LEAKY_RELU = 4
    GELU = 5
    GELU_TANH = 6


@dataclass(frozen=True, eq=False, kw_only=True)
class Pointwise(Step):
    """float32 [rows, C] → the same, rounding at each of these fields in order."""

    input: Buffer
    scale: Buffer | None = None  # [C], multiplied
    addend: Buffer | None = None  # [rows, C]
    bias: Buffer | None = None  # [C]
    low: float = -math.inf  # as in FloatStage
    high: float = math.inf
    curve: Curve = Curve.IDENTITY
    slope: float = 0.0  # of LEAKY_RELU
    gate: Buffer | None = None  # [rows, C], multiplied


@dataclass(frozen=True, eq=False, kw_only=True)
class Add(Step):
    """Two 8-bit tensors of one shape → a third. Each may be uint8 or int8."""

    a: Buffer
    b: Buffer
    sum: QuantizedSum


# ---------------------------------------------------------------------------------- reductions


@dataclass(frozen=True, eq=False, kw_only=True)
class Reduction(Step):
    input: Buffer

    @property
    def operations(self) -> int:
        return self.input.size


@dataclass(frozen=True, eq=False, kw_only=True)
class Reduce(Reduction):
    """8-bit [outer, length, inner] → int32 [outer, inner]: sums times a multiplier, which fit."""

    multiplier: int = 1


@dataclass(frozen=True, eq=False, kw_only=True)
class TopK(Reduction):
    """Any type [rows, N] → the largest [rows, k] in falling order, and their int32 indices.

    The lowest index wins a tie, -0 ties with 0, and NaN comes last.
    """

    written: ClassVar[tuple[str, ...]] = ("output", "indices")

    indices: Buffer


@dataclass(frozen=True, eq=False, kw_only=True)
class Softmax(Reduction):
    """float32 [rows, N] → the same. The sum is in fixed point, so its order cannot matter."""


@dataclass(frozen=True, eq=False, kw_only=True)
class WindowPool(Reduction):
    """NHWC → NHWC of the same type, float32 or 8-bit. Padding takes no part."""

    window: Window

    @property
    def operations(self) -> int:
        return self.output.size * math.prod(self.window.size)


@dataclass(frozen=True, eq=False, kw_only=True)
class MaxPool(WindowPool):
    """`best = x > best ? x : best` over the taps in row order, from the type's least or -inf."""


@dataclass(frozen=True, eq=False, kw_only=True)
class AveragePool(WindowPool):
    """`f32(f32(sum)·factor)`. Float32 taps are added to 0 one by one, in row order.

    8-bit taps lose `input_zero_point` first; the result rounds to even, gains
    `output_zero_point` and saturates.
    """

    factor: Array  # float32 [output height, output width]
    input_zero_point: int = 0
    output_zero_point: int = 0


# ---------------------------------------------------------------------------------- recurrence


@dataclass(frozen=True, eq=False, kw_only=True)
class Peephole:
    weights: Buffer  # int16 [gates, cells]; the cell gate's row is zeros
    rescale: Rescale  # [gates], DOUBLE


@dataclass(frozen=True, eq=False, kw_only=True)
class LayerNorm:
    weights: Buffer  # int16 [gates, cells]
    bias: Buffer  # int32 [gates, cells]
    rescale: Rescale  # [gates], DOUBLE: the weights' scale, with 12 added to its exponent
    variance_floor: Array  # int32 [gates]: stands in for a variance under 1


@dataclass(frozen=True, eq=False, kw_only=True)
class Projection:
    weights: Buffer  # int8 [outputs, cells]
    bias: Buffer | None  # int32 [outputs]; adding it saturates
    rescale: Rescale  # [1], DOUBLE
    low: int
    high: int


@dataclass(frozen=True, eq=False, kw_only=True)
class Lstm(Step):
    """All steps of the integer LSTM of docs/arithmetic.md → int8 [steps, batch, outputs].

    Gates come in the order forget, cell, output, input; with three, the input gate is coupled to
    the forget gate. A `Gemm` has computed the input's share of every gate beforehand.
    """

    written: ClassVar[tuple[str, ...]] = ("output", "output_state_out", "cell_state_out")

    gate_inputs: Buffer  # int16 [steps, batch, gates, cells]
    weights: Buffer  # int8 [gates·cells, outputs], symmetric: the recurrent weights
    rescale: Rescale  # [gates], DOUBLE, for the recurrent product
    output_state: Buffer  # int8 [batch, outputs]
    cell_state: Buffer  # int16 [batch, cells]
    output_state_out: Buffer
    cell_state_out: Buffer
    output_zero_point: int
    cell_exponent: int  # the cell's scale is 2 to this power, from -15 to -9
    cell_low: int
    cell_high: int
    hidden_rescale: Rescale  # [1], DOUBLE
    hidden_zero_point: int
    peephole: Peephole | None = None
    layer_norm: LayerNorm | None = None
    projection: Projection | None = None

    @property
    def operations(self) -> int:
        steps, batch = self.output.shape[:2]
        projection = self.projection.weights.size if self.projection else 0
        return 2 * steps * batch * (self.weights.size + projection)
