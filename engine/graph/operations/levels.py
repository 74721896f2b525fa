"""Quantization that a tensor's description cannot state: by blocks, from data, or in uint16.

It is computed as expressions, so products see such a tensor as float32.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from gemmserve.engine.compile import functions
from gemmserve.engine.compile.builder import Builder
from gemmserve.engine.compile.terms import Term, equal, number, require, to_float
from gemmserve.engine.graph.operation import NodeContext, Operation
from gemmserve.engine.graph.operations.axes import axes_of
from gemmserve.engine.graph.refusals import malformed, unsupported
from gemmserve.engine.graph.view import View, bare
from gemmserve.engine.tensors.dtypes import EDGE_TYPES
from gemmserve.kernels.backend import NOT_FINITE
from gemmserve.kernels.buffers import FLOAT32, UINT8, Buffer, DType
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


@dataclass(frozen=True)
class UnpackWeights(Operation):
    """Packed levels, a scale for each block, [zero points]. It gives float32 [depth, columns].

    Each column's levels lie together, the first in a byte's low bits. So do its zero points, unless
    they are float32. By default those are the middle level.
    """

    depth: int
    columns: int
    bits: int
    block: int

    def lower(self, node: NodeContext) -> View:
        if self.bits not in (2, 4, 8) or min(self.depth, self.columns, self.block) < 1:
            raise malformed("its lengths must be positive, and its levels of 2, 4 or 8 bits")
        if not all(map(node.is_known, range(3))):
            raise unsupported("its weights must be constants")
        builder, blocks = node.builder, -(-self.depth // self.block)
        shape = self.columns, blocks, 1
        levels = self._by_column(node, 0, blocks * self.block).reshape(*shape[:2], self.block)
        scale = Term.of(self._by_column(node, 1, blocks).reshape(*shape))
        centred = to_float(Term.of(levels)) - (
            to_float(Term.of(self._by_column(node, 2, blocks).reshape(*shape)))
            if node.has(2)
            else 2 ** (self.bits - 1)
        )
        weights = builder.compute(centred * to_float(scale), FLOAT32).reshape(self.columns, -1)
        return View.of(bare(builder.cut(weights, 1, range(self.depth))), (1, 0))

    def _by_column(self, node: NodeContext, index: int, count: int) -> Buffer:
        builder, view = node.builder, node.operand(index)
        buffer = view.arranged(builder).literal(builder).value.buffer
        packed = 8 // self.bits if view.dtype == UINT8 else 1
        types = ((UINT8,), (FLOAT32,), (UINT8, FLOAT32))[index]
        if view.dtype not in types or buffer.size != self.columns * -(-count // packed):
            raise malformed(f"its input {index + 1} has the wrong type or length")
        if packed > 1:
            shifts = Term.of(np.arange(0, 8, self.bits))
            fields = Term.of(buffer.reshape(-1, 1)) >> shifts & 2**self.bits - 1
            buffer = builder.compute(fields, UINT8)
        return builder.cut(buffer.reshape(self.columns, -1), 1, range(count))
