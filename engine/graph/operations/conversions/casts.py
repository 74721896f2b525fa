"""Conversions among types, which pay no heed to any scale."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gemmserve.engine.compile.terms import equal, to_int
from gemmserve.engine.graph.budget import FoldBudget
from gemmserve.engine.graph.operation import Arrays, Foldable, NodeContext, present
from gemmserve.engine.graph.operations.shared.expressions import (
    computed_like,
    term_of,
    within_int32,
    wrapped,
)
from gemmserve.engine.graph.refusals import unsupported
from gemmserve.engine.graph.view import View
from gemmserve.engine.tensors.dtypes import BOOL, DTYPES, HELD_AS, INT64
from gemmserve.engine.tensors.tensor import TensorInfo
from gemmserve.kernels.buffers import FLOAT32, INT32, Array, DType
from gemmserve.kernels.stage import type_range


@dataclass(frozen=True)
class Convert(Foldable):
    """x. It pays no heed to any scale. Floats lose their fraction, and integers their high bits."""

    any_type = True

    dtype: DType
    largest: float | None = None  # floats are first clamped to this magnitude

    def lower(self, node: NodeContext) -> View:
        source, dtype = node.operand(0), self.dtype
        if dtype == source.dtype:
            return source
        if dtype.kind == "O":
            raise unsupported("gemmserve has no strings")
        if dtype not in DTYPES and dtype not in HELD_AS:
            raise unsupported(f"only constants and shapes can be converted to {dtype}")
        if dtype == FLOAT32:
            return source.described(TensorInfo(source.shape, source.value.dtype, 1.0), FLOAT32)
        source = source.literal(node.builder)
        if source.value.dtype == HELD_AS.get(dtype, dtype) and (
            dtype in (INT32, INT64) or source.dtype == BOOL
        ):
            return source.described(TensorInfo(source.shape, source.value.dtype), dtype)
        x = term_of(source)
        whole = equal(x, 0) ^ 1 if dtype == BOOL else wrapped(to_int(x), dtype)
        if x.is_float and dtype == INT64:
            whole = within_int32(whole, (x >= -(2.0**31)) & (x < 2.0**31))
        return computed_like(node, whole, source, dtype)

    def fold(self, inputs: Arrays, budget: FoldBudget) -> Array:
        [data] = present(inputs)
        if self.dtype.kind not in "biuf":
            raise unsupported(f"cannot convert to {self.dtype}")
        if data.dtype == self.dtype:
            return data
        if self.largest is not None:
            budget.claim(data.size, wide := np.result_type(data.dtype, FLOAT32))
            data = np.clip(data, -self.largest, self.largest, dtype=wide)
        budget.claim(data.size, self.dtype)
        if data.dtype.kind == "f" and self.dtype.kind in "iu":  # a CPU has its own way to overflow
            budget.claim(data.size, INT64)
            low, high = type_range(INT32) if self.dtype.itemsize < 4 else type_range(self.dtype)
            reals = np.nan_to_num(data.astype(np.float64)).clip(low, high)
            whole = reals.astype(INT64 if low else self.dtype)
            data = np.where(reals < high, whole, high)
        return data.astype(self.dtype)

    def is_linear(self, changing: Sequence[bool]) -> bool:
        return self.dtype.itemsize >= INT32.itemsize


@dataclass(frozen=True)
class ConvertLike(Foldable):
    """x, and a tensor of the wanted type. The lowering makes a `Convert` of it."""

    def fold(self, inputs: Arrays, budget: FoldBudget) -> Array:
        return Convert(present(inputs)[1].dtype).fold(inputs[:1], budget)
