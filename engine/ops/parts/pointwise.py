"""Sums, products, tables and softmax, for models. Operands broadcast against each other."""

from __future__ import annotations

import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from gemmserve.engine.compile.builder import Builder, Value
from gemmserve.engine.compile.functions import rint
from gemmserve.engine.compile.terms import Term, clamp, fma, to_float, to_int
from gemmserve.engine.ops.parts.activation import bit_patterns
from gemmserve.engine.ops.parts.rescale import derive_rescale
from gemmserve.engine.tensors.tensor import Tensor, TensorInfo, reshaped
from gemmserve.kernels.buffers import FLOAT32, Array, Buffer, Constant, Shape
from gemmserve.kernels.stage import QuantizedSum, type_range
from gemmserve.kernels.steps import Add, Lookup, Pointwise, Softmax

_LARGEST_REPEATED = 2 << 20  # the elements that a bias is repeated to, for a product to add it


def scalar(number: float) -> Value:
    return Value.constant(Tensor(np.float32(number)))


def affine(
    builder: Builder, source: Value, scale: Value | None = None, shift: Value | None = None
) -> Value:
    """`f32(f32(source·scale) + shift)`."""
    operands = [operand for operand in (scale, shift) if operand is not None]
    shape = np.broadcast_shapes(source.shape, *(operand.shape for operand in operands))
    output = builder.allocate(FLOAT32, shape)
    row = _row(shape, operands)
    view = (-1, math.prod(row))

    def whole(operand: Value) -> Buffer:
        return builder.broadcast(operand.buffer, shape).reshape(*view)

    def has_rows(operand: Value) -> bool:
        """Data that differs along the first axis stays by rows, so any batch size fits the plan."""
        return math.prod(row) == output.size and not isinstance(operand.buffer, Constant)

    addend = whole(shift) if shift and (shift.info.size == output.size or has_rows(shift)) else None
    gate = whole(scale) if scale and not shift and has_rows(scale) else None
    builder.emit(
        Pointwise(
            input=whole(source),
            scale=_one_row(builder, scale, row) if scale and not gate else None,
            addend=addend,
            bias=_one_row(builder, shift, row) if shift and not addend else None,
            gate=gate,
            output=output.reshape(*view),
        )
    )
    return Value(output, TensorInfo(shape))


def _row(shape: Shape, operands: Sequence[Value]) -> Shape:
    """The last axes of a result, from the first along which one of the operands varies."""
    spanned = max(len(np.trim_zeros([n - 1 for n in one.shape], "f")) for one in operands)
    return shape[-max(spanned, 1) :]


def _one_row(builder: Builder, operand: Value, row: Shape) -> Buffer:
    trimmed = operand.buffer.reshape(*operand.shape[max(operand.rank - len(row), 0) :])
    return builder.broadcast(trimmed, row).reshape(-1)


def add(builder: Builder, a: Value, b: Value, target: TensorInfo) -> Value:
    """8-bit values, each with one scale."""
    shape = np.broadcast_shapes(a.shape, b.shape)
    by = _sum(a.info, b.info, target)
    if _is_repeated(a, shape) != _is_repeated(b, shape):
        x, y = (to_float(_levels(one.buffer.reshape(*one.shape))) for one in (a, b))
        total = fma(x, by.a_ratio, fma(y, by.b_ratio, by.offset))
        output = builder.compute(to_int(clamp(rint(total), by.low, by.high)), target.dtype, shape)
    else:
        output = builder.allocate(target.dtype, shape)
        first, second = (builder.broadcast(term.buffer, shape) for term in (a, b))
        builder.emit(Add(a=first, b=second, sum=by, output=output))
    return Value(output, reshaped(target, shape))


def _is_repeated(term: Value, shape: Shape) -> bool:
    """Whether it is a constant that is better not spelt out: one number makes a table."""
    size = math.prod(shape)
    is_large = size > max(term.info.size, _LARGEST_REPEATED)
    return isinstance(term.buffer, Constant) and (term.info.size == 1 or is_large)


def _levels(buffer: Buffer) -> Term:
    return Term.of(buffer.load() if isinstance(buffer, Constant) and buffer.size == 1 else buffer)


def _sum(a: TensorInfo, b: TensorInfo, target: TensorInfo) -> QuantizedSum:
    scales = np.array([a.scale, b.scale])
    a_ratio, b_ratio = derive_rescale("float", scales, 1, np.asarray(target.scale)).multiplier
    zeros = _fma(int(a.zero_point), float(a_ratio), float(b_ratio * np.float32(b.zero_point)))
    offset = np.float32(target.zero_point) - zeros
    return QuantizedSum(float(a_ratio), float(b_ratio), float(offset), *type_range(target.dtype))


def _fma(a: float, b: float, c: float) -> np.float32:
    """`a·b + c`, rounded to float32 once. By way of float64, it could be rounded twice."""
    exact = Fraction(a) * Fraction(b) + Fraction(c)
    step = Fraction(2) ** (math.frexp(exact)[1] - 24)
    return np.float32(float(round(exact / step) * step))


def look_up(builder: Builder, source: Value, table: Array, info: TensorInfo) -> Value:
    """`table` has an entry in `info`'s type for each bit pattern of the source."""
    if np.array_equal(table, bit_patterns(source.dtype)) and table.dtype == source.dtype:
        return Value(source.buffer, info)
    output = builder.allocate(info.dtype, info.shape)
    builder.emit(Lookup(input=source.buffer, table=table, output=output))
    return Value(output, info)


def softmax(builder: Builder, source: Value, length: int) -> Value:
    """Over each run of `length` floats."""
    output = builder.allocate(FLOAT32, source.shape)
    view = (-1, length)
    builder.emit(Softmax(input=source.buffer.reshape(*view), output=output.reshape(*view)))
    return Value(output, source.info)
