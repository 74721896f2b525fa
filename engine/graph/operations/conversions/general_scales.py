"""Quantization that a tensor's description cannot state: by blocks, from data, or in uint16.

It is computed as expressions, so products see such a tensor as float32.
"""

from __future__ import annotations

import math

from gemmserve.engine.compile import functions
from gemmserve.engine.compile.builder import Builder
from gemmserve.engine.compile.terms import Term, equal, number, require
from gemmserve.engine.graph.operation import NodeContext
from gemmserve.engine.graph.operations.shared.axes import axes_of
from gemmserve.engine.graph.refusals import malformed
from gemmserve.engine.graph.view import View, bare
from gemmserve.engine.tensors.dtypes import EDGE_TYPES
from gemmserve.kernels.backend import NOT_FINITE
from gemmserve.kernels.buffers import FLOAT32, Buffer, DType
from gemmserve.kernels.stage import type_range


def quantize(node: NodeContext, dtype: DType, axis: int, block: int) -> View:
    """Of a node's x, scale and [zero point]."""
    source = node.operand(0).floats(node.builder)
    x, (scale, zero_point) = Term.of(source.value.buffer), _parameters(node, dtype, axis, block)
    if not (node.is_known(0) or node.allow_nan):
        x = require(x, equal(x, x), node.blamed(0), NOT_FINITE)
    term = functions.quantize(x, scale, zero_point, *type_range(dtype))
    buffer = node.builder.compute(term, EDGE_TYPES[dtype], source.value.shape)
    return View(bare(buffer), source.order, dtype)


def dequantize(node: NodeContext, axis: int, block: int) -> View:
    """Of a node's integers, scale and [zero point]."""
    source = node.operand(0)
    parameters = _parameters(node, source.dtype, axis, block)
    term = functions.dequantize(Term.of(source.value.buffer), *parameters)
    return View.of(bare(node.builder.compute(term, FLOAT32, source.value.shape)), source.order)


def _parameters(node: NodeContext, dtype: DType, axis: int, block: int) -> tuple[Term, Term]:
    scale = _along(node, node.operand(1).floats(node.builder), axis, block)
    node.mixes_rows |= node.varies(1) or node.varies(2)
    if not node.has(2):
        return scale, number(0, is_float=False)
    if node.operand(2).dtype != dtype:
        raise malformed(f"it needs a zero point in {dtype} for each scale")
    return scale, _along(node, node.operand(2), axis, block)


def _along(node: NodeContext, parameter: View, axis: int, block: int) -> Term:
    """Scales or zero points, shaped to broadcast against the node's first input as that lies."""
    source, buffer = node.operand(0), parameter.value.buffer
    if buffer.size == 1 and not block:
        return Term.of(buffer.reshape())
    [axis] = axes_of([axis], source.rank)
    place, length = source.order.index(axis), source.shape[axis]
    node.mixes_rows |= axis == 0 or bool(block)
    blocks = (*source.shape[:axis], -(-length // max(block, 1)), *source.shape[axis + 1 :])
    if block < 0 or parameter.shape != (wanted := blocks if block else (length,)):
        raise malformed(f"its scales and zero points do not fit a shape of {list(source.shape)}")
    if not block:
        return Term.of(buffer.reshape(*wanted, *[1] * (source.rank - 1 - place)))
    buffer = parameter.arranged(node.builder, source.order).value.buffer
    return Term.of(_repeated(node.builder, buffer, place, block, length))


def _repeated(builder: Builder, buffer: Buffer, axis: int, times: int, length: int) -> Buffer:
    """Each entry along an axis so many times, until that has this length."""
    before, after = buffer.shape[:axis], buffer.shape[axis + 1 :]
    outer, inner = math.prod(buffer.shape[: axis + 1]), math.prod(after)
    spread = builder.broadcast(buffer.reshape(outer, 1, inner), (outer, min(times, length), inner))
    return builder.cut(spread.reshape(*before, -1, *after), axis, range(length))
