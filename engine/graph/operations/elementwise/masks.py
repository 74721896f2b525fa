"""Choosing elements: by a mask, or by their side of a diagonal."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gemmserve.engine.compile.terms import Term, where
from gemmserve.engine.graph.budget import FoldBudget
from gemmserve.engine.graph.operation import Arrays, Foldable, NodeContext, Operation, present
from gemmserve.engine.graph.operations.shared.axes import (
    aligned,
    broadcast,
    one_whole_number,
    places,
)
from gemmserve.engine.graph.operations.shared.expressions import (
    compute,
    computed_like,
    one_type,
    term_of,
)
from gemmserve.engine.graph.refusals import malformed
from gemmserve.engine.graph.view import View
from gemmserve.engine.tensors.dtypes import BOOL
from gemmserve.kernels.buffers import Array, DType


@dataclass(frozen=True)
class Select(Foldable):
    """A mask, the values where it is true, and those where it is false."""

    any_type = True

    def lower(self, node: NodeContext) -> View:
        operands = node.operands()
        dtype = _chosen_type(*(operand.dtype for operand in operands))
        values, order = aligned(node, [operand.literal(node.builder) for operand in operands])
        shape = broadcast(*(value.shape for value in values))
        return View(compute(node, where(*map(term_of, values)), dtype, shape), order, dtype)

    def fold(self, inputs: Arrays, budget: FoldBudget) -> Array:
        mask, chosen, other = present(inputs)
        dtype = _chosen_type(mask.dtype, chosen.dtype, other.dtype)
        budget.claim(math.prod(broadcast(mask.shape, chosen.shape, other.shape)), dtype)
        return np.where(mask, chosen, other)

    def is_linear(self, changing: Sequence[bool]) -> bool:
        return not changing[0]


def _chosen_type(mask: DType, *values: DType) -> DType:
    if mask != BOOL:
        raise malformed(f"its mask is {mask}, but must be bool")
    return one_type(*values)


@dataclass(frozen=True)
class Triangle(Operation):
    """Matrices, [a diagonal]. It keeps that diagonal and one side of it, and zeroes the other."""

    any_type = True

    upper: bool

    def lower(self, node: NodeContext) -> View:
        source = node.operand(0).literal(node.builder)
        if source.rank < 2:
            raise malformed("its input needs rows and columns")
        node.mixes_rows |= source.rank == 2
        rows, columns = source.shape[-2:]
        diagonal = min(max(one_whole_number(node.constant(1, "diagonal")), -rows), columns)
        row, column = (Term.of(places(node, source, source.rank - back)) for back in (2, 1))
        kept = column - row >= diagonal if self.upper else column - row <= diagonal
        return computed_like(node, where(kept, term_of(source), 0), source)
