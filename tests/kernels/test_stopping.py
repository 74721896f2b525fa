"""A run ends when its flag is set, however long it would have taken."""

import threading

import numpy as np
import pytest

from gemmserve.kernels import steps
from gemmserve.kernels.backend import StopFlag, StoppedError
from gemmserve.kernels.buffers import FLOAT32, INT32, UINT8, Buffer, Constant
from gemmserve.kernels.program import Program
from gemmserve.kernels.stage import FloatStage, IntegerStage
from tests.kernels.cases import FAMILIES
from tests.kernels.harness import Expectation, compile_or_skip

# One pixel under a large window, with so much padding that each run is 10^11 multiplications.
WINDOW = steps.Window((100, 100), padding=(1500, 1500))
PLANE = (1, 2902, 2902, 1)


def endless_conv(dtype, stage, sums):
    weights = Constant.of(np.ones((1, 100, 100, 1), dtype))
    pixel, output = Buffer(dtype, (1, 1, 1, 1)), Buffer(sums, PLANE)
    return steps.Conv(input=pixel, weights=weights, window=WINDOW, stage=stage, output=output)


def endless_pool():
    image, output = Buffer(FLOAT32, (1, 1500, 1500, 1)), Buffer(FLOAT32, (1, 751, 751, 1))
    return steps.MaxPool(input=image, window=steps.Window((750, 750)), output=output)


ENDLESS = {
    "float_conv": endless_conv(FLOAT32, FloatStage(), FLOAT32),
    "integer_conv": endless_conv(UINT8, IntegerStage(low=0, high=9), INT32),
    "pool": endless_pool(),
}


@pytest.mark.parametrize("name", ENDLESS)
def test_a_long_step_stops(name, backend):
    step = ENDLESS[name]
    executable = compile_or_skip(backend, Program((step.input,), (step.output,), (step,)))
    stop = StopFlag()
    threading.Timer(0.02, stop.set).start()
    with pytest.raises(StoppedError):
        executable.run_timed([np.ones(step.input.shape, step.input.dtype)], stop)


def test_a_stopped_run_leaves_the_executable_as_it_was(backend):
    case = FAMILIES["network_classifier"].case(0)
    executable, stop = compile_or_skip(backend, case.program), StopFlag()
    Expectation(case).check(executable.run_timed(case.inputs, stop)[0], executable.kernels)
    stop.set()
    with pytest.raises(StoppedError):
        executable.run_timed(case.inputs, stop)
    Expectation(case).check(executable.run(case.inputs), executable.kernels)
