"""Matrix products: in integers if both operands are 8-bit, or else in float32."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import numpy as np

from gemmserve.engine.graph.operation import NodeContext, Operation
from gemmserve.engine.graph.operations.layers.product_parts import (
    check_channels,
    difference,
    float_result,
    has_unit,
    lift_dead_channels,
    output_stage,
    raw,
    seen_as,
)
from gemmserve.engine.graph.operations.shared.axes import broadcast
from gemmserve.engine.graph.refusals import malformed, unsupported
from gemmserve.engine.graph.view import View, bare
from gemmserve.engine.ops import gemm
from gemmserve.engine.ops.parts import pointwise
from gemmserve.engine.tensors.quantization import is_normal
from gemmserve.engine.tensors.tensor import TensorInfo
from gemmserve.kernels.buffers import FLOAT32


@dataclass(frozen=True)
class Dense(Operation):
    """a, a matrix b, [c]. It gives `alpha·ab + beta·c`, where c broadcasts."""

    any_rounding = True

    alpha: float = 1.0
    beta: float = 1.0
    transpose_a: bool = False
    transpose_b: bool = False

    def lower(self, node: NodeContext) -> View:
        builder = node.builder
        a = _transposed(node.operand(0)) if self.transpose_a else node.operand(0)
        b = _transposed(node.operand(1)) if self.transpose_b else node.operand(1)
        if b.rank != 2:
            raise malformed("its second operand must be a matrix")
        node.mixes_rows |= self.transpose_a
        c = node.operand(2) if node.has(2) and self.beta else None
        a, b, fields = _scaled_operands(node, a, b, self.alpha)
        if c is None or (self.beta == 1 and c.shape in (b.shape[1:], (1, *b.shape[1:]))[: a.rank]):
            return _multiply(node, a, b, fields | output_stage(node, a, b, c))
        product = _multiply(node, a, b, fields | float_result(node)).value
        if broadcast(product.shape, c.shape) != product.shape:
            raise malformed(f"it cannot add {list(c.shape)} to a product of {list(product.shape)}")
        node.mixes_rows |= c.rank == a.rank and c.shape[0] > 1
        addend = c.floats(builder).arranged(builder).value
        if self.beta != 1:
            addend = pointwise.affine(builder, addend, scale=pointwise.scalar(self.beta))
        return View.of(pointwise.affine(builder, product, shift=addend))


@dataclass(frozen=True)
class MatMul(Operation):
    """a, b, as in NumPy."""

    any_rounding = True

    def lower(self, node: NodeContext) -> View:
        a, b, fields = _scaled_operands(node, node.operand(0), node.operand(1), 1.0)
        return _multiply(node, a, b, fields | output_stage(node, a, b, None))


@dataclass(frozen=True)
class IntegerMatMul(Operation):
    """a and b in 8 bits, and the [zero point] of each. It gives the sums, in int32."""

    def lower(self, node: NodeContext) -> View:
        a, b = raw(node, 0, axis=-2), raw(node, 1, axis=-1)
        # A zero point that comes from data is taken off afterwards, as a product of its own.
        rows, columns = [a, *_zero_points(node, 0, axis=-2)], [b, *_zero_points(node, 1, axis=-1)]
        less = partial(difference, node)
        sums = ([_multiply(node, left, right, {}) for right in columns] for left in rows)
        return reduce(less, (reduce(less, each) for each in sums))


def _zero_points(node: NodeContext, index: int, axis: int) -> list[View]:
    """Those of an operand, repeated to take its place in a product. None if they are constants."""
    if node.is_known(index + 2):
        return []
    shape, given = node.operand(index).shape, node.operand(index + 2)
    count, is_matrix = given.value.info.size, len(shape) > 1
    if given.rank > 1 or count not in (1, shape[axis] if is_matrix else 1):
        raise unsupported("a zero point from data must be a number, or for a matrix a list")
    node.mixes_rows = True
    matrix = list(shape[-2:])
    listed = [1] * len(matrix)
    if is_matrix:
        listed[axis] = matrix[axis] = count
    return [View.of(bare(node.builder.broadcast(given.value.buffer.reshape(*listed), matrix)))]


def _multiply(node: NodeContext, a: View, b: View, fields: dict[str, Any]) -> View:
    if not a.rank or not b.rank:
        raise malformed("its operands cannot be scalars")
    # The kernels take `b` either way round.
    transposed = b.rank > 1 and b.order == (*range(b.rank - 2), b.rank - 1, b.rank - 2)
    left, right = a.arranged(node.builder).value, b.value
    if not transposed:
        right = b.arranged(node.builder).value
    left = left.reshape((1, *a.shape)) if a.rank == 1 else left
    right = right.reshape((*b.shape, 1)) if b.rank == 1 else right
    check_channels(b.shape[-1])
    right = lift_dead_channels(left, right, fields.get("output"))
    operator = gemm.Gemm.parse({"a": left, "b": right, "transpose_b": transposed} | fields)
    lowered = operator.lower(node.builder)
    by_row = bool(lowered.row_fields) and a.rank > 1 and not node.varies(1)
    paired = a.rank == b.rank > 2 and node.varies(0) and node.varies(1)  # as in attention
    node.mixes_rows |= not (by_row or paired) or node.varies(2)
    output = lowered.results["output"]
    *batch, rows, columns = output.shape
    shape = (*batch, *[rows] * (a.rank > 1), *[columns] * (b.rank > 1))
    return View.of(output.reshape(shape), dtype=seen_as(output))


def _transposed(tensor: View) -> View:
    """With its last two axes swapped."""
    axes = list(range(tensor.rank))
    return tensor.transposed(axes[:-2] + axes[-2:][::-1])


def _scaled_operands(
    node: NodeContext, a: View, b: View, alpha: float
) -> tuple[View, View, dict[str, Any]]:
    """Both in 8 bits with `alpha` in b's scale, or both in float32 with `alpha` as a field."""
    if a.is_bytes(a.rank - 2) and b.is_bytes(b.rank - 1 if b.rank > 1 else None):
        info = b.value.info
        with np.errstate(all="ignore"):
            scale = np.float32(alpha) * np.asarray(info.scale)
        if is_normal(scale) and has_unit(node, a, b):
            scaled = TensorInfo(b.shape, info.dtype, scale, info.zero_point, b.axis)
            return a, b.described(scaled, FLOAT32), {}
    return a.floats(node.builder), b.floats(node.builder), {"alpha": alpha}
