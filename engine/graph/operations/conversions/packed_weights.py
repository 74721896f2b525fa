"""Weights that a file packs in 2, 4 or 8 bits, with a scale for each block."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from gemmserve.engine.compile.terms import Term, to_float
from gemmserve.engine.graph.operation import NodeContext, Operation
from gemmserve.engine.graph.refusals import malformed, unsupported
from gemmserve.engine.graph.view import View, bare
from gemmserve.kernels.buffers import FLOAT32, UINT8, Buffer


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
