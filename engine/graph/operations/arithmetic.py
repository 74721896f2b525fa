"""Sums and products of elements. Operands broadcast against each other, as in NumPy."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np

from gemmserve.engine.compile.builder import Value
from gemmserve.engine.graph.budget import FoldBudget
from gemmserve.engine.graph.operation import Arrays, Call, Foldable, HostOnly, present
from gemmserve.engine.graph.operations.axes import aligned, broadcast
from gemmserve.engine.graph.refusals import malformed
from gemmserve.engine.graph.view import Order, View
from gemmserve.engine.ops.parts import pointwise
from gemmserve.kernels.buffers import FLOAT32, INT32, Array


@dataclass(frozen=True)
class Add(Foldable):
    """One or more terms, from the left. A sum of int32 saturates."""

    def lower(self, call: Call) -> View:
        terms = call.operands()
        if call.target and len(terms) == 2 and all(term.is_bytes() for term in terms):
            (a, b), order = aligned(call, terms)
            return View(pointwise.add(call.builder, a, b, call.target), order, FLOAT32)
        whole = all(term.dtype == INT32 for term in terms)
        (total, *others), order = aligned(call, terms) if whole else _floats(call)
        for other in others:
            larger, smaller = _larger_first(total, other)
            if whole:
                total = pointwise.add_integers(call.builder, larger, smaller)
            else:
                total = pointwise.affine(call.builder, larger, shift=smaller)
        return View.of(total, order)

    def fold(self, inputs: Arrays, budget: FoldBudget) -> Array:
        return fold_elements(np.add, inputs, budget)

    def is_linear(self, changing: Sequence[bool]) -> bool:
        return True


@dataclass(frozen=True)
class Subtract(Foldable):
    """a, b."""

    def lower(self, call: Call) -> View:
        (a, b), order = _floats(call)
        negated = pointwise.affine(call.builder, b, pointwise.scalar(-1))
        larger, smaller = _larger_first(a, negated)
        return View.of(pointwise.affine(call.builder, larger, shift=smaller), order)

    def fold(self, inputs: Arrays, budget: FoldBudget) -> Array:
        return fold_elements(np.subtract, inputs, budget)

    def is_linear(self, changing: Sequence[bool]) -> bool:
        return True


@dataclass(frozen=True)
class Multiply(Foldable):
    """a, b."""

    def lower(self, call: Call) -> View:
        factors, order = _floats(call)
        return View.of(pointwise.affine(call.builder, *_larger_first(*factors)), order)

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


def _floats(call: Call) -> tuple[list[Value], Order]:
    return aligned(call, [operand.floats(call.builder) for operand in call.operands()])


def _larger_first(a: Value, b: Value) -> tuple[Value, Value]:
    return (a, b) if a.info.size >= b.info.size else (b, a)
