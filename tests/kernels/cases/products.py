"""Gemm and Conv, with every output stage."""

import math
from dataclasses import replace

import numpy as np

from gemmserve.kernels.buffers import FLOAT32, INT8, INT16, INT32, UINT8, Buffer, Constant
from gemmserve.kernels.reference.fixed_point import rescale_by
from gemmserve.kernels.stage import FloatStage, IntegerStage, Residual, Rule, type_range
from gemmserve.kernels.steps import Conv, Gemm
from tests.kernels.cases.draw import BYTES, family


def draw_residual(draw, output):
    dtype = output.dtype
    addend = draw.operand(draw.integers(draw.pick(dtype, dtype, *BYTES), output.shape))
    first = draw.chance()
    types = (addend.dtype, dtype) if first else (dtype, addend.dtype)
    return Residual(addend, draw.quantized_sum(*types, dtype), first)


def integer_stage(draw, output, spread):
    """A stage that takes sums of about `spread` across the output's range."""
    dtype, channels = output.dtype, output.shape[-1]
    bias = draw.parameter(draw.bias(channels, spread / 2)) if draw.chance(0.7) else None
    low, high = draw.limits(dtype)
    if dtype == INT32:
        low, high = draw.pick((low, high), (low, high), (0, high))
        return IntegerStage(bias=bias, low=low, high=high)
    residual = table = None
    if dtype in BYTES and draw.chance(0.25):
        residual = draw_residual(draw, output)
    if dtype in BYTES and draw.chance(0.2):
        table = draw.table(dtype)
    return IntegerStage(
        bias=bias,
        rescale=draw.rescale(channels, near=(high - low) / (6 * spread)),
        zero_point=draw.zero_point(dtype),
        low=low,
        high=high,
        residual=residual,
        table=table,
    )


