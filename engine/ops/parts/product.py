"""What `gemm` and `conv` share: their operands' types and their output stage."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from gemmserve.engine.compile.builder import Builder, Value
from gemmserve.engine.errors import GemmserveError, invalid
from gemmserve.engine.ops.parts.activation import NONE, Activation
from gemmserve.engine.ops.parts.bias import bias_buffer
from gemmserve.engine.ops.parts.convert import from_floats, rescale, unit_of
from gemmserve.engine.ops.parts.output import Epilogue
from gemmserve.engine.ops.parts.rescale import derive_rescale, is_normalized
from gemmserve.engine.tensors.dtypes import is_8_bit
from gemmserve.engine.tensors.quantization import is_normal
from gemmserve.engine.tensors.tensor import TensorInfo
from gemmserve.kernels.buffers import FLOAT32, INT32, Array, Buffer, Constant, DType, Shape
from gemmserve.kernels.stage import FloatStage, IntegerStage, OutputStage, type_range
from gemmserve.kernels.steps import Step


@dataclass(frozen=True, kw_only=True)
class Sums:
    """A product that waits for its output stage. Its channels are its last axis."""

    shape: Shape
    step: Callable[[OutputStage, Buffer], Step]
    fields: tuple[str, str]  # the names of the two operands
    dtype: DType  # float32 or int32
    input_scale: Array | None = None  # shaped to broadcast against the sums, as the next is
    weight_scale: Array | None = None
    row_scale: Buffer | None = None  # for a float input that was quantized row by row
    float_stage: FloatStage = FloatStage()  # noqa: RUF009

    @property
    def of_integers(self) -> bool:
        """Whether both operands came so."""
        return self.dtype == INT32 and self.row_scale is None

    def emit(self, builder: Builder, stage: OutputStage, info: TensorInfo) -> Value:
        output = builder.allocate(info.dtype, self.shape)
        builder.emit(self.step(stage, output))
        return Value(output, info)

    def scales(self) -> tuple[Array, Array]:
        for field, scale in zip(self.fields, (self.input_scale, self.weight_scale), strict=True):
            if scale is None:
                complaint = "is missing; only the int32 product of two integer tensors needs none"
                raise invalid(f"{field}.scale", complaint, "missing_field")
        assert self.input_scale is not None and self.weight_scale is not None
        return self.input_scale, self.weight_scale

    def known_scales(self) -> tuple[Array, Array] | None:
        return None if self.input_scale is None or self.weight_scale is None else self.scales()

    def is_real_with(self, bias: Value | None) -> bool:
        """Whether the output stage must work in real values."""
        return not self.of_integers or (bias is not None and bias.dtype == FLOAT32)

    def per_channel(self, values: Array) -> Array:
        return np.broadcast_to(values.reshape(-1), self.shape[-1:]).copy()


def check_types(input: Value, weights: Value, fields: tuple[str, str]) -> None:
    for field, value in zip(fields, (input, weights), strict=True):
        if value.dtype != FLOAT32 and not is_8_bit(value.dtype):
            complaint = "is an integer type over 8 bits; convert it to float32, or to uint8 or int8"
            raise invalid(f"{field}.dtype", complaint)
    if weights.dtype == FLOAT32 and input.dtype != FLOAT32:
        complaint = f"is float32, but {fields[0]} is {input.dtype}; make both floats or both 8-bit"
        raise invalid(f"{fields[1]}.dtype", complaint)


def check_depth(depth: int, input: TensorInfo, weights: TensorInfo, field: str) -> None:
    """Refuses a sum of products that might not fit int32, whatever the data."""
    limit = (2**31 - 1) // (_largest_offset(input) * _largest_offset(weights))
    if depth > limit:
        complaint = f"makes sums of {depth} products, which could overflow int32"
        raise invalid(field, f"{complaint}; with these zero points at most {limit} are safe")


def _largest_offset(info: TensorInfo) -> int:
    """The largest `|q − zero_point|`."""
    low, high = type_range(info.dtype)
    return max(int(np.max(info.zero_point)) - low, high - int(np.min(info.zero_point)))


def weight_zero_points(weights: TensorInfo, channels: int) -> Array | None:
    if not np.any(weights.zero_point):
        return None
    return np.broadcast_to(weights.zero_point, (channels,)).astype(INT32)


def channel_scales(info: TensorInfo, rank: int) -> Array | None:
    """A tensor's one scale, or its scale for each channel, to broadcast against the sums."""
    return None if info.scale is None else np.reshape(info.scale, (1,) * (rank - 1) + (-1,))


