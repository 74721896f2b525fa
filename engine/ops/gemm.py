"""`gemm`: matrix products in float32 or 8 bits, and the best of their scores."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

import numpy as np
from pydantic import Field

from gemmserve.engine.compile.builder import Builder, Value
from gemmserve.engine.compile.operator import Lowered, Operand
from gemmserve.engine.errors import GemmserveError, invalid
from gemmserve.engine.ops.parts import blocks, product, ranking
from gemmserve.engine.ops.parts.activation import as_float32
from gemmserve.engine.ops.parts.bias import typed_bias
from gemmserve.engine.ops.parts.output import Epilogue, StagedOperator
from gemmserve.engine.tensors.tensor import TensorInfo, along_axis, reshaped, sliced
from gemmserve.kernels import steps
from gemmserve.kernels.buffers import FLOAT32, INT8, INT32, Buffer, Constant, Shape
from gemmserve.kernels.stage import FloatStage, OutputStage

_FIELDS = ("a", "b")
_SCORES_AT_ONCE = 128 << 20  # bytes. Each block reads all of `b`, so it should have many rows


class Gemm(StagedOperator):
    """`activation(alpha·AB + beta·c + bias)` in float32, or an exact product of 8-bit matrices.

    A float `a` against an 8-bit `b` is first quantized row by row.
    """

    name = "gemm"
    positional = ("a", "b")
    returns_dict = "top_k"
    examples: ClassVar[dict[str, dict[str, Any]]] = {
        "float32": {"a": [[1, 2]], "b": [[3], [4]]},
        "8 bits, requantized": {
            "a": {"dtype": "uint8", "data": [[130, 7]], "scale": 0.02, "zero_point": 128},
            "b": {"dtype": "int8", "data": [[1, 2], [3, 4]], "scale": [0.1, 0.2], "axis": 1},
            "bias": [100, -100],
            "output": {"dtype": "uint8", "scale": 0.05, "zero_point": 128},
        },
        "the best two scores": {
            "a": [[0.6, 0.8]],
            "b": {"dtype": "int8", "data": [[127, 0], [0, 127], [90, 90]], "scale": 0.007874},
            "transpose_b": True,
            "top_k": 2,
        },
    }

    a: Operand = Field(description="[…, M, K], or a vector [K], whose result lacks the axis M.")
    b: Operand = Field(description="[…, K, N]. Batch axes broadcast against those of `a`.")
    c: Operand | None = Field(None, description="Float32 only; broadcasts to the result.")
    bias: Operand | None = Field(
        None, description="[N]: int32 in accumulator units, or float32 in real ones."
    )
    alpha: float = 1.0
    beta: float = Field(1.0, description="0 ignores `c`.")
    transpose_a: bool = False
    transpose_b: bool = False
    top_k: int | None = Field(
        None,
        ge=1,
        description="Keeps up to this many of each row, largest first, and adds their `indices`.",
    )

    def lower(self, builder: Builder) -> Lowered:
        if self.a.rank == 1:
            return self._lower_vector(builder)
        shape = self._checked_shape()
        results = self._emit(builder, shape, self._epilogue(shape))
        return Lowered(results, self._row_fields(results["output"]))

    def _lower_vector(self, builder: Builder) -> Lowered:
        """As a matrix of one row, an axis that the results, `c` and `output` lack."""
        if self.a.info.axis is not None:
            raise invalid("a.axis", "cannot be used: a vector takes one scale and zero point")
        a = self.a.reshape(_with_row(self.a.info).shape)
        c = self.c and self.c.reshape((info := _with_row(self.c.info)).shape, info.axis)
        matrix = self.model_copy(update={"a": a, "c": c, "transpose_a": False})
        shape = matrix._checked_shape()
        epilogue = self._epilogue((*shape[:-2], shape[-1])).changed(_with_row)
        results = matrix._emit(builder, shape, epilogue)
        return Lowered({name: _without_row(value) for name, value in results.items()})

    def _epilogue(self, shape: Shape) -> Epilogue:
        if self.top_k is not None:
            if self.multiplier is not None:
                raise invalid("multiplier", "cannot be used with top_k; give scales")
            stated = (self.output.scale, self.output.zero_point)
            lists = any(np.iterable(values) and len(list(values)) > 1 for values in stated)
            if lists and self.output.axis in (-1, len(shape) - 1):
                complaint = "cannot rank results that each have their own scale"
                raise invalid("top_k", f"{complaint}; ask for float32 output")
            shape = (*shape[:-1], min(self.top_k, shape[-1]))
        return self.epilogue(shape, FLOAT32 if self.a.dtype == FLOAT32 else INT32)

    def _emit(self, builder: Builder, shape: Shape, epilogue: Epilogue) -> dict[str, Value]:
        builder.reserve_scales(shape[-1])
        bias = typed_bias(builder, self.bias, self.a.dtype != FLOAT32, epilogue)
        if self.top_k is None:
            return {"output": product.finish(builder, self._sums(builder, shape), bias, epilogue)}
        # Only one block of rows has its scores in memory at a time.
        axis = int(np.argmax(shape[:-1]))
        spans = blocks.spans(builder, shape[axis], 4 * math.prod(shape), _SCORES_AT_ONCE)
        builder.reserve_scales(shape[-1] * (len(spans) - 1) // 16)  # each has a copy of the scales
        ranked = []
        for span in spans:
            part = self._block(builder, axis - len(shape), span)
            sums = part._sums(builder, (*shape[:axis], len(span), *shape[axis + 1 :]))
            wanted = epilogue.changed(partial(sliced, axis=axis, span=span))
            ranked.append(ranking.best(builder, sums, bias, wanted))
        output, indices = (blocks.join(builder, parts, axis) for parts in zip(*ranked, strict=True))
        return {"output": output, "indices": indices}

    def _block(self, builder: Builder, axis: int, span: range) -> Gemm:
        """The request for a span of the result's rows or matrices. `axis` counts from the end."""
        rows = axis == -2
        operands = {
            "a": blocks.cut(builder, self.a, -1 if rows and self.transpose_a else axis, span),
            "b": self.b if rows else blocks.cut(builder, self.b, axis, span),
            "c": blocks.cut(builder, self.c, axis, span) if self.c and self.beta else None,
        }
        return self.model_copy(update=operands)

    def _checked_shape(self) -> Shape:
        shape = self._result_shape()
        product.check_types(self.a, self.b, _FIELDS)
        self._check_axes()
        self._check_float_fields(shape)
        return shape

    def _result_shape(self) -> Shape:
        for field, value in zip(_FIELDS, (self.a, self.b), strict=True):
            if value.rank < 2:
                cure = "or a vector" if field == "a" else "with a vector as [K, 1]"
                raise invalid(field, f"has shape {list(value.shape)}, but must be a matrix, {cure}")
        rows, depth = self.a.shape[-2:][:: -1 if self.transpose_a else 1]
        b_depth, columns = self.b.shape[-2:][:: -1 if self.transpose_b else 1]
        if depth != b_depth:
            complaint = f"a has {_count(depth, 'column')} but b has {_count(b_depth, 'row')}"
            if self.transpose_a or self.transpose_b:
                complaint += " after transposing"
            if depth == columns:
                complaint += f"; {'drop' if self.transpose_b else 'set'} transpose_b?"
            elif rows == b_depth:
                complaint += f"; {'drop' if self.transpose_a else 'set'} transpose_a?"
            else:
                complaint += "; they must be equal"
            raise GemmserveError(complaint, field="b")
        batch = _broadcast(self.a.shape[:-2], self.b.shape[:-2])
        if batch is None:
            axes = [list(value.shape[:-2]) for value in (self.a, self.b)]
            raise invalid(
                "b", f"has batch axes {axes[1]}, which do not broadcast with a's {axes[0]}"
            )
        return (*batch, rows, columns)

    def _check_axes(self) -> None:
        row_axis = self.a.rank - (1 if self.transpose_a else 2)
        if self.a.info.axis not in (None, row_axis):
            raise invalid("a.axis", f"must be {row_axis}: a may vary only along its rows")
        channel_axis = self.b.rank - (2 if self.transpose_b else 1)
        if self.b.info.axis not in (None, channel_axis):
            complaint = f"must be {channel_axis}: weights may vary only along the output channel"
            cure = "quantize them again, along that axis"
            if self.b.shape[-1] == self.b.shape[-2]:  # so the shapes could not tell
                cure = f"{'leave out' if self.transpose_b else 'set'} transpose_b, or else {cure}"
            raise invalid("b.axis", f"{complaint}; {cure}")

    def _sums(self, builder: Builder, shape: Shape) -> product.Sums:
        a, b, rank = self.a, self.b, len(shape)
        if self.transpose_a:
            a = builder.transpose(a, [*range(a.rank - 2), a.rank - 1, a.rank - 2])
        depth, columns = a.shape[-1], shape[-1]
        left, right = _pair_matrices(builder, a.buffer, b.buffer, shape)
        info = reshaped(a.info, (*shape[:-1], depth), rank - 2)
        row_scale = row_zero_point = None
        if a.dtype == FLOAT32 and b.dtype != FLOAT32:
            left, row_scale = _quantize_rows(builder, left)
            info = TensorInfo(info.shape, INT8, scale=1.0)
        if b.dtype != FLOAT32:
            product.check_depth(depth, info, b.info, "a")
        if isinstance(info.zero_point, np.ndarray):
            zero_points = Constant.of(info.zero_point)
            row_zero_point = builder.broadcast(zero_points, shape[:-1]).reshape(-1)

        def step(stage: OutputStage, output: Buffer) -> steps.Step:
            view = (*left.shape[:2], columns)
            if isinstance(stage, FloatStage) and stage.addend is not None:
                stage = replace(stage, addend=stage.addend.reshape(*view))
            return steps.Gemm(
                input=left,
                weights=right,
                transposed=self.transpose_b,
                input_zero_point=0 if row_zero_point else int(info.zero_point),
                row_zero_point=row_zero_point,
                weight_zero_point=product.weight_zero_points(b.info, columns),
                stage=stage,
                output=output.reshape(*view),
            )

        return product.Sums(
            shape=shape,
            step=step,
            fields=_FIELDS,
            dtype=FLOAT32 if b.dtype == FLOAT32 else INT32,
            input_scale=None if info.scale is None else along_axis(info, info.scale),
            weight_scale=product.channel_scales(b.info, rank),
            row_scale=row_scale,
            float_stage=self._float_stage(builder, shape),
        )

    def _check_float_fields(self, shape: Shape) -> None:
        alpha, beta = as_float32(self.alpha, "alpha"), as_float32(self.beta, "beta")
        c = self.c if beta else None
        if self.b.dtype != FLOAT32:
            if alpha != 1:
                raise invalid("alpha", "is for float32 operands; fold it into b's scale")
            if c is not None:
                raise invalid("c", "is for float32 operands; use bias")
        if c is not None and c.dtype != FLOAT32:
            raise invalid("c.dtype", f"is {c.dtype}; convert it to float32")
        if c is not None and _broadcast(c.shape, shape) != shape:
            raise invalid(
                "c", f"has shape {list(c.shape)}, which does not broadcast to {list(shape)}"
            )

    def _float_stage(self, builder: Builder, shape: Shape) -> FloatStage:
        alpha, beta = as_float32(self.alpha, "alpha"), as_float32(self.beta, "beta")
        c = self.c if beta else None
        return FloatStage(
            scale=None if alpha == 1 else np.full(shape[-1], alpha, FLOAT32),
            beta=beta if c else 1.0,
            addend=builder.broadcast(c.buffer, shape) if c else None,
        )

    def _row_fields(self, output: Value) -> tuple[str, ...]:
        a, c = self.a, self.c
        leads = a.rank > self.b.rank or (a.rank == self.b.rank == 2 and not self.transpose_a)
        if not leads or output.info.axis == 0 or (c is not None and c.rank == a.rank):
            return ()
        return ("a",)


