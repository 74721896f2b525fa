"""The keywords of each operator's method, for editors and type checkers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict

from numpy.typing import ArrayLike, DTypeLike

from gemmserve.engine.tensors.tensor import Tensor, TensorInfo

# An array, nested lists, a tensor object of the HTTP API, or the name of stored weights.
TensorLike = Tensor | ArrayLike | Mapping[str, Any] | str
Quantized = Mapping[str, Any] | TensorInfo | DTypeLike


class _Common(TypedDict, total=False):
    device: str


class StageFields(_Common, total=False):
    bias: TensorLike | None
    output: Quantized | None
    rounding: Literal["double_f32", "double", "single", "float"]
    activation: str | Mapping[str, float | None] | None
    activation_input: Quantized | None


class GemmFields(StageFields, total=False):
    c: TensorLike | None
    alpha: float
    beta: float
    transpose_a: bool
    transpose_b: bool


class ConvFields(StageFields, total=False):
    layout: Literal["NCHW", "NHWC"]
    weights_layout: Literal["OIHW", "OHWI", "HWIO"] | None
    strides: int | Sequence[int]
    dilations: int | Sequence[int]
    pads: int | Sequence[int] | str
    groups: int


class ConcatFields(_Common, total=False):
    axis: int | None
    layout: Literal["NCHW", "NHWC"]
    border: Literal["acl", "zero"] | None
    output: Quantized | None


class QlstmFields(_Common, total=False):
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


class ReduceFields(_Common, total=False):
    multiplier: int


class InferFields(_Common, total=False):
    allow_nan: bool
