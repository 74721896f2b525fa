"""The steps of transformers, on sequences that lie end to end."""

from dataclasses import replace

import numpy as np

from gemmserve.kernels import transformer_steps as steps
from gemmserve.kernels.buffers import FLOAT16, FLOAT32, INT8, INT32, UINT8, Buffer, Constant
from gemmserve.kernels.stage import FloatStage
from gemmserve.kernels.steps import Gemm
from tests.kernels.cases.draw import family
from tests.kernels.cases.elementwise import FINITE


def draw_ends(draw, longest, count=None):
    lengths = [draw.length(longest) for _ in range(count or draw.length(6))]
    return np.cumsum(lengths, dtype=INT32)


@family(30)
def normalize(draw):
    shape = draw.length(40), draw.length(1100) if draw.index % 4 else 128 * draw.length(9)
    x = draw.floats(shape, draw.pick(1, 1, 300, 1e-21)) + np.float32(draw.pick(0, 0, 50))
    x[draw.rng.random(len(x)) < 0.1] = 0
    draw.sprinkle(x, share=draw.pick(0, 0, 0.3 / shape[1]))
    return steps.Normalize(
        input=draw.operand(x),
        epsilon=draw.real(1e-12, 1e-5),
        scale=draw.parameter(draw.floats(shape[1])) if draw.chance(0.7) else None,
        bias=draw.parameter(draw.floats(shape[1])) if draw.chance() else None,
        output=Buffer(FLOAT32, shape),
    )


