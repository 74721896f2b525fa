"""Booleans: making them from shapes, negating them, and choosing by them."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from gemmserve.engine.graph.budget import FoldBudget
from gemmserve.engine.graph.operation import Arrays, Foldable, HostOnly, NodeContext, present
from gemmserve.engine.graph.operations.arithmetic import fold_elements
from gemmserve.engine.graph.operations.axes import broadcast
from gemmserve.engine.graph.refusals import malformed
from gemmserve.engine.graph.view import View
from gemmserve.engine.ops.parts import pointwise
from gemmserve.engine.ops.parts.activation import bit_patterns
from gemmserve.engine.tensors.dtypes import BOOL
from gemmserve.kernels.buffers import UINT8, Array, DType


@dataclass(frozen=True)
class Not(Foldable):
    """A mask."""

    any_type = True

    def lower(self, node: NodeContext) -> View:
        mask = node.operand(0)
        _check_mask(mask.dtype)
        table = (bit_patterns(UINT8) == 0).astype(UINT8)
        return mask.holding(pointwise.look_up(node.builder, mask.value, table, mask.value.info))

    def fold(self, inputs: Arrays, budget: FoldBudget) -> Array:
        [mask] = present(inputs)
        _check_mask(mask.dtype)
        budget.claim(mask.size, BOOL)
        return ~mask


@dataclass(frozen=True)
class Equal(HostOnly):
    """a, b."""

    def fold(self, inputs: Arrays, budget: FoldBudget) -> Array:
        return fold_elements(np.equal, inputs, budget)


@dataclass(frozen=True)
class Select(HostOnly):
    """A mask, the values where it is true, and those where it is false."""

    def fold(self, inputs: Arrays, budget: FoldBudget) -> Array:
        mask, chosen, other = present(inputs)
        _check_mask(mask.dtype)
        budget.claim(math.prod(broadcast(mask.shape, chosen.shape, other.shape)), chosen.dtype)
        return np.where(mask, chosen, other.astype(chosen.dtype, casting="no", copy=False))


def _check_mask(dtype: DType) -> None:
    if dtype != BOOL:
        raise malformed(f"its mask is {dtype}, but must be bool")
