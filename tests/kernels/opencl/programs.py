"""Small programs for the backend's own tests, and a way to make the driver fail."""

import numpy as np
import pyopencl as cl

from gemmserve.kernels.buffers import INT8, INT32, Buffer
from gemmserve.kernels.program import Program
from gemmserve.kernels.stage import IntegerStage
from gemmserve.kernels.steps import Copy, Gemm


def copies(length, count=1):
    """A chain of copies of int32, and an input for it."""
    buffers = [Buffer(INT32, (length,)) for _ in range(count + 1)]
    steps = (Copy(input=buffers[i], output=buffers[i + 1], strides=(1,)) for i in range(count))
    return Program((buffers[0],), (buffers[-1],), tuple(steps)), np.arange(length, dtype=INT32)


def cl_error(status):
    def fail(*arguments, **keywords):
        raise cl.RuntimeError(cl._cl._ErrorRecord(msg="injected", code=status, routine="test"))

    return fail


def product(rows, columns, weights=Buffer):
    """Of depth 1, which is padded most."""
    x, w = Buffer(INT8, (1, rows, 1)), weights(INT8, (1, 1, columns))
    stage = IntegerStage(low=-999, high=999)
    return Gemm(input=x, weights=w, stage=stage, output=Buffer(INT32, (1, rows, columns)))


def alone(step):
    return Program((), (), (step,))
