# Written by `python -m gemmserve.engine.api.stub`. Do not edit.
# fmt: off
# ruff: noqa: E501
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, overload

from gemmserve.engine.images.decoding import ImageSource
from gemmserve.engine.tensors.operands import QuantizationLike, TensorLike
from gemmserve.engine.tensors.tensor import Tensor, TensorInfo

class OperatorMethods(ABC):
    @abstractmethod
    def _run(self, operator: str, fields: Mapping[str, Any]) -> dict[str, Tensor]: ...
    @abstractmethod
    def _validate(self, operator: str, fields: Mapping[str, Any]) -> dict[str, TensorInfo]: ...
    def validate(self, operator: str, /, **fields: Any) -> Any:
        """Describes the results, or raises what running would. Data is optional."""
    @overload
    def gemm(self, a: TensorLike, b: TensorLike, *,
        device: str = 'auto',
        output: QuantizationLike | None = None,
        rounding: Literal['double_f32', 'double', 'single', 'float'] = 'double_f32',
        activation: str | Mapping[str, float | None] | None = None,
        activation_input: QuantizationLike | None = None,
        multiplier: int | Sequence[int] | None = None,
        shift: int | Sequence[int] | None = None,
        c: TensorLike | None = None,
        bias: TensorLike | None = None,
        alpha: float = 1.0,
        beta: float = 1.0,
        transpose_a: bool = False,
        transpose_b: bool = False,
        top_k: None = None) -> Tensor:
        """`activation(alpha·AB + beta·c + bias)` in float32, or an exact product of 8-bit matrices."""
    @overload
    def gemm(self, a: TensorLike, b: TensorLike, *,
        device: str = 'auto',
        output: QuantizationLike | None = None,
        rounding: Literal['double_f32', 'double', 'single', 'float'] = 'double_f32',
        activation: str | Mapping[str, float | None] | None = None,
        activation_input: QuantizationLike | None = None,
        multiplier: int | Sequence[int] | None = None,
        shift: int | Sequence[int] | None = None,
        c: TensorLike | None = None,
        bias: TensorLike | None = None,
        alpha: float = 1.0,
        beta: float = 1.0,
        transpose_a: bool = False,
        transpose_b: bool = False,
        top_k: int) -> dict[str, Tensor]:
        """`activation(alpha·AB + beta·c + bias)` in float32, or an exact product of 8-bit matrices."""
    def conv(self, input: TensorLike, weights: TensorLike, *,
        device: str = 'auto',
        output: QuantizationLike | None = None,
        rounding: Literal['double_f32', 'double', 'single', 'float'] = 'double_f32',
        activation: str | Mapping[str, float | None] | None = None,
        activation_input: QuantizationLike | None = None,
        multiplier: int | Sequence[int] | None = None,
        shift: int | Sequence[int] | None = None,
        bias: TensorLike | None = None,
        layout: Literal['NCHW', 'NHWC'] = 'NCHW',
        weights_layout: Literal['OIHW', 'OHWI', 'HWIO', 'IHWO'] | None = None,
        strides: int | Sequence[int] = (1, 1),
        dilations: int | Sequence[int] = (1, 1),
        pads: int | Sequence[int] | str = (0, 0, 0, 0),
        groups: int = 1) -> Tensor:
        """Convolution with strides, dilation, uneven padding and groups, depthwise included."""
    def concat(self, inputs: Sequence[TensorLike], *,
        device: str = 'auto',
        axis: int | None = None,
        layout: Literal['NCHW', 'NHWC'] = 'NCHW',
        border: Literal['acl', 'zero'] | None = None,
        output: QuantizationLike | None = None) -> Tensor:
        """Joins tensors along an axis. Inputs whose quantization differs are requantized."""
    def qlstm(self, input: TensorLike, *,
        device: str = 'auto',
        weights: str | None = None,
        output_state_in: TensorLike | None = None,
        cell_state_in: TensorLike | None = None,
        input_to_input_weights: TensorLike | None = None,
        input_to_forget_weights: TensorLike | None = None,
        input_to_cell_weights: TensorLike | None = None,
        input_to_output_weights: TensorLike | None = None,
        recurrent_to_input_weights: TensorLike | None = None,
        recurrent_to_forget_weights: TensorLike | None = None,
        recurrent_to_cell_weights: TensorLike | None = None,
        recurrent_to_output_weights: TensorLike | None = None,
        input_gate_bias: TensorLike | None = None,
        forget_gate_bias: TensorLike | None = None,
        cell_gate_bias: TensorLike | None = None,
        output_gate_bias: TensorLike | None = None,
        cell_to_input_weights: TensorLike | None = None,
        cell_to_forget_weights: TensorLike | None = None,
        cell_to_output_weights: TensorLike | None = None,
        input_layer_norm_weights: TensorLike | None = None,
        forget_layer_norm_weights: TensorLike | None = None,
        cell_layer_norm_weights: TensorLike | None = None,
        output_layer_norm_weights: TensorLike | None = None,
        input_intermediate_scale: float | None = None,
        forget_intermediate_scale: float | None = None,
        cell_intermediate_scale: float | None = None,
        output_intermediate_scale: float | None = None,
        projection_weights: TensorLike | None = None,
        projection_bias: TensorLike | None = None,
        hidden_state_scale: float | None = None,
        hidden_state_zero_point: int | None = None,
        input_scale: float | None = None,
        input_zero_point: int | None = None,
        cell_clip: float = 0.0,
        projection_clip: float = 0.0) -> dict[str, Tensor]:
        """An integer LSTM over a whole sequence. The states go in and come back with the request."""
    def reduce(self, input: TensorLike, axis: int, *,
        device: str = 'auto',
        multiplier: int = 1) -> Tensor:
        """Int32 sums of raw 8-bit values along one axis, times a multiplier."""
    def requantize(self, input: TensorLike, *,
        device: str = 'auto',
        output: QuantizationLike | None = None,
        rounding: Literal['double_f32', 'double', 'single', 'float'] = 'double_f32',
        activation: str | Mapping[str, float | None] | None = None,
        activation_input: QuantizationLike | None = None,
        multiplier: int | Sequence[int] | None = None,
        shift: int | Sequence[int] | None = None,
        bias: TensorLike | None = None,
        axis: int | None = None) -> Tensor:
        """Converts a tensor of any type to any other, with a bias and an activation on the way."""
    def infer(self, model: str, inputs: Mapping[str, TensorLike] | None = None, *,
        device: str = 'auto',
        images: ImageSource | Iterable[ImageSource] | None = None,
        outputs: Sequence[str] | None = None,
        allow_nan: bool = False) -> dict[str, Tensor]:
        """Runs a stored model."""

