"""The general steps."""

import math

import numpy as np

from gemmserve.kernels import tensor_steps as steps
from gemmserve.kernels.buffers import FLOAT32, INT32, Buffer
from gemmserve.kernels.stage import type_range
from gemmserve.kernels.tensor_steps import Op, Reducer
from tests.kernels.cases.draw import SPECIAL_FLOATS, TYPES, family

HARD_FLOATS = (*SPECIAL_FLOATS, 0.5, -0.5, 1.5, -2.5, 2**23 - 0.5, 2**23 + 1, 2**31, -(2**31), 1)
HARD_INTEGERS = (0, 1, -1, 2, -3, 31, 32, 2**30, -(2**30), 2**31 - 1, -(2**31), 2**24 + 1)


def expression_step(inputs, code, constants, output):
    code, constants = np.array(code, INT32), np.array(constants, INT32)
    return steps.Elementwise(
        inputs=tuple(inputs),
        code=code,
        constants=constants,
        label="x",
        complaint="is",
        output=output,
    )


@family(3)
def every_instruction(draw):
    """On all pairs of hard values and some others. The bits come out, whatever they mean."""
    floats = np.float32([*HARD_FLOATS, *draw.floats(12, 3), *draw.floats(4, 1e9)]).view(INT32)
    integers = np.int32([*HARD_INTEGERS, *draw.integers(INT32, 8, "uniform"), *range(-6, 7)])
    made = []
    for op in set(Op) - {Op.REQUIRE}:
        values = floats if op < Op.INT_ADD else integers
        operands = values[:, None], values[None], draw.rng.choice(values, (len(values),) * 2)
        output = Buffer(INT32, operands[2].shape)
        made.append(expression_step(map(draw.input, operands), [[op, 3, 0, 1, 2]], [0], output))
    return made


@family(40)
def expression(draw):
    """Random code on inputs of any type that broadcast in any way."""
    shape = [draw.length(700)]
    while draw.chance(0.7) and len(shape) < 8 and math.prod(shape) < 3000:
        shape.insert(draw.between(0, len(shape)), draw.length(9))
    inputs = [
        draw.operand(draw.values(draw.pick(*TYPES, FLOAT32), [draw.pick(n, n, 1) for n in shape]))
        for _ in range(draw.pick(0, 1, 2, 3, 3, 8) if draw.index else 2)
    ]
    dtype = draw.pick(*TYPES)
    low, high = type_range(INT32 if dtype == FLOAT32 else dtype)
    constants = [low, high, 1, *draw.floats(2).view(INT32)]
    last, known, code = steps.MOST_REGISTERS - 1, [*range(-len(constants), len(inputs))], []
    for op in draw.rng.choice(Op.REQUIRE, draw.between(0, 12)):
        code.append([op, draw.between(len(inputs), last - 1), *draw.rng.choice(known, 3)])
        known.append(code[-1][1])
    code.append([Op.REQUIRE, last, known[-1], ~2, ~2])
    code += [[Op.XOR, last, last, place, place] for place in set(known[:-1]) if place >= 0]
    code += [[Op.AND, last, last, ~1, ~1], [Op.INT_ADD, last, last, ~0, ~0]] * (dtype.itemsize < 4)
    return expression_step(inputs, code, constants, Buffer(dtype, tuple(shape)))


def draw_axes(draw, longest):
    return draw.pick(1, draw.length(9)), draw.length(longest), draw.pick(1, 1, draw.length(70))


@family(60)
def reduce_axis(draw):
    reducer, dtype = Reducer(draw.index % len(Reducer)), draw.pick(*TYPES, FLOAT32, FLOAT32)
    outer, length, inner = shape = draw_axes(draw, 300)
    x = draw.values(dtype, shape)
    if dtype == FLOAT32 and draw.chance(0.7):
        x = draw.pick(draw.floats(shape, 0.1) + 1, np.rint(draw.floats(shape, 0.4)))
        draw.sprinkle(x, share=draw.pick(0, 0.5 / length))
    if reducer > Reducer.MIN or (reducer < Reducer.MAX and dtype != FLOAT32):
        dtype = INT32
    output = Buffer(dtype, (outer, inner))
    return steps.ReduceAxis(input=draw.operand(x), reducer=reducer, output=output)


@family(12)
def cumulative_sum(draw):
    x = draw.values(draw.pick(FLOAT32, INT32), draw_axes(draw, 200))
    return steps.CumulativeSum(input=draw.operand(x), output=Buffer(x.dtype, x.shape))


@family(20)
def gather(draw):
    table = draw.values(draw.pick(*TYPES, FLOAT32), draw_axes(draw, 100))
    (outer, entries, inner), count = table.shape, draw.length(100)
    indices = draw.rng.integers(entries, size=(draw.pick(1, outer), count), dtype=INT32)
    draw.sprinkle(indices, [-1, entries, 2**31 - 1])
    output = Buffer(table.dtype, (outer, count, inner))
    return steps.Gather(
        table=draw.operand(table, 0.3), indices=draw.operand(indices), output=output
    )


@family(12)
def resample(draw):
    x = draw.values(FLOAT32, draw_axes(draw, 40))
    (outer, length, inner), shape = x.shape, (draw.length(60), draw.pick(1, 2, 2, 4, 9))
    return steps.Resample(
        input=draw.operand(x),
        taps=draw.rng.integers(length, size=shape, dtype=INT32),
        weights=draw.floats(shape),
        output=Buffer(FLOAT32, (outer, shape[0], inner)),
    )
