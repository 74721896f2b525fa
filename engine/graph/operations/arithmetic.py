"""Sums and products of elements. Operands broadcast against each other, as in NumPy."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np

from gemmserve.engine.compile.builder import Value
from gemmserve.engine.graph.budget import FoldBudget
from gemmserve.engine.graph.operation import Arrays, Foldable, HostOnly, NodeContext, present
from gemmserve.engine.graph.operations.axes import aligned, broadcast
from gemmserve.engine.graph.refusals import malformed
from gemmserve.engine.graph.view import Order, View
from gemmserve.engine.ops.parts import pointwise
from gemmserve.kernels.buffers import FLOAT32, INT32, Array


@dataclass(frozen=True)
class Add(Foldable):
    """One or more terms, from the left. A sum of int32 saturates."""

    def lower(self, node: NodeContext) -> View:
        terms = node.operands()
        if node.target and len(terms) == 2 and all(term.is_bytes() for term in terms):
            (a, b), order = aligned(node, terms)
            return View(pointwise.add(node.builder, a, b, node.target), order, FLOAT32)
        whole = all(term.dtype == INT32 for term in terms)
        (total, *others), order = aligned(node, terms) if whole else _floats(node)
        for other in others:
            larger, smaller = _larger_first(total, other)
            if whole:
                total = pointwise.add_integers(node.builder, larger, smaller)
            else:
                total = pointwise.affine(node.builder, larger, shift=smaller)
        return View.of(total, order)

    def fold(self, inputs: Arrays, budget: FoldBudget) -> Array:
        return fold_elements(np.add, inputs, budget)

    def is_linear(self, changing: Sequence[bool]) -> bool:
        return True


@dataclass(frozen=True)
class Subtract(Foldable):
    """a, b."""

    def lower(self, node: NodeContext) -> View:
        (a, b), order = _floats(node)
        negated = pointwise.affine(node.builder, b, pointwise.scalar(-1))
        larger, smaller = _larger_first(a, negated)
        return View.of(pointwise.affine(node.builder, larger, shift=smaller), order)

    def fold(self, inputs: Arrays, budget: FoldBudget) -> Array:
        return fold_elements(np.subtract, inputs, budget)

    def is_linear(self, changing: Sequence[bool]) -> bool:
        return True


@dataclass(frozen=True)
class Multiply(Foldable):
    """a, b."""

    def lower(self, node: NodeContext) -> View:
        factors, order = _floats(node)
        return View.of(pointwise.affine(node.builder, *_larger_first(*factors)), order)

    def fold(self, inputs: Arrays, budget: FoldBudget) -> Array:
        return fold_elements(np.multiply, inputs, budget)

    def is_linear(self, changing: Sequence[bool]) -> bool:
        return not all(changing)


@dataclass(frozen=True)
class Divide(HostOnly):
    """a, b. Integers round toward zero."""

    def fold(self, inputs: Arrays, budget: FoldBudget) -> Array:
        return fold_elements(_divide, inputs, budget)


def fold_elements(
    combine: Callable[[Array, Array], Array], inputs: Arrays, budget: FoldBudget
) -> Array:
    arrays = present(inputs)
    if len(types := {array.dtype.name for array in arrays}) > 1:
        raise malformed(f"its operands are {' and '.join(sorted(types))}, but must have one type")
    size = math.prod(broadcast(*(array.shape for array in arrays)))
    budget.claim(size * (len(arrays) - 1), arrays[0].dtype)
    return reduce(combine, arrays)


def _divide(a: Array, b: Array) -> Array:
    quotient: Array = a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b
    return quotient


def _floats(node: NodeContext) -> tuple[list[Value], Order]:
    return aligned(node, [operand.floats(node.builder) for operand in node.operands()])


def _larger_first(a: Value, b: Value) -> tuple[Value, Value]:
    return (a, b) if a.info.size >= b.info.size else (b, a)
