"""Sums, selections and pools."""

import math

import numpy as np

from gemmserve.kernels import steps
from gemmserve.kernels.buffers import FLOAT32, INT32, Buffer
from tests.kernels.cases.draw import BYTES, TYPES, family


@family(40)
def reduce(draw, shape=None):
    inner = draw.pick(1, draw.length(200))
    shape = shape or (draw.length(6), draw.length(2000 if inner == 1 else 300), inner)
    largest = (2**31 - 1) // (255 * shape[1])
    return steps.Reduce(
        input=draw.operand(draw.integers(draw.pick(*BYTES), shape)),
        multiplier=draw.pick(1, 1, -3, 0, largest, -largest),
        output=Buffer(INT32, (shape[0], shape[2])),
    )


@family(2)
def reduce_large(draw):
    rows, columns = draw.many(500, 700), draw.between(500, 1100)
    shapes = (rows, columns, 1), (1, rows, columns), (1, rows * 200, 1), (2, rows * 50, 3)
    return [reduce(draw, shape) for shape in (*shapes, (1, 9, columns * 40))]


@family(60)
def top_k(draw, shape=None, k=None):
    rows, length = shape or (draw.length(6), draw.length(1100))
    x = draw.values(draw.pick(FLOAT32, *TYPES), (rows, length))
    match draw.pick("any", "any", "any", "rising", "falling", "few", "least"):
        case "rising":
            x = np.sort(x)
        case "falling":
            x = np.sort(x)[:, ::-1].copy()
        case "few":
            x = draw.rng.choice(x.ravel()[:3], x.shape)
        case "least":
            least = [math.nan, -math.inf] if x.dtype == FLOAT32 else [np.iinfo(x.dtype).min]
            draw.sprinkle(x, least, share=0.99)
    k = k or min(length, draw.pick(1, 5, 10, draw.length(length), length))
    output, indices = Buffer(x.dtype, (rows, k)), Buffer(INT32, (rows, k))
    return steps.TopK(input=draw.operand(x), output=output, indices=indices)


@family(3)
def top_k_large(draw):
    return [
        top_k(draw, (1, draw.many(150_000, 200_000)), 10),
        top_k(draw, (3, draw.between(10_000, 20_000)), draw.between(100, 2000)),
        top_k(draw, (draw.many(100, 150), 1000), 5),
    ]


@family(25)
def softmax(draw, shape=None):
    shape = shape or (draw.length(12), draw.length(1100))
    x = draw.floats(shape, draw.pick(0.01, 1, 5, 30)) + np.float32(draw.pick(0, 0, 1000, -1000))
    draw.sprinkle(x, [-math.inf], share=draw.pick(0, 0, 0.5))
    draw.sprinkle(x, share=draw.pick(0, 1 / shape[1]))
    return steps.Softmax(input=draw.operand(x), output=Buffer(FLOAT32, shape))


@family(1)
def softmax_large(draw):
    return [softmax(draw, (2, draw.between(50_000, 70_000))), softmax(draw, (200, 1000))]


def pool_fields(draw, image, geometry):
    """A geometry of None is a window over the whole plane."""
    image = image or (draw.pick(1, 1, 2), draw.length(12), draw.length(12), draw.length(130))
    batch, height, width, channels = image
    if geometry is None or (not geometry and draw.chance(0.2)):
        window, plane = steps.Window((height, width)), (1, 1)
    else:
        window, plane = draw.window(height, width, *geometry)
    x = draw.operand(draw.values(draw.pick(*BYTES, FLOAT32), image))
    return {"input": x, "window": window, "output": Buffer(x.dtype, (batch, *plane, channels))}


@family(40)
def max_pool(draw, image=None, geometry=()):
    return steps.MaxPool(**pool_fields(draw, image, geometry))


@family(40)
def average_pool(draw, image=None, geometry=()):
    fields = pool_fields(draw, image, geometry)
    dtype, plane = fields["output"].dtype, fields["output"].shape[1:3]
    factors = draw.multipliers(math.prod(plane), near=1 / math.prod(fields["window"].size))
    if dtype != FLOAT32:
        fields["input_zero_point"] = draw.zero_point(dtype)
        fields["output_zero_point"] = draw.zero_point(dtype)
    return steps.AveragePool(**fields, factor=np.float32(factors).reshape(plane))


@family(3)
def pools_large(draw):
    image, geometry = (draw.many(1, 2), 56, 57, 64), ((3, 3), (2, 2), (1, 1))
    return [
        max_pool(draw, image, geometry),
        average_pool(draw, image, geometry),
        average_pool(draw, (3, 7, 7, 2048), None),
        average_pool(draw, (1, 20, 20, 35), None),  # a sum of more than 16 bits
    ]