def finish(builder: Builder, sums: Sums, bias: Value | None, epilogue: Epilogue) -> Value:
    """Emits the product, with as much as possible of what `epilogue` asks for fused into it.

    `bias` has been through `typed_bias`.
    """
    offsets = bias_buffer(bias, sums.shape[-1], _bias_unit(sums, bias))
    epilogue.check_multipliers(not sums.is_real_with(bias))
    if epilogue.staged.dtype == FLOAT32:
        return epilogue.apply_curve(
            builder, _to_floats(builder, sums, offsets, epilogue.activation)
        )
    if sums.is_real_with(bias):
        if epilogue.is_raw:
            raise no_accumulators(sums)
        return from_floats(builder, _to_floats(builder, sums, offsets, NONE), epilogue, "output")
    if epilogue.is_raw:
        return _to_accumulators(builder, sums, offsets, epilogue)
    return epilogue.apply_curve(builder, _to_integers(builder, sums, offsets, epilogue))


def from_accumulators(builder: Builder, sums: Sums, values: Value, epilogue: Epilogue) -> Value:
    """An integer result, made in steps of its own from some columns of the sums, or all."""
    if epilogue.is_raw and epilogue.activation == NONE:
        return values
    scales = sums.known_scales() if epilogue.is_raw else sums.scales()
    staged = rescale(builder, values, scales, epilogue)
    if epilogue.is_raw:
        return Value(staged.buffer, values.info)
    return epilogue.apply_curve(builder, staged)


def no_accumulators(sums: Sums) -> GemmserveError:
    complaint = f"is int32, but {sums.fields[0]} is float32; leave it out, or give a scale"
    return invalid("output.dtype", complaint)


def _bias_unit(sums: Sums, bias: Value | None) -> Array | None:
    scales = sums.known_scales()
    if scales is None or bias is None or bias.info.scale is None:
        return None
    extremes = np.array([[scales[0].min()], [scales[0].max()]], np.float64)
    unit: Array = extremes * scales[1].reshape(1, -1)
    return unit


def _to_floats(builder: Builder, sums: Sums, bias: Buffer | None, clamp: Activation) -> Value:
    stage = replace(sums.float_stage, low=clamp.low, high=clamp.high)
    if bias is not None:
        stage = replace(stage, sum_bias=bias) if bias.dtype == INT32 else replace(stage, bias=bias)
    if sums.dtype == INT32:
        input_scale, weight_scale = sums.scales()
        row_scale = sums.row_scale
        if input_scale.size > 1:
            rows = builder.broadcast(Constant.of(input_scale), (*sums.shape[:-1], 1))
            row_scale = rows.reshape(-1)
        scale = weight_scale if row_scale else unit_of(input_scale, weight_scale)
        stage = replace(stage, scale=sums.per_channel(scale), row_scale=row_scale)
    return sums.emit(builder, stage, TensorInfo(sums.shape))


def _to_accumulators(
    builder: Builder, sums: Sums, bias: Buffer | None, epilogue: Epilogue
) -> Value:
    info, clamp = _accumulator_info(sums), epilogue.activation
    if not clamp.has_real_bounds:
        low, high = np.clip([clamp.low, clamp.high], *type_range(INT32))
        return sums.emit(builder, IntegerStage(bias=bias, low=int(low), high=int(high)), info)
    return from_accumulators(builder, sums, Value(_raw(builder, sums, bias).buffer, info), epilogue)


def _to_integers(builder: Builder, sums: Sums, bias: Buffer | None, epilogue: Epilogue) -> Value:
    info, given = epilogue.staged, epilogue.given_rescale(sums.shape[-1])
    by_channel = is_normalized(given) if given else sums.scales()[0].size == 1
    if not by_channel or info.axis is not None or info.dtype == INT32:
        scales = None if given else sums.scales()
        return rescale(builder, _raw(builder, sums, bias), scales, epilogue)
    scale = np.asarray(1 if info.scale is None else info.scale)
    levels = epilogue.activation.levels(info.dtype, scale, np.asarray(info.zero_point))
    multipliers = given or derive_rescale(
        epilogue.rounding, sums.scales()[0].reshape(1), sums.per_channel(sums.scales()[1]), scale
    )
    stage = IntegerStage(
        bias=bias,
        rescale=multipliers,
        zero_point=int(levels.zero_point),
        low=int(levels.low),
        high=int(levels.high),
    )
    return sums.emit(builder, stage, info)


def _raw(builder: Builder, sums: Sums, bias: Buffer | None) -> Value:
    low, high = type_range(INT32)
    stage = IntegerStage(bias=bias, low=low, high=high)
    return sums.emit(builder, stage, TensorInfo(sums.shape, INT32))


def _accumulator_info(sums: Sums) -> TensorInfo:
    """Accumulators state their scale where one list can, so that they can be sent back."""
    scales = sums.known_scales()
    if scales is not None and min(scale.size for scale in scales) == 1:
        with np.errstate(over="ignore", under="ignore"):
            unit = scales[0] * scales[1]
        if is_normal(unit):
            return TensorInfo(sums.shape, INT32, unit.reshape(-1), axis=int(np.argmax(unit.shape)))
    return TensorInfo(sums.shape, INT32)
