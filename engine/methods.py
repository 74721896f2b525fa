"""The operators as typed methods, which `Engine` and `Client` share."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, TypedDict, Unpack, overload

from numpy.typing import ArrayLike

from gemmserve.engine import functions
from gemmserve.engine.functions.operator import Operator
from gemmserve.engine.graph.infer import Infer
from gemmserve.engine.tensor import Tensor, TensorInfo

# An array, nested lists, a tensor object of the HTTP API, or the name of stored weights.
TensorLike = Tensor | ArrayLike | Mapping[str, Any] | str
Quantized = Mapping[str, Any] | TensorInfo | str


class _Common(TypedDict, total=False):
    device: str


class _Staged(_Common, total=False):
    bias: TensorLike | None
    output: Quantized | None
    rounding: str
    activation: str | Mapping[str, float | None] | None
    activation_input: Quantized | None


class _Gemm(_Staged, total=False):
    c: TensorLike | None
    alpha: float
    beta: float
    transpose_a: bool
    transpose_b: bool


class _Conv(_Staged, total=False):
    layout: str
    weights_layout: str | None
    strides: int | Sequence[int]
    dilations: int | Sequence[int]
    pads: int | Sequence[int] | str
    groups: int


class _Concat(_Common, total=False):
    axis: int | None
    layout: str
    border: str | None
    output: Quantized | None


class _Qlstm(_Common, total=False):
    weights: str | None
    output_state_in: TensorLike | None
    cell_state_in: TensorLike | None
    input_to_input_weights: TensorLike | None
    input_to_forget_weights: TensorLike | None
    input_to_cell_weights: TensorLike | None
    input_to_output_weights: TensorLike | None
    recurrent_to_input_weights: TensorLike | None
    recurrent_to_forget_weights: TensorLike | None
    recurrent_to_cell_weights: TensorLike | None
    recurrent_to_output_weights: TensorLike | None
    input_gate_bias: TensorLike | None
    forget_gate_bias: TensorLike | None
    cell_gate_bias: TensorLike | None
    output_gate_bias: TensorLike | None
    cell_to_input_weights: TensorLike | None
    cell_to_forget_weights: TensorLike | None
    cell_to_output_weights: TensorLike | None
    input_layer_norm_weights: TensorLike | None
    forget_layer_norm_weights: TensorLike | None
    cell_layer_norm_weights: TensorLike | None
    output_layer_norm_weights: TensorLike | None
    input_intermediate_scale: float | None
    forget_intermediate_scale: float | None
    cell_intermediate_scale: float | None
    output_intermediate_scale: float | None
    projection_weights: TensorLike | None
    projection_bias: TensorLike | None
    hidden_state_scale: float | None
    hidden_state_zero_point: int | None
    input_scale: float | None
    input_zero_point: int | None
    cell_clip: float
    projection_clip: float


class _Reduce(_Common, total=False):
    multiplier: int


class _Infer(_Common, total=False):
    allow_nan: bool


class OperatorMethods(ABC):
    """Fields are those of the HTTP API. One result is a `Tensor`; several come as a dict."""

    @abstractmethod
    def _run(self, operator: str, fields: Mapping[str, Any]) -> dict[str, Tensor]: ...

    @abstractmethod
    def _validate(self, operator: str, fields: Mapping[str, Any]) -> dict[str, TensorInfo]: ...

    def validate(self, operator: str, /, **fields: Any) -> Any:
        """Describes the results, or raises what running would. Data is optional."""
        return _one_or_all(self._validate(operator, fields))

    @overload
    def gemm(
        self, a: TensorLike, b: TensorLike, *, top_k: None = None, **fields: Unpack[_Gemm]
    ) -> Tensor: ...
    @overload
    def gemm(
        self, a: TensorLike, b: TensorLike, *, top_k: int, **fields: Unpack[_Gemm]
    ) -> dict[str, Tensor]: ...
    def gemm(
        self, a: TensorLike, b: TensorLike, *, top_k: int | None = None, **fields: Unpack[_Gemm]
    ) -> Any:
        """`a` […, M, K] times `b` […, K, N]. With `top_k`, a dict of `output` and `indices`."""
        return _one_or_all(self._run("gemm", {"a": a, "b": b, "top_k": top_k, **fields}))

    def conv(self, input: TensorLike, weights: TensorLike, **fields: Unpack[_Conv]) -> Tensor:
        """Two-dimensional convolution; by default NCHW with OIHW weights."""
        return self._run("conv", {"input": input, "weights": weights, **fields})["output"]

    def concat(self, inputs: Sequence[TensorLike], **fields: Unpack[_Concat]) -> Tensor:
        """Joins tensors, requantizing them to `output` or to the first."""
        return self._run("concat", {"inputs": inputs, **fields})["output"]

    def qlstm(self, input: TensorLike, **fields: Unpack[_Qlstm]) -> dict[str, Tensor]:
        """An integer LSTM: a dict of `output`, `output_state_out` and `cell_state_out`."""
        return self._run("qlstm", {"input": input, **fields})

    def reduce(self, input: TensorLike, axis: int, **fields: Unpack[_Reduce]) -> Tensor:
        """Int32 sums of raw 8-bit values."""
        return self._run("reduce", {"input": input, "axis": axis, **fields})["output"]

    def requantize(self, input: TensorLike, **fields: Unpack[_Staged]) -> Tensor:
        """Quantizes, dequantizes or rescales, with a bias and an activation on the way."""
        return self._run("requantize", {"input": input, **fields})["output"]

    def infer(
        self,
        name: str,
        inputs: Mapping[str, TensorLike],
        *,
        outputs: Sequence[str] | None = None,
        **fields: Unpack[_Infer],
    ) -> dict[str, Tensor]:
        """Runs a stored model. `outputs` may name any of its tensors, intermediate ones too."""
        return self._run("infer", {"model": name, "inputs": inputs, "outputs": outputs, **fields})


def find_operator(name: str) -> type[Operator]:
    """An operator, or `infer`, which can be validated and configured like one."""
    return Infer if name.lower() == Infer.name else functions.find_operator(name)


def _one_or_all(results: dict[str, Any]) -> Any:
    return next(iter(results.values())) if len(results) == 1 else results
