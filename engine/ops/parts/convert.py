"""The output stage as steps of its own: between floats and integers, and among integers."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from gemmserve.engine.compile.builder import Builder, Value
from gemmserve.engine.compile.terms import Term, clamp
from gemmserve.engine.errors import invalid
from gemmserve.engine.ops.parts.activation import NONE, Activation
from gemmserve.engine.ops.parts.fixed_point import rescaled
from gemmserve.engine.ops.parts.output import Epilogue
from gemmserve.engine.ops.parts.rescale import derive_rescale, is_normalized
from gemmserve.engine.tensors.tensor import TensorInfo, along_axis
from gemmserve.kernels.buffers import FLOAT32, INT32, Array, Buffer, Shape
from gemmserve.kernels.stage import Rescale, type_range
from gemmserve.kernels.steps import Dequantize, Levels, Pointwise, Quantize, Requantize


def quantize(
    builder: Builder,
    source: Buffer,
    info: TensorInfo,
    label: str,
    activation: Activation = NONE,
    ties_away: bool = False,
) -> Value:
    """`label` is the field to blame for a NaN."""
    view, (scale, zero_point) = _by_channel(builder, info.shape, *_parameters(info))
    output = builder.allocate(info.dtype, info.shape)
    builder.emit(
        Quantize(
            input=source.reshape(*view),
            scale=scale,
            levels=activation.levels(info.dtype, scale, zero_point),
            ties_away=ties_away,
            label=label,
            output=output.reshape(*view),
        )
    )
    return Value(output, info)


def dequantize(builder: Builder, source: Value, bias: Buffer | None = None) -> Value:
    view, (scale, zero_point) = _by_channel(builder, source.shape, *_parameters(source.info))
    output = builder.allocate(FLOAT32, source.shape)
    builder.emit(
        Dequantize(
            input=source.buffer.reshape(*view),
            input_zero_point=zero_point,
            bias=bias,
            scale=scale,
            output=output.reshape(*view),
        )
    )
    return Value(output, TensorInfo(source.shape))


def rescale(
    builder: Builder,
    source: Value,
    scales: tuple[Array, Array] | None,
    epilogue: Epilogue,
    bias: Buffer | None = None,
    axis: int = -1,
) -> Value:
    """From integers whose unit is the product of `scales`, each shaped to broadcast.

    Multipliers that `epilogue` was given take their place, and lie along `axis`.
    """
    info, one = epilogue.staged, np.ones((1,) * source.rank, FLOAT32)
    if scales is None and epilogue.is_raw and epilogue.activation.has_real_bounds:
        raise invalid("activation", "has bounds in real units, so every operand needs a scale")
    factors, rule = scales or (one, one), None
    if epilogue.given:
        lengths = list(one.shape)
        if any(values.size > 1 for values in epilogue.given) and lengths:
            lengths[axis] = source.shape[axis]
        given = epilogue.given_rescale(math.prod(lengths))
        assert given
        factors = given.multiplier.reshape(lengths), given.exponent.reshape(lengths)
        rule = given.rule
    view, (first, second, source_zero, scale, zero_point) = _by_channel(
        builder, info.shape, *factors, _parameters(source.info)[1], *_parameters(info)
    )
    if epilogue.is_raw:
        multipliers, scale = None, unit_of(first, second)
    elif rule is None:
        multipliers = derive_rescale(epilogue.rounding, first, second, scale)
    else:
        multipliers = Rescale(rule, first, second)
    step = Requantize(
        input=source.buffer.reshape(*view),
        input_zero_point=source_zero,
        bias=bias,
        rescale=multipliers,
        levels=epilogue.activation.levels(info.dtype, scale, zero_point),
        output=builder.allocate(info.dtype, view),
    )
    plain = rule is None or not multipliers or is_normalized(multipliers)
    output = builder.emit(step) if plain else _with_short_multipliers(builder, step)
    return Value(output.reshape(*info.shape), info)


def _with_short_multipliers(builder: Builder, step: Requantize) -> Buffer:
    """What the step would give, if it took multipliers under 2^30."""
    rescale, levels, (least, most) = step.rescale, step.levels, type_range(INT32)
    assert rescale
    zero, low, high = (np.full_like(levels.low, number) for number in (0, least, most))
    whole, sums = Levels(zero_point=zero, low=low, high=high), Buffer(INT32, step.output.shape)
    builder.emit(replace(step, rescale=None, levels=whole, output=sums))
    x = rescaled(Term.of(sums), rescale.multiplier[:, None], rescale.exponent[:, None])
    offset = levels.zero_point[:, None].astype(np.int64)
    bounds = (np.clip(bound[:, None] - offset, least, most) for bound in (levels.low, levels.high))
    return builder.compute(clamp(x, *map(Term.of, bounds)) + Term.of(offset), step.output.dtype)


def from_floats(builder: Builder, source: Value, epilogue: Epilogue, label: str) -> Value:
    """The activation and the quantization that `epilogue` asks for."""
    if epilogue.staged.dtype == FLOAT32:
        staged = add_and_clamp(builder, source, None, epilogue.activation)
    else:
        staged = quantize(builder, source.buffer, epilogue.staged, label, epilogue.activation)
    return epilogue.apply_curve(builder, staged)


def add_and_clamp(builder: Builder, source: Value, bias: Buffer | None, clamp: Activation) -> Value:
    """Of floats, along which the bias repeats."""
    if bias is None and (clamp.low, clamp.high) == (NONE.low, NONE.high):
        return source
    view = (-1, bias.size) if bias else (1, -1)
    output = builder.allocate(FLOAT32, source.shape)
    builder.emit(
        Pointwise(
            input=source.buffer.reshape(*view),
            bias=bias,
            low=clamp.low,
            high=clamp.high,
            output=output.reshape(*view),
        )
    )
    return Value(output, source.info)


def unit_of(first: Array, second: Array, field: str = "output") -> Array:
    """The real value of one step of an accumulator."""
    with np.errstate(over="ignore", under="ignore"):
        unit: Array = first * second
    if not np.all((unit >= np.finfo(FLOAT32).smallest_normal) & np.isfinite(unit)):
        raise invalid(field, "has a unit, the product of the scales, that float32 cannot hold")
    return unit


def _parameters(info: TensorInfo) -> tuple[Array, Array]:
    scale = np.float32(1) if info.scale is None else info.scale
    return along_axis(info, scale), along_axis(info, info.zero_point).astype(INT32)


def _by_channel(builder: Builder, shape: Shape, *parameters: Array) -> tuple[Shape, list[Array]]:
    """Sees a tensor as [outer, C, inner], where C spans the axes on which a parameter varies."""
    varying = [axis for array in parameters for axis, n in enumerate(array.shape) if n > 1]
    first, end = min(varying, default=0), max(varying, default=-1) + 1
    span = (1,) * first + shape[first:end] + (1,) * (len(shape) - end)
    channels = math.prod(span)
    builder.reserve_scales(channels)
    view = (math.prod(shape[:first]), channels, math.prod(shape[end:]))
    return view, [np.broadcast_to(array, span).flatten() for array in parameters]
