"""The places of the greatest or least along an axis."""

from __future__ import annotations

from dataclasses import dataclass

from gemmserve.engine.compile.builder import Value
from gemmserve.engine.compile.terms import from_bits, to_bits
from gemmserve.engine.graph.operation import NodeContext, Operation
from gemmserve.engine.graph.operations.layers.reductions import ordered
from gemmserve.engine.graph.operations.shared.along_axes import Lines, reduced, reversed_along
from gemmserve.engine.graph.operations.shared.axes import (
    axes_of,
    one_whole_number,
)
from gemmserve.engine.graph.operations.shared.expressions import (
    computed_like,
    term_of,
    wrapped,
)
from gemmserve.engine.graph.refusals import malformed, unsupported
from gemmserve.engine.graph.view import View, bare
from gemmserve.engine.tensors.dtypes import INT64
from gemmserve.engine.tensors.tensor import reshaped
from gemmserve.kernels import steps
from gemmserve.kernels.buffers import INT32
from gemmserve.kernels.tensor_steps import Reducer


@dataclass(frozen=True)
class ArgExtreme(Operation):
    """x. It gives the int64 index of the greatest or least along an axis. NaN counts as both."""

    any_type = True

    axis: int = 0
    greatest: bool = True
    keep_axis: bool = True
    last: bool = False  # of several equal ones; otherwise the first

    def lower(self, node: NodeContext) -> View:
        source = ordered(node, node.operand(0))
        [axis] = axes_of([self.axis], source.rank)
        reducer = Reducer.ARG_MAX if self.greatest else Reducer.ARG_MIN
        if not self.last:
            return reduced(node, source, [axis], reducer, self.keep_axis)
        found = reduced(node, reversed_along(node, source, axis), [axis], reducer, self.keep_axis)
        return computed_like(node, source.shape[axis] - 1 - term_of(found), found)


@dataclass(frozen=True)
class TopK(Operation):
    """x, k. It gives the best in order, and their int64 indices. NaN comes last."""

    any_type = True

    axis: int = -1
    greatest: bool = True

    def lower(self, node: NodeContext) -> list[View]:
        source, k = ordered(node, node.operand(0)), one_whole_number(node.constant(1, "k"))
        [axis] = axes_of([self.axis], source.rank)
        if (length := source.shape[axis]) < k or k < 1:
            raise (malformed if k else unsupported)(f"it cannot take {k} of an axis of {length}")
        lines = Lines.last(node, self._turned(node, source), [axis])
        rows = lines.value.buffer.reshape(-1, length)
        best, indices = (node.builder.allocate(t, (rows.shape[0], k)) for t in (rows.dtype, INT32))
        node.builder.emit(steps.TopK(input=rows, output=best, indices=indices))
        values = lines.result(Value(best, reshaped(source.value.info, best.shape)), [k])
        found = lines.result(bare(indices), [k], INT64)
        return [self._turned(node, values), found]

    def _turned(self, node: NodeContext, source: View) -> View:
        """For the least, in the opposite ranking. Twice gives the same bits again."""
        if self.greatest:
            return source
        x, held = term_of(source), source.value.dtype
        turned = from_bits(to_bits(x) ^ -(2**31)) if x.is_float else wrapped(x ^ -1, held)
        buffer = computed_like(node, turned, source, held).value.buffer
        return source.holding(Value(buffer, source.value.info))