def _with_row(info: TensorInfo) -> TensorInfo:
    """With an axis of one before its last."""
    axis = -1 if info.axis == len(info.shape) - 1 else info.axis
    return reshaped(info, (*info.shape[:-1], 1, *info.shape[-1:]), axis)


def _without_row(value: Value) -> Value:
    axis = -1 if value.info.axis == value.rank - 1 else value.info.axis
    return value.reshape((*value.shape[:-2], value.shape[-1]), axis)


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def _broadcast(first: Shape, second: Shape) -> Shape | None:
    rank = max(len(first), len(second))
    pairs = list(zip(*((1,) * (rank - len(s)) + s for s in (first, second)), strict=True))
    fits = all(1 in pair or pair[0] == pair[1] for pair in pairs)
    return tuple(max(pair) for pair in pairs) if fits else None


def _pair_matrices(builder: Builder, a: Buffer, b: Buffer, shape: Shape) -> tuple[Buffer, Buffer]:
    """Stacks of matrices in which matrix g of the first goes with g % W of the second.

    Trailing batch axes that `b` lacks become more rows, and leading ones reuse it, so `b` is
    copied only if it lacks an axis between two that it has.
    """
    batch = shape[:-2]
    lengths = (1,) * (len(shape) - len(b.shape)) + b.shape[:-2]
    own = [axis for axis, length in enumerate(lengths) if length > 1]
    first, end = min(own, default=0), max(own, default=-1) + 1
    b = builder.broadcast(
        b.reshape(*lengths[first:end], *b.shape[-2:]), (*batch[first:end], *b.shape[-2:])
    )
    a = builder.broadcast(a, (*batch, *a.shape[-2:]))
    return a.reshape(math.prod(batch[:end]), -1, a.shape[-1]), b.reshape(-1, *b.shape[-2:])


def _quantize_rows(builder: Builder, rows: Buffer) -> tuple[Buffer, Buffer]:
    flat = rows.reshape(-1, rows.shape[-1])
    quantized, scale = builder.allocate(INT8, flat.shape), builder.allocate(FLOAT32, flat.shape[:1])
    builder.emit(steps.QuantizeRows(input=flat, output=quantized, scale=scale, label="a"))
    return quantized.reshape(*rows.shape), scale
