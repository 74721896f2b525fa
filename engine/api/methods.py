"""The operators as typed methods, which `Engine` and `Client` share."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, Unpack, overload

from gemmserve.engine import ops
from gemmserve.engine.api.keywords import (
    ConcatFields,
    ConvFields,
    GemmFields,
    InferFields,
    QlstmFields,
    ReduceFields,
    StageFields,
    TensorLike,
)
from gemmserve.engine.compile.operator import Operator
from gemmserve.engine.graph.infer import Infer
from gemmserve.engine.tensors.tensor import Tensor, TensorInfo


class OperatorMethods(ABC):
    """Fields are those of the HTTP API. One result is a `Tensor`; several come as a dict."""

    @abstractmethod
    def _run(self, operator: str, fields: Mapping[str, Any]) -> dict[str, Tensor]: ...

    @abstractmethod
    def _validate(self, operator: str, fields: Mapping[str, Any]) -> dict[str, TensorInfo]: ...

    def validate(self, operator: str, /, **fields: Any) -> Any:
        """Describes the results, or raises what running would. Data is optional."""
        return one_or_all(self._validate(operator, fields))

    @overload
    def gemm(
        self, a: TensorLike, b: TensorLike, *, top_k: None = None, **fields: Unpack[GemmFields]
    ) -> Tensor: ...
    @overload
    def gemm(
        self, a: TensorLike, b: TensorLike, *, top_k: int, **fields: Unpack[GemmFields]
    ) -> dict[str, Tensor]: ...
    def gemm(
        self,
        a: TensorLike,
        b: TensorLike,
        *,
        top_k: int | None = None,
        **fields: Unpack[GemmFields],
    ) -> Any:
        """`a` […, M, K] times `b` […, K, N]. With `top_k`, a dict of `output` and `indices`."""
        return one_or_all(self._run("gemm", {"a": a, "b": b, "top_k": top_k, **fields}))

    def conv(self, input: TensorLike, weights: TensorLike, **fields: Unpack[ConvFields]) -> Tensor:
        """Two-dimensional convolution; by default NCHW with OIHW weights."""
        return self._run("conv", {"input": input, "weights": weights, **fields})["output"]

    def concat(self, inputs: Sequence[TensorLike], **fields: Unpack[ConcatFields]) -> Tensor:
        """Joins tensors, requantizing them to `output` or to the first."""
        return self._run("concat", {"inputs": inputs, **fields})["output"]

    def qlstm(self, input: TensorLike, **fields: Unpack[QlstmFields]) -> dict[str, Tensor]:
        """An integer LSTM: a dict of `output`, `output_state_out` and `cell_state_out`."""
        return self._run("qlstm", {"input": input, **fields})

    def reduce(self, input: TensorLike, axis: int, **fields: Unpack[ReduceFields]) -> Tensor:
        """Int32 sums of raw 8-bit values."""
        return self._run("reduce", {"input": input, "axis": axis, **fields})["output"]

    def requantize(self, input: TensorLike, **fields: Unpack[StageFields]) -> Tensor:
        """Quantizes, dequantizes or rescales, with a bias and an activation on the way."""
        return self._run("requantize", {"input": input, **fields})["output"]

    def infer(
        self,
        model: str,
        inputs: Mapping[str, TensorLike],
        *,
        outputs: Sequence[str] | None = None,
        **fields: Unpack[InferFields],
    ) -> dict[str, Tensor]:
        """Runs a stored model. `outputs` may name any of its tensors, intermediate ones too."""
        return self._run("infer", {"model": model, "inputs": inputs, "outputs": outputs, **fields})


def find_operator(name: str) -> type[Operator]:
    """An operator, or `infer`, which can be validated and configured like one."""
    return Infer if name.lower() == Infer.name else ops.find_operator(name)


def one_or_all(results: dict[str, Any]) -> Any:
    return next(iter(results.values())) if len(results) == 1 else results
