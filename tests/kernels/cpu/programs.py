"""One-step programs with given operands, whose outputs are the bare sums, float32 or uint8."""

import numpy as np

from gemmserve.kernels.buffers import FLOAT32, INT32, UINT8, Buffer, Constant
from gemmserve.kernels.program import Program
from gemmserve.kernels.stage import FloatStage, IntegerStage, type_range
from gemmserve.kernels.steps import Conv, Gemm, Window
from tests.kernels.cases.draw import Case
from tests.kernels.harness import Cache, Expectation, guarded


def product(kind, x, weights, shape, stage=None, **fields):
    if stage:
        output = Buffer(FLOAT32 if isinstance(stage, FloatStage) else UINT8, shape)
    elif x.dtype == FLOAT32:
        output, stage = Buffer(FLOAT32, shape), FloatStage()
    else:
        low, high = type_range(INT32)
        output, stage = Buffer(INT32, shape), IntegerStage(low=low, high=high)
    source = Buffer(x.dtype, x.shape)
    step = kind(input=source, weights=Constant.of(weights), output=output, stage=stage, **fields)
    return Case(kind.__name__, Program((source,), (output,), (step,)), [x])


def gemm(x, weights, **fields):
    return product(Gemm, x[None], weights[None], (1, len(x), weights.shape[1]), **fields)


def conv(x, weights, stride=1, **fields):
    """Padded by half the window."""
    size = weights.shape[1]
    window = Window((size, size), (stride, stride), padding=(size // 2, size // 2))
    shape = (len(x), *(-(-length // stride) for length in x.shape[1:3]), len(weights))
    return product(Conv, x, weights, shape, window=window, **fields)


def run(backend, case):
    return backend.compile(case.program, Cache()).run(case.inputs)[0]


def checked_kernel(backend, case, cache=None):
    """Compares the results with the reference, and names the kernel that gave them."""
    executable = backend.compile(case.program, Cache() if cache is None else cache)
    outputs = executable.run([guarded(array) for array in case.inputs])
    Expectation(case).check(outputs, executable.kernels)
    return executable.kernels[0]


def gaussian_bytes(rng, shape, spread=36):
    return np.clip(np.rint(spread * rng.standard_normal(shape)), -128, 127).astype(np.int8)
