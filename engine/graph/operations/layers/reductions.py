"""Operations along axes: sums and their kin, extremes, and running sums."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from gemmserve.engine.compile import functions
from gemmserve.engine.compile.terms import Term, equal, to_float, where
from gemmserve.engine.graph.budget import FoldBudget
from gemmserve.engine.graph.operation import Arrays, Foldable, NodeContext, Operation, present
from gemmserve.engine.graph.operations.shared.along_axes import Lines, reduced, reversed_along, take
from gemmserve.engine.graph.operations.shared.axes import (
    axes_of,
    one_whole_number,
    places,
    whole_numbers,
    with_one_scale,
)
from gemmserve.engine.graph.operations.shared.expressions import (
    computed_like,
    term_of,
    within_int32,
)
from gemmserve.engine.graph.refusals import unsupported
from gemmserve.engine.graph.view import View, bare
from gemmserve.engine.tensors.dtypes import INT64
from gemmserve.kernels import tensor_steps
from gemmserve.kernels.buffers import FLOAT32, INT32, Array, DType
from gemmserve.kernels.tensor_steps import Reducer

Total = Literal["sum", "product", "max", "min", "l1", "l2", "squares", "log_sum", "log_sum_exp"]

_ON_HOST: dict[str, Callable[..., Array]] = {
    "sum": np.sum,
    "product": np.prod,
    "max": np.max,
    "min": np.min,
}
_MOST_INT64_TERMS = 1 << 24  # so that a float32 sum of them cannot fall far short


@dataclass(frozen=True)
class Reduce(Foldable):
    """x, [axes]. For a mean, see pools.py."""

    any_type = True

    total: Total
    keep_axes: bool = True
    all_by_default: bool = True  # with no axes; otherwise each element then stands alone

    def lower(self, node: NodeContext) -> View:
        source, keep = node.operand(0), self.keep_axes
        axes = self._axes(source.rank, node.constant(1, "axes"))
        if self.total in ("max", "min"):
            return reduced(node, ordered(node, source), axes, Reducer[self.total.upper()], keep)
        if self.total in ("l2", "log_sum", "log_sum_exp"):
            source = source.floats(node.builder)
        source = _summable(node, source)
        if self.total == "log_sum_exp":
            lines = Lines.along(node, source, axes)
            top, excess = log_sum_exp(node, lines)
            total = where(abs(top) < math.inf, top + term_of(excess), top)
            return lines.result(computed_like(node, total, excess).value, [1] * len(axes) * keep)
        reducer = Reducer.PRODUCT if self.total == "product" else Reducer.SUM
        term = self._term(x := term_of(source))
        if source.dtype == INT64:
            term = _guarded(node, term, self._term(to_float(x)), source, axes, reducer)
        terms = source if term is x else computed_like(node, term, source)
        result = reduced(node, terms, axes, reducer, keep)
        last = {"l2": functions.sqrt, "log_sum": functions.log}.get(self.total)
        return computed_like(node, last(term_of(result)), result) if last else result

    def can_fold(self, dtypes: Sequence[DType]) -> bool:
        """Floats are left to the device, which adds in an order of its own."""
        return dtypes[0].kind in "iu" and self.total in _ON_HOST

    def fold(self, inputs: Arrays, budget: FoldBudget) -> Array:
        data = present(inputs)[0]
        axes = tuple(self._axes(data.ndim, [*inputs, None][1]))
        budget.claim(data.size, data.dtype)
        return _ON_HOST[self.total](data, axes, keepdims=self.keep_axes).astype(data.dtype)

    def _axes(self, rank: int, given: Array | None) -> Sequence[int]:
        return axes_of(whole_numbers(given), rank) or range(rank * self.all_by_default)

    def _term(self, x: Term) -> Term:
        return abs(x) if self.total == "l1" else x * x if self.total in ("l2", "squares") else x


def ordered(node: NodeContext, source: View) -> View:
    """Held as numbers that rank as its own do. Those with one scale stay in 8 bits."""
    return with_one_scale(node, source if source.is_bytes() else source.literal(node.builder))


def _summable(node: NodeContext, source: View) -> View:
    if source.dtype not in (FLOAT32, INT32, INT64):
        raise unsupported(f"its input is {source.dtype}, but must be float32, int32 or int64")
    return with_one_scale(node, source.literal(node.builder))


def _guarded(
    node: NodeContext, term: Term, rough: Term, like: View, axes: Collection[int], reducer: Reducer
) -> Term:
    """Terms of int64, unless the total of their magnitudes in floats comes near to overflowing."""
    if (count := math.prod(like.shape[axis] for axis in axes)) > _MOST_INT64_TERMS:
        raise unsupported(f"it may join at most {_MOST_INT64_TERMS} values of int64, not {count}")
    sizes = computed_like(node, abs(rough), like, FLOAT32)
    bound = reduced(node, sizes, axes, reducer).arranged(node.builder, like.order)
    return within_int32(term, term_of(bound) <= 2.0**30)


def log_sum_exp(node: NodeContext, lines: Lines) -> tuple[Term, View]:
    """Each line's greatest, and what the others add to it, which keeps its digits however small."""
    source = View.of(lines.value)
    top, at = (term_of(reduced(node, source, [1], by)) for by in (Reducer.MAX, Reducer.ARG_MAX))
    is_top = equal(at, Term.of(places(node, source, 1)))
    terms = computed_like(node, where(is_top, 0, functions.exp(term_of(source) - top)), source)
    others = reduced(node, terms, [1], Reducer.SUM)
    return top, computed_like(node, functions.log1p(term_of(others)), others)


@dataclass(frozen=True)
class RunningSum(Operation):
    """x, an axis."""

    any_type = True

    exclusive: bool = False  # each sum stops short of its own element
    backwards: bool = False

    def lower(self, node: NodeContext) -> View:
        source = _summable(node, node.operand(0))
        [axis] = axes_of([one_whole_number(node.constant(1, "axis"))], source.rank)
        length, x = source.shape[axis], term_of(source)
        if source.dtype == INT64:
            guarded = _guarded(node, x, to_float(x), source, [axis], Reducer.SUM)
            source = computed_like(node, guarded, source)
        source = reversed_along(node, source, axis) if self.backwards else source
        lines = Lines.along(node, source, [axis])
        terms = lines.value.buffer
        if self.exclusive:
            zeros = node.builder.filled(terms.dtype, (terms.shape[0], 1, terms.shape[2]), 0)
            terms = node.builder.concat([zeros, terms], 1)
        output = node.builder.allocate(terms.dtype, terms.shape)
        node.builder.emit(tensor_steps.CumulativeSum(input=terms, output=output))
        sums = lines.result(bare(output), [terms.shape[1]])
        return take(node, sums, axis, range(length)[:: -1 if self.backwards else 1])
