"""Any formula of formula_table.py, for each element. Operands broadcast, as in NumPy."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gemmserve.engine.compile.assembly import on_host
from gemmserve.engine.compile.terms import Term, to_float
from gemmserve.engine.graph.budget import FoldBudget
from gemmserve.engine.graph.operation import Arrays, Foldable, NodeContext, present
from gemmserve.engine.graph.operations.elementwise.formula_table import DEFINITIONS, Function
from gemmserve.engine.graph.operations.shared.axes import aligned, broadcast
from gemmserve.engine.graph.operations.shared.expressions import (
    HOST_COST,
    compute,
    one_type,
    term_of,
    within_int32,
    wrapped,
)
from gemmserve.engine.graph.refusals import malformed, unsupported
from gemmserve.engine.graph.view import View, check_held
from gemmserve.engine.tensors.dtypes import BOOL, INT64
from gemmserve.kernels.backend import BadValueError
from gemmserve.kernels.buffers import FLOAT32, INT32, UINT8, Array, Constant, DType


@dataclass(frozen=True)
class Formula(Foldable):
    """The operands of its definition. Integers wrap, except that an int64 fails the request."""

    any_type = True

    name: str
    parameters: tuple[float, ...] = ()

    @property
    def compares(self) -> bool:
        return DEFINITIONS[self.name].compares

    def lower(self, node: NodeContext) -> View:
        operands = node.operands()
        given, dtype = self._types([operand.dtype for operand in operands])
        values, order = aligned(node, [operand.literal(node.builder) for operand in operands])
        term = self._term(given, list(map(term_of, values)))
        shape = broadcast(*(value.shape for value in values))
        return View(compute(node, term, dtype, shape), order, dtype)

    def fold(self, inputs: Arrays, budget: FoldBudget) -> Array:
        arrays = present(inputs)
        given, dtype = self._types([array.dtype for array in arrays])
        shape = broadcast(*(array.shape for array in arrays))
        budget.claim(size := math.prod(shape), dtype)
        if exact := DEFINITIONS[self.name].on_host:
            result = np.asarray(exact(*arrays, *self.parameters))
            return np.where(np.isnan(result), np.nan, result) if dtype.kind == "f" else result
        if not size:
            return np.empty(shape, dtype)
        budget.claim(size * HOST_COST, UINT8)
        term = self._term(given, list(map(_constant_term, arrays)))
        try:
            result = on_host(term, FLOAT32 if term.is_float else INT32)
        except BadValueError as error:
            raise malformed(f"its constants {error.args[1]}") from None
        return np.broadcast_to(result, shape).astype(dtype)

    def _types(self, dtypes: Sequence[DType]) -> tuple[DType, DType]:
        """Of its operands, and of its result."""
        definition = DEFINITIONS[self.name]
        given = dtypes[0] if definition.mixes_types else one_type(*dtypes)
        self._function(given)
        return given, BOOL if definition.gives_mask else given

    def _function(self, dtype: DType) -> Function:
        definition = DEFINITIONS[self.name]
        by_kind = {"f": definition.floats, "b": definition.masks}
        if function := by_kind.get(dtype.kind, definition.integers):
            return function
        raise unsupported(f"its operands cannot be {dtype}")

    def _term(self, dtype: DType, operands: Sequence[Term]) -> Term:
        definition = DEFINITIONS[self.name]
        term = self._function(dtype)(*operands, *self.parameters)
        if dtype.kind in "iu" and dtype.itemsize == INT64.itemsize and definition.estimate:
            # An overflow is a multiple of 2^32, which dwarfs the error of floats.
            rough = definition.estimate(*map(to_float, operands), *self.parameters)
            return within_int32(term, abs(rough - to_float(term)) < 2.0**30)
        return term if definition.gives_mask else wrapped(term, dtype)


def _constant_term(array: Array) -> Term:
    if array.dtype.kind != "f":
        check_held(array, INT64)
    held = array.astype(FLOAT32 if array.dtype.kind == "f" else INT32)
    return Term.of(held if held.size == 1 else Constant.of(held))
