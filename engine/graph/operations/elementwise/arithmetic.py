"""Sums and products of elements: the formulas that tuned steps take in, where they can."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial, reduce

from gemmserve.engine.compile.builder import Value
from gemmserve.engine.graph.budget import FoldBudget
from gemmserve.engine.graph.operation import Arrays, Foldable, NodeContext, present
from gemmserve.engine.graph.operations.elementwise.formulas import Formula
from gemmserve.engine.graph.operations.shared.axes import aligned, broadcast
from gemmserve.engine.graph.operations.shared.expressions import compute, one_type, term_of
from gemmserve.engine.graph.view import Order, View
from gemmserve.engine.ops.parts import pointwise
from gemmserve.kernels.buffers import FLOAT32, Array, Constant

_ADD = Formula("add")


@dataclass(frozen=True)
class Add(Foldable):
    """One or more terms, from the left."""

    any_type = True

    def lower(self, node: NodeContext) -> View:
        terms = node.operands()
        if node.target and len(terms) == 2 and all(term.is_bytes() for term in terms):
            (a, b), order = aligned(node, terms)
            return View(pointwise.add(node.builder, a, b, node.target), order, FLOAT32)
        if one_type(*(term.dtype for term in terms)) != FLOAT32:
            return node.view(reduce(partial(node.part, _ADD), node.inputs))
        (total, *others), order = _floats(node)
        for other in others:
            a, b = _larger_first(total, other)
            if _is_pointwise(a, b):
                total = pointwise.affine(node.builder, a, shift=b)
            else:
                total = compute(node, term_of(a) + term_of(b), FLOAT32, broadcast(a.shape, b.shape))
        return View.of(total, order)

    def fold(self, inputs: Arrays, budget: FoldBudget) -> Array:
        return reduce(lambda a, b: _ADD.fold([a, b], budget), present(inputs))

    def is_linear(self, changing: Sequence[bool]) -> bool:
        return True


@dataclass(frozen=True)
class Subtract(Formula):
    """a, b."""

    name: str = "subtract"

    def is_linear(self, changing: Sequence[bool]) -> bool:
        return True


@dataclass(frozen=True)
class Multiply(Formula):
    """a, b."""

    name: str = "multiply"

    def lower(self, node: NodeContext) -> View:
        if all(operand.dtype == FLOAT32 for operand in node.operands()):
            factors, order = _floats(node)
            a, b = _larger_first(*factors)
            if _is_pointwise(a, b):
                return View.of(pointwise.affine(node.builder, a, b), order)
        return super().lower(node)

    def is_linear(self, changing: Sequence[bool]) -> bool:
        return not all(changing)


@dataclass(frozen=True)
class Divide(Formula):
    """a, b. Integers round toward zero."""

    name: str = "divide"


def _is_pointwise(larger: Value, smaller: Value) -> bool:
    """Whether that step takes them as they lie. Its bytes are those of the formula."""
    if larger.shape == smaller.shape:
        return True
    first = next((axis for axis, length in enumerate(smaller.shape) if length > 1), None)
    is_row = first is not None and smaller.shape[first:] == larger.shape[first:]
    return is_row and isinstance(smaller.buffer, Constant)


def _floats(node: NodeContext) -> tuple[list[Value], Order]:
    return aligned(node, [operand.floats(node.builder) for operand in node.operands()])


def _larger_first(a: Value, b: Value) -> tuple[Value, Value]:
    return (a, b) if a.info.size >= b.info.size else (b, a)
