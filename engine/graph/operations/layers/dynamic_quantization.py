"""Dynamic quantization: a scale that each run takes from the whole of a tensor.

That spans the batch, so such a model's requests are never joined, sliced or padded.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from gemmserve.engine.compile.builder import Builder
from gemmserve.engine.compile.functions import rint
from gemmserve.engine.compile.terms import (
    Term,
    clamp,
    equal,
    maximum,
    minimum,
    require,
    to_float,
    to_int,
    where,
)
from gemmserve.engine.graph.operation import NodeContext, Operation
from gemmserve.engine.graph.operations.conversions.casts import Convert
from gemmserve.engine.graph.operations.elementwise.arithmetic import Multiply
from gemmserve.engine.graph.operations.layers.product_parts import raw
from gemmserve.engine.graph.operations.layers.products import IntegerMatMul
from gemmserve.engine.graph.operations.shared.along_axes import reduce_middle
from gemmserve.engine.graph.view import View, bare
from gemmserve.engine.ops.parts import product
from gemmserve.kernels.backend import NOT_FINITE
from gemmserve.kernels.buffers import FLOAT32, INT32, UINT8, Buffer, DType
from gemmserve.kernels.stage import FloatStage
from gemmserve.kernels.steps import Gemm
from gemmserve.kernels.tensor_steps import Reducer


@dataclass(frozen=True)
class DynamicQuantize(Operation):
    """x. It gives uint8 levels, their scale and their zero point, for x's range widened to 0."""

    def lower(self, node: NodeContext) -> list[View]:
        builder, node.mixes_rows = node.builder, True
        source = node.operand(0).floats(builder)
        x = source.value.buffer
        low = minimum(_extreme(builder, x, Reducer.MIN), 0)
        span = maximum(_extreme(builder, x, Reducer.MAX), 0) - low
        step = require(span, span < math.inf, node.blamed(0), NOT_FINITE) / 255
        scale = builder.compute(where(equal(step, 0), 1.0, step), FLOAT32, ())
        zero_point = builder.compute(_level(rint(-low / Term.of(scale))), UINT8, ())
        steps = rint(Term.of(x) / Term.of(scale)) + to_float(Term.of(zero_point))
        levels = builder.compute(_level(steps), UINT8, x.shape)
        return [View.of(bare(levels), source.order), *map(View.of, map(bare, (scale, zero_point)))]


def _level(whole: Term) -> Term:
    return to_int(clamp(whole, 0, 255))


def _extreme(builder: Builder, x: Buffer, reducer: Reducer) -> Term:
    """Of each column first, which is work for whole vectors and many threads."""
    for inner in (x.shape[-1] if x.shape else 1, 1):
        x = reduce_middle(builder, x.reshape(1, -1, inner), reducer)
    return Term.of(x.reshape())


@dataclass(frozen=True)
class ScaledMatMul(Operation):
    """a and b in 8 bits, the [zero point] of each, and the scale of each.

    It gives `f32(sums)·f32(a's scale·b's scale)`.
    """

    def lower(self, node: NodeContext) -> View:
        if not self._is_usual(node):
            sums = node.part(Convert(FLOAT32), node.part(IntegerMatMul(), *node.inputs[:4]))
            return node.view(node.part(Multiply(), sums, node.part(Multiply(), *node.inputs[4:])))
        builder, a, b = node.builder, raw(node, 0, axis=-2), raw(node, 1, axis=-1)
        (depth, columns), rows = b.shape, math.prod(a.shape[:-1])
        builder.reserve_scales(columns)
        product.check_depth(depth, a.value.info, b.value.info, "a")
        node.mixes_rows = True

        def by_row(index: int, dtype: DType) -> Buffer:
            """One for all the products that read this tensor, so that they can be joined."""
            term = Term.of(node.operand(index).literal(builder).value.buffer.reshape())
            key = node.name(index), rows
            return node.shared(key, lambda: builder.compute(term, dtype, (rows,)))

        scales = node.constant(5, "scale")
        assert scales is not None
        step = Gemm(
            input=a.arranged(builder).value.buffer.reshape(1, rows, depth),
            weights=b.value.buffer.reshape(1, *b.value.shape),
            transposed=b.order == (1, 0),
            row_zero_point=by_row(2, INT32),
            weight_zero_point=product.weight_zero_points(b.value.info, columns),
            stage=FloatStage(scale=np.resize(scales, columns), row_scale=by_row(4, FLOAT32)),
            output=builder.allocate(FLOAT32, (1, rows, columns)),
        )
        return View.of(bare(builder.emit(step).reshape(*a.shape[:-1], columns)))

    def _is_usual(self, node: NodeContext) -> bool:
        """Whether a tensor that was just quantized meets a matrix of weights."""
        if node.is_known(2) or not all(map(node.is_known, (1, 3, 5))):
            return False
        a, b, zero_point, a_scale, b_scale = map(node.operand, (0, 1, 2, 4, 5))
        return (
            (b.rank, a.shape[-1:]) == (2, b.shape[:1])
            and a.rank > 1
            and {zero_point.shape, a_scale.shape} <= {(), (1,)}
            and b_scale.shape in ((), (1,), b.shape[1:])
            and a_scale.dtype == b_scale.dtype == FLOAT32
        )
