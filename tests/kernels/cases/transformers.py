"""The steps of transformers, on sequences that lie end to end."""

import numpy as np

from gemmserve.kernels import transformer_steps as steps
from gemmserve.kernels.buffers import FLOAT32, INT32, UINT8, Buffer, Constant
from tests.kernels.cases.draw import family
from tests.kernels.cases.elementwise import FINITE


def draw_ends(draw, longest, count=None):
    lengths = [draw.length(longest) for _ in range(count or draw.length(6))]
    return np.cumsum(lengths, dtype=INT32)


@family(10)
def gather(draw):
    table = draw.values(FLOAT32, (draw.length(300), draw.length(400)))
    indices = draw.rng.integers(len(table), size=draw.length(200), dtype=INT32)
    draw.sprinkle(indices, [-1, len(table), 2**31 - 1])
    output = Buffer(FLOAT32, (len(indices), table.shape[1]))
    return steps.Gather(table=draw.parameter(table), indices=draw.operand(indices), output=output)


@family(8)
def cumulative_sum(draw):
    values = draw.rng.integers(-500, 9000, draw.pick(draw.length(70), draw.length(3000)), INT32)
    return steps.CumulativeSum(input=draw.operand(values), output=Buffer(INT32, values.shape))


@family(30)
def normalize(draw):
    shape = draw.length(40), draw.length(1100)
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


@family(30)
def quantize_rotated(draw):
    block = draw.pick(128, 2 ** draw.between(0, 7))
    shape = draw.length(40), block * draw.length(1600 // block)
    sizes = draw.sprinkle(draw.real(1e-3, 1e3, (shape[0], 1)), [0, 1e-36, 1e-40, 1e33], 0.3)
    small = [value for value in FINITE if abs(value) < 1]
    return steps.QuantizeRotated(
        input=draw.operand(draw.sprinkle(draw.floats(shape) * sizes, small, share=0.002)),
        balance=draw.parameter(draw.real(0.1, 10, shape[1])),
        block=block,
        scale=Buffer(FLOAT32, shape[:1]),
        label="x",
        output=Buffer(UINT8, shape),
    )


@family(10)
def rotary(draw):
    rows, heads, depth = shape = draw.length(40), draw.length(9), 2 * draw.length(40)
    return steps.Rotary(
        input=draw.operand(draw.values(FLOAT32, shape)),
        angles=draw.operand(draw.floats((rows, depth))),
        turned=draw.between(1, heads),
        output=Buffer(FLOAT32, shape),
    )


@family(30)
def attention(draw, longest=None, count=None):
    longest = longest or draw.pick(5, 20, 70)
    ends, heads = draw_ends(draw, longest, count), draw.length(3)
    rows, depth = int(ends[-1]), draw.pick(32, 64, draw.length(steps.LARGEST_HEAD))
    bias = Constant.of(draw.floats((heads, 2 * draw.length(40) + 1)))
    return steps.Attention(
        input=draw.input(draw.floats((rows, 3, heads, depth))),
        ends=Constant.of(ends),
        longest=longest,
        scale=draw.real(0.3, draw.pick(3, 100)) / 8,
        bias=draw.pick(None, None, bias),
        reach=draw.pick(None, None, draw.length(70) - 1),
        label="x",
        output=Buffer(FLOAT32, (rows, heads, depth)),
    )


@family(4)
def attention_large(draw):
    return attention(draw, longest=draw.pick(300, 600), count=2)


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