class AsyncOperatorMethods(ABC):
    @abstractmethod
    async def _run(self, operator: str, fields: Mapping[str, Any]) -> dict[str, Tensor]: ...
    @abstractmethod
    async def _validate(self, operator: str, fields: Mapping[str, Any]) -> dict[str, TensorInfo]: ...
    async def validate(self, operator: str, /, **fields: Any) -> Any:
        """Describes the results, or raises what running would. Data is optional."""
    @overload
    async def gemm(self, a: TensorLike, b: TensorLike, *,
        device: str = 'auto',
        output: QuantizationLike | None = None,
        rounding: Literal['double_f32', 'double', 'single', 'float'] = 'double_f32',
        activation: str | Mapping[str, float | None] | None = None,
        activation_input: QuantizationLike | None = None,
        multiplier: int | Sequence[int] | None = None,
        shift: int | Sequence[int] | None = None,
        c: TensorLike | None = None,
        bias: TensorLike | None = None,
        alpha: float = 1.0,
        beta: float = 1.0,
        transpose_a: bool = False,
        transpose_b: bool = False,
        top_k: None = None) -> Tensor:
        """`activation(alpha·AB + beta·c + bias)` in float32, or an exact product of 8-bit matrices."""
    @overload
    async def gemm(self, a: TensorLike, b: TensorLike, *,
        device: str = 'auto',
        output: QuantizationLike | None = None,
        rounding: Literal['double_f32', 'double', 'single', 'float'] = 'double_f32',
        activation: str | Mapping[str, float | None] | None = None,
        activation_input: QuantizationLike | None = None,
        multiplier: int | Sequence[int] | None = None,
        shift: int | Sequence[int] | None = None,
        c: TensorLike | None = None,
        bias: TensorLike | None = None,
        alpha: float = 1.0,
        beta: float = 1.0,
        transpose_a: bool = False,
        transpose_b: bool = False,
        top_k: int) -> dict[str, Tensor]:
        """`activation(alpha·AB + beta·c + bias)` in float32, or an exact product of 8-bit matrices."""
    async def conv(self, input: TensorLike, weights: TensorLike, *,
        device: str = 'auto',
        output: QuantizationLike | None = None,
        rounding: Literal['double_f32', 'double', 'single', 'float'] = 'double_f32',
        activation: str | Mapping[str, float | None] | None = None,
        activation_input: QuantizationLike | None = None,
        multiplier: int | Sequence[int] | None = None,
        shift: int | Sequence[int] | None = None,
        bias: TensorLike | None = None,
        layout: Literal['NCHW', 'NHWC'] = 'NCHW',
        weights_layout: Literal['OIHW', 'OHWI', 'HWIO', 'IHWO'] | None = None,
        strides: int | Sequence[int] = (1, 1),
        dilations: int | Sequence[int] = (1, 1),
        pads: int | Sequence[int] | str = (0, 0, 0, 0),
        groups: int = 1) -> Tensor:
        """Convolution with strides, dilation, uneven padding and groups, depthwise included."""
    async def concat(self, inputs: Sequence[TensorLike], *,
        device: str = 'auto',
        axis: int | None = None,
        layout: Literal['NCHW', 'NHWC'] = 'NCHW',
        border: Literal['acl', 'zero'] | None = None,
        output: QuantizationLike | None = None) -> Tensor:
        """Joins tensors along an axis. Inputs whose quantization differs are requantized."""
    async def qlstm(self, input: TensorLike, *,
        device: str = 'auto',
        weights: str | None = None,
        output_state_in: TensorLike | None = None,
        cell_state_in: TensorLike | None = None,
        input_to_input_weights: TensorLike | None = None,
        input_to_forget_weights: TensorLike | None = None,
        input_to_cell_weights: TensorLike | None = None,
        input_to_output_weights: TensorLike | None = None,
        recurrent_to_input_weights: TensorLike | None = None,
        recurrent_to_forget_weights: TensorLike | None = None,
        recurrent_to_cell_weights: TensorLike | None = None,
        recurrent_to_output_weights: TensorLike | None = None,
        input_gate_bias: TensorLike | None = None,
        forget_gate_bias: TensorLike | None = None,
        cell_gate_bias: TensorLike | None = None,
        output_gate_bias: TensorLike | None = None,
        cell_to_input_weights: TensorLike | None = None,
        cell_to_forget_weights: TensorLike | None = None,
        cell_to_output_weights: TensorLike | None = None,
        input_layer_norm_weights: TensorLike | None = None,
        forget_layer_norm_weights: TensorLike | None = None,
        cell_layer_norm_weights: TensorLike | None = None,
        output_layer_norm_weights: TensorLike | None = None,
        input_intermediate_scale: float | None = None,
        forget_intermediate_scale: float | None = None,
        cell_intermediate_scale: float | None = None,
        output_intermediate_scale: float | None = None,
        projection_weights: TensorLike | None = None,
        projection_bias: TensorLike | None = None,
        hidden_state_scale: float | None = None,
        hidden_state_zero_point: int | None = None,
        input_scale: float | None = None,
        input_zero_point: int | None = None,
        cell_clip: float = 0.0,
        projection_clip: float = 0.0) -> dict[str, Tensor]:
        """An integer LSTM over a whole sequence. The states go in and come back with the request."""
    async def reduce(self, input: TensorLike, axis: int, *,
        device: str = 'auto',
        multiplier: int = 1) -> Tensor:
        """Int32 sums of raw 8-bit values along one axis, times a multiplier."""
    async def requantize(self, input: TensorLike, *,
        device: str = 'auto',
        output: QuantizationLike | None = None,
        rounding: Literal['double_f32', 'double', 'single', 'float'] = 'double_f32',
        activation: str | Mapping[str, float | None] | None = None,
        activation_input: QuantizationLike | None = None,
        multiplier: int | Sequence[int] | None = None,
        shift: int | Sequence[int] | None = None,
        bias: TensorLike | None = None,
        axis: int | None = None) -> Tensor:
        """Converts a tensor of any type to any other, with a bias and an activation on the way."""
    async def infer(self, model: str, inputs: Mapping[str, TensorLike] | None = None, *,
        device: str = 'auto',
        images: ImageSource | Iterable[ImageSource] | None = None,
        outputs: Sequence[str] | None = None,
        allow_nan: bool = False) -> dict[str, Tensor]:
        """Runs a stored model."""
