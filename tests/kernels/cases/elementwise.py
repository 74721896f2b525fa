"""The steps that move, convert or map elements one by one."""

import math

import numpy as np

from gemmserve.kernels import steps
from gemmserve.kernels.buffers import FLOAT32, INT8, INT16, INT32, Buffer
from gemmserve.kernels.reference.fixed_point import rescale_by
from gemmserve.kernels.stage import Rule, type_range
from tests.kernels.cases.draw import BYTES, INTEGERS, SPECIAL_FLOATS, TYPES, family

NUMBERS = [value for value in SPECIAL_FLOATS if not math.isnan(value)]
FINITE = [value for value in SPECIAL_FLOATS if math.isfinite(value)]


def matrix_shape(draw, large):
    if large:
        shape = draw.many(600, 900), draw.between(300, 500)
        return draw.pick(shape, shape, (1, math.prod(shape)), (math.prod(shape) // 3, 3))
    return draw.length(20), draw.length(300)


def channel_shape(draw, large):
    """[outer, C, inner]: one scale, or one along the first, a middle or the last axis."""
    rows, columns = matrix_shape(draw, large)
    if large and max(rows, columns) > 10_000:
        return rows, 1, columns
    middle = max(rows // 5, 2), 5, columns
    return draw.pick(
        (1, 1, rows * columns), (rows, 1, columns), (1, rows, columns), middle, (rows, columns, 1)
    )


@family(60)
def copy(draw, large=False):
    """Transposes, broadcasts and strided reads."""
    rank = draw.between(2, 4) if large else draw.pick(1, 2, 2, 3, 3, 4, 5, 8)
    if large:
        shape = [draw.between(side := round(200_000 ** (1 / rank)), side + 9) for _ in range(rank)]
    else:
        shape = [draw.length(round(20_000 ** (1 / rank))) for _ in range(rank)]
    if rank > 1 and draw.chance(0.2):
        shape[-2] = 3  # colour planes
    strides = [math.prod(shape[axis + 1 :]) for axis in range(rank)]
    axes = [(shape[axis], strides[axis]) for axis in draw.rng.permutation(rank)]
    for axis, (length, stride) in enumerate(axes):
        if draw.chance(0.2):
            axes[axis] = draw.pick((length, 0), ((length + 1) // 2, 2 * stride))
    lengths, strides = zip(*axes, strict=True)
    x = draw.operand(draw.values(draw.pick(*TYPES), shape))
    start = x.size - 1 - sum((length - 1) * stride for length, stride in axes)  # ends at the end
    return steps.Copy(input=x, strides=strides, start=start, output=Buffer(x.dtype, lengths))


@family(40)
def concat(draw, large=False):
    dtype, (rows, width) = draw.pick(*BYTES, *TYPES), matrix_shape(draw, large)
    inputs, tables = [], []
    for _ in range(draw.pick(2, 3) if large else draw.pick(1, 2, 3, 4, 19)):
        mapped = dtype in BYTES and draw.chance()
        shape = rows, draw.between(width // 2 + 1, width + 1) if large else draw.length(width)
        inputs.append(draw.operand(draw.values(draw.pick(*BYTES) if mapped else dtype, shape)))
        tables.append(byte_table(draw, inputs[-1].dtype, dtype) if mapped else None)
    if draw.chance(0.2):
        inputs, tables = [*inputs, inputs[0]], [*tables, tables[0]]
    output = Buffer(dtype, (rows, sum(part.shape[1] for part in inputs)))
    return steps.Concat(inputs=tuple(inputs), tables=tuple(tables), output=output)


def byte_table(draw, source, dtype):
    """Arbitrary, or a requantization, which a backend may compute and not look up."""
    if draw.chance(0.3):
        return draw.table(dtype)
    ratio = draw.pick(draw.real(0.2, 5), draw.real(0.2, 5), draw.real(1e-3, 1e3), 0.5, 1.0, 1.5)
    reals = (np.arange(256).astype(source) - np.float64(draw.zero_point(source))) * ratio
    values = np.trunc(reals + np.copysign(0.5, reals)) + draw.zero_point(dtype)
    if draw.chance(0.2):
        values[draw.between(0, 255)] += 1
    return np.clip(values, *type_range(dtype)).astype(dtype)


@family(30)
def lookup(draw, large=False):
    source, dtype = (INT16, INT16) if draw.chance(0.2) else (draw.pick(*BYTES), draw.pick(*BYTES))
    x = draw.operand(draw.integers(source, matrix_shape(draw, large), "uniform"))
    table = draw.table(dtype) if dtype == INT16 else byte_table(draw, source, dtype)
    return steps.Lookup(input=x, table=table, output=Buffer(dtype, x.shape))


def zero_points(draw, dtype, channels):
    choices = [draw.zero_point(dtype) for _ in range(draw.pick(1, 5))]
    return draw.rng.choice(choices, channels).astype(INT32)


def levels(draw, dtype, channels):
    low, high = draw.rng.choice([draw.limits(dtype) for _ in range(2)], channels).astype(INT32).T
    zero_point = zero_points(draw, dtype, channels)
    return steps.Levels(zero_point=zero_point, low=low.copy(), high=high.copy())


@family(60)
def quantize(draw, large=False):
    dtype, shape = draw.pick(*BYTES, *INTEGERS), channel_shape(draw, large)
    scale = np.float32(draw.multipliers(shape[1], near=draw.real(1e-4, 10)))
    ties = np.float32(draw.rng.integers(-130, 130, shape) + 0.5) * scale[:, None]
    beside = np.nextafter(ties, draw.floats(shape) * np.float32(1e30))
    anywhere = draw.floats(shape, type_range(dtype)[1] / 2) * scale[:, None]
    x = draw.sprinkle(
        np.choose(draw.rng.integers(3, size=shape), [ties, beside, anywhere]), NUMBERS
    )
    label = draw.pick("input", "input", "")
    if not label:
        x = draw.sprinkle(x, [np.nan, -np.nan])
    return steps.Quantize(
        input=draw.operand(x),
        scale=scale,
        levels=levels(draw, dtype, shape[1]),
        ties_away=draw.chance(0.3),
        label=label,
        output=Buffer(dtype, shape),
    )


@family(25)
def quantize_rows(draw, large=False):
    shape = matrix_shape(draw, large)
    if draw.chance(0.3):  # a scale of 1/8, and ties
        x = np.float32(draw.rng.integers(-254, 255, shape) / 16)
        x[:, draw.between(0, shape[1] - 1)] = -127 / 8
    else:
        sizes = draw.sprinkle(draw.real(1e-3, 1e3, (shape[0], 1)), [0, 1e-36, 1e-40, 1e37], 0.3)
        x = draw.sprinkle(draw.floats(shape) * sizes, FINITE, share=0.002)
    scale = Buffer(FLOAT32, shape[:1])
    return steps.QuantizeRows(
        input=draw.operand(x), scale=scale, label="a", output=Buffer(INT8, shape)
    )


def integer_source(draw, shape):
    """The fields of `FromIntegers`, and about how large its values are."""
    dtype = draw.pick(INT32, *INTEGERS)
    shift = draw.pick(0, 8, 16) if dtype == INT32 else 0
    spread = type_range(dtype)[1] >> shift
    period = draw.pick(1, shape[2], shape[1] * shape[2], math.prod(shape), shape[1])
    fields = {
        "input": draw.operand(draw.integers(dtype, shape) >> shift),
        "input_zero_point": zero_points(draw, dtype, shape[1]),
        "bias": draw.parameter(draw.bias(period, spread / 4)) if draw.chance(0.4) else None,
    }
    return fields, spread


@family(40)
def dequantize(draw, large=False):
    shape = channel_shape(draw, large)
    fields, _ = integer_source(draw, shape)
    scale = draw.real(*draw.pick((1e-4, 10), (2e-38, 1e38)), shape[1])
    return steps.Dequantize(**fields, scale=scale, output=Buffer(FLOAT32, shape))


@family(100)
def requantize(draw, large=False):
    dtype, shape = draw.pick(*BYTES, *INTEGERS), channel_shape(draw, large)
    fields, spread = integer_source(draw, shape)
    near = type_range(dtype)[1] / spread / 2
    return steps.Requantize(
        **fields,
        rescale=draw.rescale(shape[1], near) if draw.chance(0.9) else None,
        levels=levels(draw, dtype, shape[1]),
        output=Buffer(dtype, shape),
    )


@family(30)
def requantize_outliers(draw):
    """Sums with a bias, of which a few are huge: a quick method must notice, and start again."""
    dtype, shape = draw.pick(*BYTES), channel_shape(draw, large=False)
    ends = (-(2**31), 2**31 - 1, 2**30, -(2**30), 2**29)
    x = draw.sprinkle(draw.integers(INT32, shape) >> 16, ends, share=draw.pick(0, 0.001, 0.02))
    return steps.Requantize(
        input=draw.input(x),
        input_zero_point=np.zeros(shape[1], INT32),
        bias=draw.parameter(draw.bias(shape[1] * shape[2], 9999)),
        rescale=rescale_by(draw.pick(*Rule), draw.real(1e-3, 1e-2, shape[1])),
        levels=levels(draw, dtype, shape[1]),
        output=Buffer(dtype, shape),
    )


@family(30)
def requantize_ties(draw):
    dtype, shape = draw.pick(*INTEGERS), channel_shape(draw, large=False)
    multipliers = draw.multipliers(shape[1], near=draw.real(2**-16, 2))
    x = draw.beside_ties(multipliers[:, None], dtype, shape) + draw.rng.integers(
        -1, 2, shape, INT32
    )
    return steps.Requantize(
        input=draw.input(x),
        input_zero_point=np.zeros(shape[1], INT32),
        rescale=rescale_by(draw.pick(*Rule), multipliers),
        levels=levels(draw, dtype, shape[1]),
        output=Buffer(dtype, shape),
    )


@family(60)
def pointwise(draw, large=False):
    shape = matrix_shape(draw, large)
    x = draw.floats(shape) * draw.real(*draw.pick((1, 4), (1e-3, 100), (1e-30, 1e30)), shape)
    low, high = draw.float_limits()
    return steps.Pointwise(
        input=draw.operand(draw.sprinkle(x, [*SPECIAL_FLOATS, -87, -87.001, -3, 3, -6, 10])),
        scale=draw.parameter(draw.floats(shape[1])) if draw.chance(0.3) else None,
        addend=draw.operand(draw.values(FLOAT32, shape)) if draw.chance(0.3) else None,
        bias=draw.parameter(draw.floats(shape[1])) if draw.chance(0.3) else None,
        low=low,
        high=high,
        curve=draw.pick(*steps.Curve),
        slope=draw.pick(0.0, draw.real(0.01, 2), -0.5),
        gate=draw.operand(draw.values(FLOAT32, shape)) if draw.chance(0.2) else None,
        output=Buffer(FLOAT32, shape),
    )


@family(30)
def add(draw, large=False):
    """Small cases are ragged; the others hold every pair of bytes."""
    types = [draw.pick(*BYTES) for _ in range(3)]
    if large or draw.chance(0.7):
        shape = matrix_shape(draw, large)
        operands = [draw.integers(dtype, shape, "uniform") for dtype in types[:2]]
    else:
        grids = np.indices((256, 256))
        operands = [grid.astype(dtype) for grid, dtype in zip(grids, types[:2], strict=True)]
    a, b = map(draw.operand, operands)
    return steps.Add(a=a, b=b, sum=draw.quantized_sum(*types), output=Buffer(types[2], a.shape))


@family(4)
def copy_large(draw):
    return copy(draw, large=True)


@family(3)
def elementwise_large(draw):
    """Enough elements to be shared among threads."""
    builders = concat, lookup, quantize, quantize_rows, dequantize, requantize, pointwise, add
    return [build(draw, large=True) for build in builders]
