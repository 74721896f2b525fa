"""The parts of a transformer. Each works on matrices with a row for each token.

Those are float32, except that an int8 product may give float16 to another, or to attention.
Sequences of one length may also come as [sequences, tokens, columns], and then leave so too.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from gemmserve.engine.compile.builder import Value
from gemmserve.engine.graph.operation import NodeContext, Operation
from gemmserve.engine.graph.operations.layers.norms import AxesNorm
from gemmserve.engine.graph.operations.shared.along_axes import gather_middle
from gemmserve.engine.graph.refusals import malformed, unsupported
from gemmserve.engine.graph.view import View, bare
from gemmserve.engine.tensors.tensor import TensorInfo, widened
from gemmserve.kernels import transformer_steps as steps
from gemmserve.kernels.buffers import FLOAT16, FLOAT32, INT8, INT32, UINT8, Buffer, Constant, DType
from gemmserve.kernels.stage import FloatStage
from gemmserve.kernels.steps import Curve, Gemm, Pointwise, Step
from gemmserve.kernels.tensor_steps import CumulativeSum

LOG2_E = 1.4426950408889634
DEEPEST_ROTATED = 65_793  # so that a sum of bytes fits int32
# What a run names if it meets a NaN or an infinity. Finite weights make those only by overflowing.
_ACTIVATION = "an activation of the model"


def _operand(node: NodeContext, index: int, *shape: int | None, dtype: DType = FLOAT32) -> Buffer:
    """A length of None allows any."""
    if not node.has(index):
        raise malformed(f"its input {index} is missing")
    view = node.operand(index).arranged(node.builder).literal(node.builder)
    if view.rank == 3 and len(shape) == 2 and node.varies(index):
        view = View(
            view.value.reshape((math.prod(view.shape[:2]), view.shape[2])), (0, 1), view.dtype
        )
    fits = all(want in (None, got) for want, got in zip(shape, view.shape, strict=False))
    if view.dtype != dtype or view.rank != len(shape) or not fits:
        wanted = ", ".join(str(length or "any") for length in shape)
        raise malformed(f"its input {index} is {view.dtype} {list(view.shape)}, not [{wanted}]")
    return view.value.buffer


def _optional(
    node: NodeContext, index: int, *shape: int | None, dtype: DType = FLOAT32
) -> Buffer | None:
    return _operand(node, index, *shape, dtype=dtype) if node.has(index) else None


def _rows(node: NodeContext) -> Buffer:
    """The first input, of an operation that takes float16 too."""
    is_half = node.has(0) and node.operand(0).dtype == FLOAT16
    return _operand(node, 0, None, None, dtype=FLOAT16 if is_half else FLOAT32)


def _result(node: NodeContext, step: Step, *shape: int) -> View:
    output = node.builder.emit(step).reshape(*(shape or step.output.shape))
    first = node.operand(0).shape
    if len(first) == 3 and output.shape[:1] == (first[0] * first[1],):
        output = output.reshape(*first[:2], -1)
    return View.of(Value(output, widened(TensorInfo(output.shape), output.dtype)))


def even_ends(sequences: int, length: int) -> Constant:
    return Constant.of(np.arange(1, sequences + 1, dtype=INT32) * np.int32(length))


def rotation_block(depth: int) -> int:
    """The largest that divides the depth."""
    return math.gcd(depth, steps.LARGEST_ROTATION)


@dataclass(frozen=True)
class Embedding(Operation):
    """table, int32 indices, [addend]."""

    def lower(self, node: NodeContext) -> View:
        table, indices = _operand(node, 0, None, None), _operand(node, 1, None, dtype=INT32)
        shape = indices.size, table.shape[1]
        table, indices = table.reshape(1, *table.shape), indices.reshape(1, -1)
        rows = gather_middle(node.builder, table, indices).reshape(*shape)
        if addend := _optional(node, 2, *shape):
            return _result(
                node, Pointwise(input=rows, addend=addend, output=Buffer(FLOAT32, shape))
            )
        return View.of(bare(rows))


@dataclass(frozen=True)
class Linear(Operation):
    """x, weights [N, K], [bias], [residual]."""

    def lower(self, node: NodeContext) -> View:
        x = _operand(node, 0, None, None)
        return _product(node, x, _operand(node, 1, None, x.shape[1]), FloatStage(), FLOAT32)


@dataclass(frozen=True)
class Int8Linear(Operation):
    """x, int8 weights [N, K], [bias], [residual], their scales [N], a balance [K], [gate].

    The weights have been divided by the balance and rotated, as docs/arithmetic.md describes. Each
    row of x is rotated to match, and quantized with a scale of its own.
    """

    gelu: bool = False  # of x, and then times the gate
    half: bool = False  # whether the result is float16

    def lower(self, node: NodeContext) -> View:
        x = _rows(node)
        rows, depth = x.shape
        if depth > DEEPEST_ROTATED:
            raise unsupported(f"an int8 product may be at most {DEEPEST_ROTATED} deep")
        if (self.half and node.has(3)) or (node.has(6) and not self.gelu):
            raise malformed("its residual or its gate does not go with its other fields")
        weights = _operand(node, 1, None, depth, dtype=INT8)
        _operand(node, 4, weights.shape[0])
        step = steps.QuantizeRotated(
            input=x,
            gelu=self.gelu,
            gate=_optional(node, 6, rows, depth, dtype=x.dtype),
            balance=_operand(node, 5, depth),
            block=rotation_block(depth),
            scale=Buffer(FLOAT32, (rows,)),
            label=_ACTIVATION,
            output=Buffer(UINT8, x.shape),
        )
        stage = FloatStage(scale=node.constant(4, "scales"), row_scale=step.scale)
        dtype = FLOAT16 if self.half else FLOAT32
        return _product(node, node.builder.emit(step), weights, stage, dtype)


def _product(
    node: NodeContext, x: Buffer, weights: Buffer, stage: FloatStage, dtype: DType
) -> View:
    (rows, depth), columns = x.shape, weights.shape[0]
    residual = _optional(node, 3, rows, columns)
    step = Gemm(
        input=x.reshape(1, rows, depth),
        weights=weights.reshape(1, columns, depth),
        transposed=True,
        input_zero_point=128 if x.dtype == UINT8 else 0,
        stage=replace(
            stage,
            addend=residual and residual.reshape(1, rows, columns),
            bias=_optional(node, 2, columns),
        ),
        output=node.builder.allocate(dtype, (1, rows, columns)),
    )
    return _result(node, step, rows, columns)


@dataclass(frozen=True)
class LayerNorm(Operation):
    """x, [gain], [bias]."""

    epsilon: float

    def lower(self, node: NodeContext) -> View:
        return AxesNorm(-1, self.epsilon).lower(node)


@dataclass(frozen=True)
class GatedActivation(Operation):
    """x, [gate]. The gate multiplies the activation."""

    curve: Curve = Curve.IDENTITY
    rectified: bool = False

    def lower(self, node: NodeContext) -> View:
        x = _operand(node, 0, None, None)
        step = Pointwise(
            input=x,
            low=0.0 if self.rectified else -math.inf,
            curve=self.curve,
            gate=_optional(node, 1, *x.shape),
            output=Buffer(FLOAT32, x.shape),
        )
        return _result(node, step)


@dataclass(frozen=True)
class SequenceEnds(Operation):
    """The int32 length of each sequence."""

    def lower(self, node: NodeContext) -> View:
        lengths, node.mixes_rows = _operand(node, 0, None, dtype=INT32), True
        ends, view = Buffer(INT32, lengths.shape), (1, -1, 1)
        node.builder.emit(CumulativeSum(input=lengths.reshape(*view), output=ends.reshape(*view)))
        return View.of(bare(ends))


@dataclass(frozen=True)
class SelfAttention(Operation):
    """Queries, keys and values side by side, [the sequences' ends], [bias], [rotary angles].

    The bias is by relative position, and in powers of two: see the step. Float16 goes through
    integers, and comes out as float16.
    """

    heads: int
    longest: int
    reach: int | None = None

    def lower(self, node: NodeContext) -> View:
        x, node.mixes_rows = _rows(node), node.has(1)
        rows, width = x.shape
        if self.heads < 1 or width % (3 * self.heads):
            raise malformed(f"{width} columns are not three times {self.heads} heads")
        depth = width // (3 * self.heads)
        if depth > steps.LARGEST_HEAD:
            raise unsupported(f"a head may have at most {steps.LARGEST_HEAD} values, not {depth}")
        if not (0 < self.longest <= steps.LONGEST_SEQUENCE and 0 <= (self.reach or 0) < 2**24):
            raise malformed("its longest sequence or its window is out of range")
        bias = _optional(node, 2, self.heads, None)
        values = node.constant(2, "bias")
        if values is not None and not (values.shape[1] % 2 and np.isfinite(values).all()):
            raise malformed("its bias must be finite, and reach equally far both ways")
        if angles := _optional(node, 3, rows, depth):
            x = self._turned(node, x.reshape(rows, -1, depth), angles)
        kind = steps.IntegerAttention if x.dtype == FLOAT16 else steps.FloatAttention
        step = kind(
            input=x.reshape(rows, 3, self.heads, depth),
            ends=_operand(node, 1, None, dtype=INT32) if node.has(1) else self._even_ends(node),
            longest=self.longest,
            scale=float(np.float32(LOG2_E / math.sqrt(depth))),
            bias=bias,
            reach=self.reach,
            label=_ACTIVATION,
            output=Buffer(x.dtype, (rows, self.heads, depth)),
        )
        return _result(node, step, rows, self.heads * depth)

    def _even_ends(self, node: NodeContext) -> Buffer:
        shape = node.operand(0).shape
        if len(shape) != 3 or shape[1] > self.longest:
            raise malformed(f"without ends, it needs sequences of up to {self.longest} tokens")
        return even_ends(*shape[:2])

    def _turned(self, node: NodeContext, x: Buffer, angles: Buffer) -> Buffer:
        if x.shape[2] % 2:
            raise malformed("rotary positions need heads of an even size")
        output = Buffer(x.dtype, x.shape)
        step = steps.Rotary(input=x, angles=angles, turned=2 * self.heads, output=output)
        return node.builder.emit(step)


@dataclass(frozen=True)
class SequencePool(Operation):
    """x, the sequences' ends, [how many leading rows of each to leave out]."""

    pooling: steps.Pooling

    def lower(self, node: NodeContext) -> View:
        x, ends = _operand(node, 0, None, None), _operand(node, 1, None, dtype=INT32)
        node.mixes_rows = True
        step = steps.PoolSequences(
            input=x,
            ends=ends,
            pooling=self.pooling,
            skipped=_optional(node, 2, ends.size, dtype=INT32),
            output=node.builder.allocate(FLOAT32, (ends.size, x.shape[1])),
        )
        return _result(node, step)
