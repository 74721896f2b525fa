"""Steps that are one long task look at the stop flag within it."""

import threading

import numpy as np
import pytest

from gemmserve.kernels import steps
from gemmserve.kernels.backend import StopFlag, StoppedError
from gemmserve.kernels.buffers import FLOAT32, INT32, Buffer
from gemmserve.kernels.cpu import CpuBackend
from gemmserve.kernels.program import Program
from gemmserve.kernels.stage import FloatStage
from tests.kernels.harness import Cache


def sort_of_one_row():
    shape = 1, 1 << 23
    values, largest = Buffer(FLOAT32, shape), Buffer(FLOAT32, shape)
    return steps.TopK(input=values, output=largest, indices=Buffer(INT32, shape))


def pool_of_one_line():
    line, output = Buffer(FLOAT32, (1, 1, 200_000, 1)), Buffer(FLOAT32, (1, 1, 100_001, 1))
    return steps.MaxPool(input=line, window=steps.Window((1, 100_000)), output=output)


def depthwise_of_one_pixel():
    return steps.Conv(
        input=Buffer(FLOAT32, (1, 1, 1, 2)),
        weights=Buffer(FLOAT32, (2, 300, 300, 1)),
        window=steps.Window((300, 300), padding=(600, 200)),
        groups=2,
        stage=FloatStage(),
        output=Buffer(FLOAT32, (1, 902, 102, 2)),
    )


@pytest.mark.parametrize("make", [sort_of_one_row, pool_of_one_line, depthwise_of_one_pixel])
def test_one_long_task_stops(make):
    step, rng, stop = make(), np.random.default_rng(0), StopFlag()
    program = Program(tuple(step.reads), tuple(step.writes), (step,))
    inputs = [rng.random(buffer.shape, np.float32) for buffer in program.inputs]
    executable = CpuBackend(1).compile(program, Cache())
    threading.Timer(0.02, stop.set).start()
    with pytest.raises(StoppedError):
        executable.run_timed(inputs, stop)
