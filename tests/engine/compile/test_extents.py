"""A program gets extents only where each row's work is at the start of every buffer."""

import numpy as np
import pytest

from gemmserve.engine.compile.extents import with_extents
from gemmserve.kernels import steps
from gemmserve.kernels.buffers import FLOAT32, INT32, UINT8, Buffer, Constant
from gemmserve.kernels.program import Extent, Program
from gemmserve.kernels.stage import FloatStage

X = Buffer(FLOAT32, (4, 2, 4))  # four rows, so that other axes pass for rows by their length
BYTES = Buffer(UINT8, X.shape, memory=X.memory)


def floats(*shape):
    return Buffer(FLOAT32, shape)


def ones(*shape):
    return Constant.of(np.ones(shape, FLOAT32))


RISING = Constant.of(np.arange(24, dtype=FLOAT32).reshape(1, 8, 3))


def copy(shape, strides, start=0):
    return steps.Copy(input=X, strides=strides, start=start, output=floats(*shape))


def gemm(input, weights, **stage):
    output = floats(*input.shape[:2], weights.shape[2])
    return steps.Gemm(input=input, weights=weights, stage=FloatStage(**stage), output=output)


def pointwise(shape, **fields):
    return steps.Pointwise(input=X.reshape(*shape), output=floats(*shape), **fields)


def reduce(outer, length, inner):
    return steps.Reduce(
        input=BYTES.reshape(outer, length, inner), output=Buffer(INT32, (outer, inner))
    )


def dequantize(shape, bias=None):
    scale, bias = np.ones(shape[1], FLOAT32), bias and Constant.of(np.ones(bias, INT32))
    return steps.Dequantize(
        input=BYTES.reshape(*shape),
        input_zero_point=scale.astype(INT32),
        bias=bias,
        scale=scale,
        output=floats(*shape),
    )


def concat(rows):
    flat = X.reshape(rows, -1)
    return steps.Concat(inputs=(flat, flat), tables=(None, None), output=floats(rows, 64 // rows))


def max_pool(*shape):
    return steps.MaxPool(
        input=X.reshape(*shape), window=steps.Window((1, 1)), output=floats(*shape)
    )


class Unknown(steps.Reduction):
    pass


SOUND = {
    "a transpose within rows": copy((4, 4, 2), (8, 1, 4)),
    "a slice of each row": copy((8, 2), (4, 1), start=2),
    "each row reversed": copy((4, 8), (8, -1), start=7),
    "each row repeated": copy((4, 3, 8), (8, 0, 1)),
    "a product of rows": gemm(X.reshape(1, 8, 4), ones(1, 4, 3)),
    "the same matrices for each row": gemm(X.reshape(8, 1, 4), ones(2, 4, 3)),
    "floats without channels": pointwise((1, 32), low=0.0),
    "a sum within rows": reduce(4, 2, 4),
    "one scale, and a bias within rows": dequantize((1, 1, 32), bias=4),
    "rows side by side": concat(4),
    "images": max_pool(4, 2, 4, 1),
}
UNSOUND = {
    "rows moved inward": copy((4, 8), (1, 4)),
    "rows reversed": copy((4, 8), (-8, 1), start=24),
    "the first rows": copy((16,), (1,)),
    "a slice across rows": copy((4, 4), (8, 1), start=6),
    "the batch repeated": copy((4, 32), (0, 1)),
    "rows as weights": gemm(ones(1, 4, 4), X.reshape(1, 4, 8)),
    "rows as input and weights": gemm(X.reshape(1, 8, 4), X.reshape(1, 4, 8)),
    "rows as depth": gemm(X.reshape(1, 1, 32), ones(1, 32, 4)),
    "a matrix for each row": gemm(X, ones(4, 4, 3)),
    "a constant for each row": gemm(X.reshape(1, 8, 4), ones(1, 4, 3), addend=RISING),
    "rows as channels": pointwise((1, 32), bias=ones(32)),
    "a sum over rows": reduce(1, 4, 8),
    "a sum over pairs of rows": reduce(2, 2, 8),
    "a scale for each row": dequantize((1, 4, 8)),
    "a bias across rows": dequantize((1, 1, 32), bias=16),
    "batches end to end": concat(1),
    "rows under a window": max_pool(1, 4, 8, 1),
    "a softmax over rows": steps.Softmax(input=X.reshape(1, 32), output=floats(1, 32)),
    "a result without rows": steps.Softmax(input=ones(4, 8), output=floats(4, 8)),
    "a step that is not known": Unknown(input=X, output=floats(4, 8)),
}


@pytest.mark.parametrize("name", SOUND | UNSOUND)
def test_which_steps_keep_rows_apart(name):
    step, extent = (SOUND | UNSOUND)[name], Extent(4)
    program = with_extents(Program((X,), (step.output,), (step,)), {X.memory: extent})
    expected = {X.memory: extent, step.output.memory: extent} if name in SOUND else None
    assert (program and program.extents) == expected


def test_a_constant_with_equal_rows_shrinks_unless_another_operand_needs_it_whole():
    extent, addend = Extent(4), ones(4, 8)
    step = pointwise((4, 8), addend=addend)
    program = with_extents(Program((X,), (step.output,), (step,)), {X.memory: extent})
    assert program.extents[addend.memory] is extent
    product = gemm(X.reshape(1, 8, 4), addend.reshape(1, 4, 8))
    both = Program((X,), (product.output, step.output), (product, step))
    assert not with_extents(both, {X.memory: extent})


def test_two_counts_must_not_meet_in_one_step():
    other = floats(4, 8)
    step = pointwise((4, 8), addend=other)
    program, extent = Program((X, other), (step.output,), (step,)), Extent(4)
    assert with_extents(program, {X.memory: extent, other.memory: extent})
    assert not with_extents(program, {X.memory: extent, other.memory: Extent(4)})