def float_stage(draw, output, spread=1.0, from_integers=False, by_row=False):
    channels = output.shape[-1]
    low, high = draw.float_limits()
    fields = {"low": low, "high": high}
    if from_integers and draw.chance():
        fields["sum_bias"] = draw.parameter(draw.bias(channels, spread))
    if from_integers or draw.chance():
        sign = 1 if from_integers else draw.pick(1, -1)
        fields["scale"] = draw.real(0.3 / spread, 3 / spread, channels) * np.float32(sign)
    if from_integers and by_row and draw.chance():
        fields["row_scale"] = draw.operand(draw.real(0.1, 10, output.size // channels))
    if draw.chance(0.3):
        fields["addend"] = draw.operand(draw.floats(output.shape))
        fields["beta"] = draw.pick(1.0, -draw.real(0.1, 3))
    if draw.chance():
        fields["bias"] = draw.parameter(draw.floats(channels))
    return FloatStage(**fields)


def integer_fields(draw, shapes, depth, constant=0.7, style=None, by_row=False):
    """The fields that an integer Gemm and Conv share. A `style` asks for symmetric int8 weights."""
    input_shape, weight_shape, output_shape = shapes
    x = draw.integers(draw.pick(*BYTES), input_shape)
    weights = draw.integers(INT8 if style else draw.pick(INT8, *BYTES), weight_shape, style)
    input_zero, weight_zero = draw.zero_point(x.dtype), None
    if not style and draw.chance(0.3 if weights.dtype == INT8 else 0.9):
        same = np.full(output_shape[-1], draw.zero_point(weights.dtype))
        weight_zero = draw.pick(same, draw.integers(weights.dtype, len(same))).astype(INT32)
    a = np.float64(x.ravel()[:999]) - input_zero
    b = np.float64(weights.ravel()[:999]) - (0 if weight_zero is None else weight_zero.mean())
    spread = 1 + math.sqrt(depth * np.mean(a**2) * np.mean(b**2)) + depth * abs(a.mean() * b.mean())
    output = Buffer(draw.pick(UINT8, UINT8, INT8, INT8, INT16, INT32, INT32, FLOAT32), output_shape)
    if output.dtype == FLOAT32:
        stage = float_stage(draw, output, spread, from_integers=True, by_row=by_row)
    else:
        stage = integer_stage(draw, output, spread)
    return {
        "input": draw.operand(x),
        "weights": draw.operand(weights, constant),
        "input_zero_point": input_zero,
        "weight_zero_point": weight_zero,
        "stage": stage,
        "output": output,
    }


def float_fields(draw, shapes, depth, constant=0.7, by_row=False):
    input_shape, weight_shape, output_shape = shapes
    x, weights = draw.floats(input_shape), draw.floats(weight_shape, depth**-0.5)
    output = Buffer(FLOAT32, output_shape)
    match draw.pick("plain", "plain", "special", "tiny") if depth < 300 else "plain":
        case "special":
            draw.sprinkle(x, share=0.3 / depth)
            draw.sprinkle(weights, share=0.3 / depth)
        case "tiny":  # sums that are subnormal, or round to a zero of either sign
            x *= draw.real(1e-30, 1e-18, (*input_shape[:-1], 1))
            weights *= np.float32(1e-20)
    return {
        "input": draw.operand(x),
        "weights": draw.operand(weights, constant),
        "stage": float_stage(draw, output),
        "output": output,
    }


# ---------------------------------------------------------------------------------- Gemm


def gemm(draw, make_fields, m, k, n, matrices=(1, 1), **options):
    count, weight_count = matrices
    transposed = draw.chance()
    weight_shape = (weight_count, n, k) if transposed else (weight_count, k, n)
    shapes = (count, m, k), weight_shape, (count, m, n)
    step = Gemm(**make_fields(draw, shapes, k, by_row=True, **options), transposed=transposed)
    if step.input.dtype != FLOAT32 and draw.chance(0.15):
        zero_points = draw.integers(step.input.dtype, count * m).astype(INT32)
        return replace(step, input_zero_point=0, row_zero_point=draw.operand(zero_points))
    return step


def ragged_gemm(draw, make_fields):
    matrices = draw.pick(*[(1, 1)] * 6, (3, 1), (2, 2), (6, 3))
    return gemm(draw, make_fields, draw.length(70), draw.length(260), draw.length(130), matrices)


def blocked_shape(draw):
    """M, K and N, of which some pass the size of a cache block."""
    shapes = (
        (draw.many(130, 300), draw.between(200, 700), draw.between(100, 300)),
        (draw.many(30, 70), draw.between(2000, 4700), draw.between(40, 140)),
        (draw.many(600, 1100), draw.length(100), draw.between(30, 100)),
        (draw.many(20, 70), draw.length(200), draw.between(1000, 2200)),
        (draw.pick(1, 1, 2, 3, 8, 16), draw.between(500, 1100), draw.between(500, 1100)),
        (draw.pick(128, 256), draw.pick(256, 512), draw.pick(128, 256)),
    )
    return draw.pick(*shapes)


@family(150)
def gemm_integer(draw):
    return ragged_gemm(draw, integer_fields)


@family(60)
def gemm_usual_stages(draw):
    """Symmetric weights, columns in fours and a plain stage, which kernels take short cuts for."""
    m, k, n = draw.between(17, 300), draw.length(300), 4 * draw.length(80)
    x = draw.integers(draw.pick(*BYTES), (1, m, k), "uniform")
    output, spread = Buffer(draw.pick(*BYTES, *BYTES, INT32), (1, m, n)), 8000 * math.sqrt(k)
    stage = replace(integer_stage(draw, output, spread), table=None, residual=None)
    if draw.chance(0.8):
        stage = replace(stage, bias=draw.parameter(draw.rng.normal(0, spread, n).astype(INT32)))
    if output.dtype != INT32:
        rule = draw.pick(Rule.FLOAT, *Rule)
        stage = replace(stage, rescale=rescale_by(rule, draw.real(20 / spread, 90 / spread, n)))
        if rule == Rule.FLOAT and draw.chance():
            stage = replace(stage, residual=draw_residual(draw, output))
    return Gemm(
        input=draw.operand(x),
        weights=draw.parameter(draw.integers(INT8, (1, k, n), "uniform")),
        input_zero_point=128 * (x.dtype == UINT8),
        stage=stage,
        output=output,
    )


@family(50)
def gemm_float(draw):
    return ragged_gemm(draw, float_fields)


@family(6)
def gemm_float_ties(draw):
    """Each second term lands just beside a tie, where rounding through float64 goes wrong."""
    m, n = draw.length(20), draw.length(70)
    odd = 1 + np.float32(2**-23) * (2 * draw.rng.integers(1 << 20, size=m) + 1)
    x = np.stack([odd, np.full(m, 1 + 2**-23)], axis=1)
    weights = np.stack([np.ones(n), draw.rng.choice([1, -1], n) * (2**-24 - 2**-47)])
    return Gemm(
        input=draw.input(np.float32(x[None])),
        weights=draw.parameter(np.float32(weights[None] * 2.0 ** draw.rng.integers(-90, 90, n))),
        stage=FloatStage(),
        output=Buffer(FLOAT32, (1, m, n)),
    )


@family(40)
def gemm_ties(draw):
    """The bias puts each channel at a tie, and the rows step across it."""
    dtype, n = draw.pick(UINT8, INT8, INT16), draw.length(130)
    multipliers = draw.multipliers(n, near=draw.real(2**-16, 2))
    low, high = type_range(dtype)
    stage = IntegerStage(
        bias=draw.parameter(draw.beside_ties(multipliers, dtype, n)),
        rescale=rescale_by(draw.pick(*Rule), multipliers),
        zero_point=(low + high) // 2 + draw.between(0, 1),
        low=low,
        high=high,
    )
    return Gemm(
        input=draw.input(np.arange(-4, 5, dtype=INT8).reshape(1, 9, 1)),
        weights=draw.parameter(np.ones((1, 1, n), INT8)),
        stage=stage,
        output=Buffer(dtype, (1, 9, n)),
    )


@family(10)
def gemm_deepest_large(draw):
    """Sums that only just fit int32, though their partial terms may not."""
    depth, operands = 33_025, []
    for count in (draw.pick(1, 7), draw.pick(1, 5)):
        dtype = draw.pick(*BYTES)
        value, zero_point = type_range(dtype)[:: draw.pick(1, -1)]
        operands.append((np.full((1, count, depth), value, dtype), zero_point))
    (x, input_zero), (weights, weight_zero) = operands
    output = Buffer(draw.pick(INT32, INT32, INT16), (1, x.shape[1], weights.shape[1]))
    return Gemm(
        input=draw.input(x),
        weights=draw.parameter(weights),
        transposed=True,
        input_zero_point=input_zero,
        weight_zero_point=np.full(weights.shape[1], weight_zero, INT32),
        stage=integer_stage(draw, output, 2**31),
        output=output,
    )


@family(14)
def gemm_integer_large(draw):
    return gemm(draw, integer_fields, *blocked_shape(draw))


@family(8)
def gemm_trained_weights_large(draw):
    """Few weights are large, which some kernels exploit."""
    shape = draw.many(128, 270), draw.between(100, 900), draw.between(30, 200)
    return gemm(draw, integer_fields, *shape, constant=1, style="gaussian")


@family(8)
def gemm_float_large(draw):
    return gemm(draw, float_fields, *blocked_shape(draw))


@family(10)
def gemm_shared_weights(draw):
    """One constant under several shapes, input types, zero points and stages."""
    k, n = draw.length(70), draw.length(70)
    weights = Constant.of(draw.integers(draw.pick(*BYTES), k * n))
    steps = []
    for _ in range(4):
        step = gemm(draw, integer_fields, draw.length(40), *draw.pick((k, n), (n, k)), constant=1)
        zero_points = draw.integers(weights.dtype, step.output.shape[-1]).astype(INT32)
        shared = weights.reshape(*step.weights.shape)
        steps.append(replace(step, weights=shared, weight_zero_point=draw.pick(None, zero_points)))
    return steps


# ---------------------------------------------------------------------------------- Conv


def conv(draw, make_fields, image, filters, groups=1, geometry=(), **options):
    """`geometry` fixes the window's size, strides and dilations, as far as it goes."""
    batch, height, width, channels = image
    window, plane = draw.window(height, width, *geometry)
    weight_shape = (filters, *window.size, channels // groups)
    shapes = image, weight_shape, (batch, *plane, filters)
    fields = make_fields(draw, shapes, math.prod(weight_shape[1:]), **options)
    return Conv(**fields, window=window, groups=groups)


def ragged_conv(draw, make_fields):
    groups = draw.pick(1, 1, 1, 2, 3)
    image = draw.pick(1, 1, 2, 3), draw.length(12), draw.length(17), groups * draw.length(34)
    return conv(draw, make_fields, image, groups * draw.length(34), groups)


def depthwise_conv(draw, make_fields):
    channels = draw.length(100)
    image = draw.pick(1, 1, 2), draw.length(12), draw.length(17), channels
    return conv(draw, make_fields, image, channels * draw.pick(1, 1, 1, 2, 3), channels)


def three_by_three(draw, make_fields, **options):
    """Stride 1 and constant weights, as Winograd's method needs."""
    side, channels = draw.pick((7, 256), (14, 128), (28, 64), (40, 32), (14, 64))
    height, width = (side + draw.pick(0, 0, -1, 1, 3) for _ in range(2))
    depth, filters = (channels + draw.pick(0, 0, 0, -3, 1, 16) for _ in range(2))
    image, geometry = (draw.many(1, 2), height, width, depth), ((3, 3), (1, 1), (1, 1))
    return conv(draw, make_fields, image, filters, 1, geometry, constant=1, **options)


def network_layer(draw, make_fields):
    """Layers that often have kernels of their own: stems, 1×1, strided and depthwise."""
    side, channels, filters, groups, size, stride = draw.pick(
        (64, 3, 64, 1, 7, 2),
        (64, 3, 32, 1, 3, 2),
        (28, 64, 128, 1, 1, 1),
        (28, 96, 72, 1, 1, 2),
        (28, 64, 96, 1, 3, 2),
        (28, 144, 144, 144, 3, 1),
        (42, 96, 96, 96, 3, 2),
        (14, 240, 240, 240, 5, 1),
        (14, 128, 128, 32, 3, 1),
    )
    image = draw.many(1, 2), side + draw.between(-1, 1), side + draw.between(-1, 1), channels
    geometry = (size, size), (stride, stride), (1, 1)
    return conv(draw, make_fields, image, filters, groups, geometry, constant=1)


@family(80)
def conv_integer(draw):
    return ragged_conv(draw, integer_fields)


@family(30)
def conv_float(draw):
    return ragged_conv(draw, float_fields)


@family(12)
def conv_dilated(draw):
    """As in DeepLab, where most taps lie in the padding."""
    dilations = draw.pick(1, 2, 6, 12), draw.pick(1, 3, 6, 18)
    image = draw.pick(1, 2), draw.between(7, 15), draw.between(7, 15), 32
    make_fields = (float_fields, integer_fields)[draw.index % 2]
    geometry = (3, 3), (draw.pick(1, 1, 2), 1), dilations
    return conv(draw, make_fields, image, draw.length(40), 1, geometry, constant=1)


@family(40)
def conv_depthwise_integer(draw):
    return depthwise_conv(draw, integer_fields)


@family(20)
def conv_depthwise_float(draw):
    return depthwise_conv(draw, float_fields)


@family(16)
def conv_3x3_integer_large(draw):
    style = draw.pick("gaussian", "gaussian", "extreme", "pinned", None)
    return three_by_three(draw, integer_fields, style=style)


@family(5)
def conv_3x3_float_large(draw):
    return three_by_three(draw, float_fields)


@family(18)
def conv_layers_integer_large(draw):
    return network_layer(draw, integer_fields)


@family(9)
def conv_layers_float_large(draw):
    return network_layer(draw, float_fields)