def rotation_fields(draw, width=None):
    block = 128 if width else draw.pick(128, 2 ** draw.between(0, 7))
    shape = draw.length(40), width or block * draw.length(1600 // block)
    return shape, {
        "balance": draw.parameter(draw.real(0.1, 10, shape[1])),
        "block": block,
        "scale": Buffer(FLOAT32, shape[:1]),
        "label": "x",
        "output": Buffer(UINT8, shape),
    }


def halves(draw, shape):
    """Finite float16 values, at times with the largest and the least."""
    x = np.float16(draw.floats(shape, draw.pick(1, 1, 4, 1e-5, 3000)).clip(-6e4, 6e4))
    return draw.sprinkle(x, [0, -0.0, 6e-8, 65504, -65504], share=draw.pick(0, 0, 0.002))


@family(24)
def quantize_rotated(draw):
    shape, fields = rotation_fields(draw)
    sizes = draw.sprinkle(draw.real(1e-3, 1e3, (shape[0], 1)), [0, 1e-36, 1e-40, 1e33], 0.3)
    small = [value for value in FINITE if abs(value) < 1]
    x = draw.sprinkle(draw.floats(shape) * sizes, small, share=0.002)
    return steps.QuantizeRotated(input=draw.operand(x), **fields)


@family(24)
def quantize_activated(draw):
    (shape, fields), dtype = rotation_fields(draw), draw.pick(FLOAT16, FLOAT16, FLOAT32)
    x, gate = (halves(draw, shape).astype(dtype) for _ in range(2))
    gate = draw.operand(gate) if draw.index % 3 == 2 else None
    return steps.QuantizeRotated(input=draw.input(x), gelu=draw.index % 3 > 0, gate=gate, **fields)


@family(3)
def quantize_activated_large(draw):
    """The rows of large models, up to and past what one work-group of a GPU holds."""
    shape, fields = rotation_fields(draw, (3072, 4096, 4224)[draw.index % 3])
    return steps.QuantizeRotated(input=draw.input(halves(draw, shape)), gelu=True, **fields)


@family(16)
def quantize_normalized(draw):
    shape, fields = rotation_fields(draw)
    x = draw.floats(shape, draw.pick(1, 1, 300, 1e-21)) + np.float32(draw.pick(0, 0, 50))
    x[draw.rng.random(len(x)) < 0.1] = 0
    return steps.QuantizeNormalized(
        input=draw.operand(x),
        epsilon=draw.real(1e-12, 1e-5),
        gain=draw.parameter(draw.floats(shape[1])) if draw.chance(0.7) else None,
        bias=draw.parameter(draw.floats(shape[1])) if draw.chance() else None,
        normalized=Buffer(FLOAT32, shape),
        **fields,
    )


@family(24)
def linear(draw, shape=None):
    """A transformer's int8 product: to float16, or to float32 with a residual."""
    rows, depth, columns = shape or (draw.length(150), draw.length(300), draw.length(300))
    half = draw.index % 2 == 0
    size = draw.pick(1, 1, 1e-5, 5e4) / (
        5000 * depth**0.5
    )  # so that some are subnormal or infinite
    stage = FloatStage(
        scale=draw.real(size / 3, size * 3, columns),
        row_scale=draw.input(draw.real(0.3, 3, rows)),
        addend=None if half or draw.chance(0.2) else draw.input(draw.floats((1, rows, columns))),
        bias=Constant.of(draw.floats(columns, draw.pick(1, 1e-6))) if draw.chance(0.7) else None,
    )
    return Gemm(
        input=draw.input(draw.integers(UINT8, (1, rows, depth))),
        weights=Constant.of(draw.integers(INT8, (1, columns, depth))),
        transposed=True,
        input_zero_point=128,
        stage=stage,
        output=Buffer(FLOAT16 if half else FLOAT32, (1, rows, columns)),
    )


@family(4)
def linear_large(draw):
    return linear(draw, (draw.many(100, 700), draw.pick(384, 768, 1536), draw.pick(384, 1152)))


@family(12)
def rotary(draw):
    rows, heads, depth = shape = draw.length(40), draw.length(9), 2 * draw.length(40)
    x = halves(draw, shape) if draw.index % 2 else draw.values(FLOAT32, shape)
    return steps.Rotary(
        input=draw.operand(x),
        angles=draw.operand(draw.floats((rows, depth))),
        turned=draw.between(1, heads),
        output=Buffer(x.dtype, shape),
    )


def attention(draw, kind, longest, count=None):
    ends, heads = draw_ends(draw, longest, count), draw.length(3)
    rows, depth = int(ends[-1]), draw.pick(32, 64, draw.length(steps.LARGEST_HEAD))
    bias = Constant.of(draw.floats((heads, 2 * draw.length(40) + 1)))
    shape = rows, 3, heads, depth
    x = draw.floats(shape) if kind is steps.FloatAttention else halves(draw, shape)
    return kind(
        input=draw.input(x),
        ends=Constant.of(ends),
        longest=longest,
        scale=draw.real(0.3, draw.pick(3, 100)) / 8,
        bias=draw.pick(None, None, bias),
        reach=draw.pick(None, None, draw.length(70) - 1),
        label="x",
        output=Buffer(x.dtype, (rows, heads, depth)),
    )


@family(24)
def attention_float(draw):
    step = attention(draw, steps.FloatAttention, draw.pick(5, 20, 70))
    mask = draw.sprinkle(draw.floats(len(draw.inputs[step.input])), [-1e4, -(2.0**100)], 0.4)
    return replace(step, mask=draw.input(mask)) if draw.index % 3 == 2 else step


@family(30)
def attention_integer(draw):
    return attention(draw, steps.IntegerAttention, draw.pick(5, 20, 70, 150))


@family(3)
def attention_float_large(draw):
    return attention(draw, steps.FloatAttention, draw.pick(300, 600), count=2)


@family(5)
def attention_integer_large(draw):
    step = attention(draw, steps.IntegerAttention, draw.pick(300, 700), count=2)
    if draw.index:
        return step
    # Equal weights on values that are nearly all the highest: the sums pass 2^32.
    x = np.zeros((900, 3, 1, 32), FLOAT16)
    x[:, 2] = draw.rng.random((900, 1, 32)) > 0.02
    draw.inputs.clear()
    fields = {"ends": Constant.of(np.int32([900])), "longest": 900, "bias": None, "reach": None}
    return replace(step, input=draw.input(x), output=Buffer(FLOAT16, (900, 1, 32)), **fields)


@family(25)
def pool_sequences(draw):
    ends, channels = draw_ends(draw, 70), draw.length(400)
    skipped = Constant.of(draw.rng.integers(np.diff(ends, prepend=0), dtype=INT32))
    return steps.PoolSequences(
        input=draw.operand(draw.values(FLOAT32, (int(ends[-1]), channels))),
        ends=Constant.of(ends),
        pooling=steps.Pooling(draw.index % len(steps.Pooling)),
        skipped=draw.pick(None, skipped),
        output=Buffer(FLOAT32, (len(ends), channels)),
    )
