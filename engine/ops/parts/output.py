"""The fields that say what a result should be: `output`, `rounding`, `activation` and others."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any

import numpy as np
from pydantic import Field, PlainValidator, WithJsonSchema, model_validator

from gemmserve.engine.compile.builder import Builder, Value, check_size
from gemmserve.engine.compile.operator import Accepts, Operator, Options, cased
from gemmserve.engine.errors import GemmserveError, invalid, nested
from gemmserve.engine.ops.parts.activation import NONE, Activation, ActivationField
from gemmserve.engine.ops.parts.rescale import Rounding, given_rescale
from gemmserve.engine.tensors.dtypes import type_name
from gemmserve.engine.tensors.tensor import (
    TensorInfo,
    is_whole,
    quantization_of,
    reshaped,
    transposed,
)
from gemmserve.kernels.buffers import FLOAT32, INT32, Array, DType
from gemmserve.kernels.stage import Rescale
from gemmserve.kernels.steps import Curve, Lookup, Pointwise


def _one_or_list(kind: str) -> WithJsonSchema:
    return WithJsonSchema({"anyOf": [{"type": kind}, {"type": "array", "items": {"type": kind}}]})


def _whole_numbers(low: int, high: int) -> PlainValidator:
    def parse(value: Any) -> Array:
        listed = value.tolist() if isinstance(value, np.ndarray) else value
        numbers = listed if isinstance(listed, list) else [listed]
        if not numbers or not all(is_whole(one) and low <= one <= high for one in numbers):
            raise ValueError(f"must be a whole number from {low} to {high}, or a list of them")
        return np.array(numbers, INT32)

    return PlainValidator(parse)


_Integers = Annotated[Any, Accepts("int | Sequence[int] | None"), _one_or_list("integer")]


class Quantization(Options):
    """An element type and its quantization: `real = scale × (q − zero_point)`."""

    # TensorInfo checks these, once the shape that they belong to is known.
    dtype: Annotated[Any, WithJsonSchema({"type": "string"})] = None
    scale: Annotated[Any, _one_or_list("number")] = None
    zero_point: Annotated[Any, _one_or_list("integer")] = None
    axis: int | None = None

    @model_validator(mode="before")
    @classmethod
    def _shorthands(cls, value: Any) -> Any:
        if isinstance(value, TensorInfo):
            return {"dtype": value.dtype, **quantization_of(value)}
        if isinstance(value, dict):  # a result's description, sent back: its shape is inferred
            return {key: item for key, item in value.items() if key != "shape"}
        return {"dtype": value} if isinstance(value, str) or type_name(value) else value

    def describe(self, shape: Sequence[int], dtype: DType | None, field: str) -> TensorInfo:
        """These fields on a tensor of `shape`. `dtype` serves if they name no type."""
        check_size(shape)
        if self.dtype is None and dtype is None:
            raise invalid(f"{field}.dtype", "is missing; use uint8, int8 or int16", "missing_field")
        if str(type_name(self.dtype) or self.dtype).strip().lower() in ("uint16", "u16"):
            raise invalid(f"{field}.dtype", "is uint16, which only models give; use int16 or int32")
        try:
            chosen: Any = dtype if self.dtype is None else self.dtype
            return TensorInfo(shape, chosen, self.scale, self.zero_point, self.axis)
        except GemmserveError as error:
            raise nested(field, error) from None


QuantizationField = Annotated[Quantization, Accepts("QuantizationLike")]


@dataclass(frozen=True)
class Epilogue:
    """How sums become a result: what the output stage makes, and a curve that may follow it."""

    staged: TensorInfo
    final: TensorInfo
    activation: Activation
    rounding: Rounding = "double_f32"
    given: tuple[Array, Array] | None = None  # multipliers and shifts, in place of the scales

    @property
    def is_raw(self) -> bool:
        """Whether the result is int32 values as they are, not rescaled."""
        return self.final.dtype == INT32 and self.final.scale is None and not self.given

    def given_rescale(self, channels: int) -> Rescale | None:
        return self.given and given_rescale(self.rounding, *self.given, channels)

    def check_multipliers(self, of_integers: bool) -> None:
        """Given multipliers need integers, with an integer bias if any."""
        if self.given and not of_integers:
            raise invalid("multiplier", "is for integers, but an operand or the bias is float32")

    def changed(self, change: Callable[[TensorInfo], TensorInfo]) -> Epilogue:
        return replace(self, staged=change(self.staged), final=change(self.final))

    def transposed(self, order: Sequence[int]) -> Epilogue:
        return self.changed(lambda info: transposed(info, order))

    def reshaped(self, shape: Sequence[int]) -> Epilogue:
        return self.changed(lambda info: reshaped(info, shape, info.axis))

    def apply_curve(self, builder: Builder, staged: Value) -> Value:
        activation = self.activation
        if activation.curve == Curve.IDENTITY:
            return staged
        output = builder.allocate(self.final.dtype, self.final.shape)
        if self.final.dtype == FLOAT32:
            builder.emit(
                Pointwise(
                    input=staged.buffer.reshape(1, -1),
                    curve=activation.curve,
                    slope=activation.slope,
                    output=output.reshape(1, -1),
                )
            )
        else:
            table = activation.table(self.staged, self.final)
            builder.emit(Lookup(input=staged.buffer, table=table, output=output))
        return Value(output, self.final)


class StagedOperator(Operator):
    """An operator that ends in the output stage."""

    output: QuantizationField = Field(
        default_factory=Quantization,
        description="The result's type and quantization. Left out, floats give float32 and "
        "integers give int32 accumulators.",
    )
    rounding: Annotated[Rounding, cased(str.lower)] = Field(
        "double_f32",
        description="How integers are rescaled: `double_f32` as Compute Library does, `double` as "
        "LiteRT's reference, `single` as its single-rounding builds, `float` as ONNX Runtime.",
    )
    activation: ActivationField = Field(
        default_factory=lambda: NONE, description="Bounds are in real units."
    )
    activation_input: QuantizationField | None = Field(
        None,
        description="For a quantized result of `sigmoid`, `tanh`, `hard_swish` or `leaky_relu`: "
        "the scale and zero point before the activation.",
    )
    multiplier: Annotated[_Integers, _whole_numbers(0, 2**31 - 1)] = Field(
        None,
        description="With `shift`, in place of the scales: integers are rescaled by "
        "`multiplier / 2^(31 + shift)`. One, or one for each channel.",
    )
    shift: Annotated[_Integers, _whole_numbers(-30, 31)] = Field(
        None, description="To the right, as in Compute Library. A negative one is to the left."
    )

    def epilogue(self, shape: Sequence[int], default: DType) -> Epilogue:
        if self.multiplier is not None or self.shift is not None:
            return self._with_multipliers(shape)
        scaled = self.output.scale is not None or self.output.zero_point is not None
        final = self.output.describe(shape, None if scaled else default, "output")
        if final.dtype != FLOAT32 and final.scale is None and (final.dtype != INT32 or scaled):
            complaint = f"is missing; a result in {final.dtype} needs one"
            raise invalid("output.scale", complaint, "missing_field")
        return Epilogue(self._before_curve(final), final, self.activation, self.rounding)

    def _with_multipliers(self, shape: Sequence[int]) -> Epilogue:
        for field, value in ("multiplier", self.multiplier), ("shift", self.shift):
            if value is None:
                raise invalid(field, "is missing; send multiplier and shift", "missing_field")
        final, activation = self.output.describe(shape, None, "output"), self.activation
        if final.dtype == FLOAT32:
            raise invalid("multiplier", "is for an integer output; leave it out, or change that")
        unitless = activation in (NONE, Activation(low=0.0))
        if final.scale is None and not unitless:
            raise invalid("output.scale", "is missing; this activation needs it", "missing_field")
        given = self.multiplier, self.shift
        return Epilogue(self._before_curve(final), final, activation, self.rounding, given)

    def _before_curve(self, final: TensorInfo) -> TensorInfo:
        field = "activation_input"
        if self.activation.curve == Curve.IDENTITY or final.dtype == FLOAT32:
            if self.activation_input is not None:
                complaint = (
                    "goes with a quantized output of sigmoid, tanh, hard_swish or leaky_relu"
                )
                raise invalid(field, complaint)
            return final
        if final.dtype == INT32:
            raise invalid("activation", "needs an output in float32, uint8, int8 or int16")
        if self.activation_input is None or self.activation_input.scale is None:
            complaint = "is missing; give the scale and zero point before the activation"
            raise invalid(field, complaint, "missing_field")
        staged = self.activation_input.describe(final.shape, final.dtype, field)
        if staged.dtype.itemsize != final.dtype.itemsize:
            raise invalid(f"{field}.dtype", f"must be as wide as the output's {final.dtype}")
        for name, info in ((field, staged), ("output", final)):
            if info.axis is not None:
                raise invalid(f"{name}.axis", "cannot be used with this activation; use one scale")
        return staged
