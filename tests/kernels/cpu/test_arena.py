"""A product may write over its residual, if nothing else still reads that."""

from dataclasses import replace

import numpy as np
import pytest

from gemmserve.kernels.buffers import UINT8, Buffer, Constant
from gemmserve.kernels.cpu import CpuBackend, available_isas
from gemmserve.kernels.program import Program, plan_arena
from gemmserve.kernels.reference.fixed_point import rescale_by
from gemmserve.kernels.stage import IntegerStage, QuantizedSum, Residual, Rule
from gemmserve.kernels.steps import Conv, Window
from tests.kernels.cases.draw import Case
from tests.kernels.cpu.programs import gaussian_bytes
from tests.kernels.harness import Cache, Expectation

SUM = QuantizedSum(0.7, 0.6, -38.3, low=0, high=255)


def layer(x, addend=None, size=1, groups=1):
    channels = x.shape[3]
    weights = gaussian_bytes(np.random.default_rng(0), (channels, size, size, channels // groups))
    multipliers = np.full(channels, 0.02 / np.sqrt(weights[0].size))
    stage = IntegerStage(
        rescale=rescale_by(Rule.DOUBLE, multipliers),
        zero_point=128,
        low=0,
        high=255,
        residual=addend and Residual(addend, SUM, False),
    )
    return Conv(
        input=x,
        input_zero_point=128,
        weights=Constant.of(weights),
        output=Buffer(UINT8, x.shape),
        stage=stage,
        window=Window((size, size), padding=(size // 2, size // 2)),
        groups=groups,
    )


def shares_memory(x, *steps):
    """Whether the last step writes where the first one did."""
    last = layer(steps[-1].output)
    offsets = plan_arena(Program((x,), (last.output,), (*steps, last)), overwrite=True).offsets
    return offsets[steps[0].output.memory] == offsets[steps[-1].output.memory]


def test_only_a_residual_that_dies_is_overwritten():
    x = Buffer(UINT8, (1, 4, 4, 8))
    first = layer(x)
    second = layer(x, first.output)
    assert shares_memory(x, first, second)
    assert shares_memory(x, first, second, layer(x, second.output))
    assert not shares_memory(x, first, layer(first.output, first.output))
    third = layer(first.output, second.output)  # inherits from the second, which the first outlives
    assert not shares_memory(x, first, second, third)


@pytest.mark.parametrize("channels", [40, 128])
def test_every_method_can_overwrite_its_residual(channels):
    x = Buffer(UINT8, (1, 17, 16, channels))
    steps = [layer(x)]
    for options in ({}, {"size": 3}, {"size": 3, "groups": channels}, {"groups": 2}):
        steps.append(layer(x, steps[-1].output, **options))
    general = layer(x, steps[-1].output)  # one large multiplier takes the stage's general way
    rescale = rescale_by(Rule.DOUBLE, np.append(np.full(channels - 1, 0.002), 1.5))
    steps.append(replace(general, stage=replace(general.stage, rescale=rescale)))
    steps.append(layer(steps[-1].output))
    program = Program((x,), (steps[-1].output,), tuple(steps))
    assert plan_arena(program, overwrite=True).nbytes == x.nbytes < plan_arena(program).nbytes
    image = np.random.default_rng(1).integers(0, 256, x.shape, np.uint8)
    expected = Expectation(Case("residuals", program, [image]))
    for isa in available_isas():
        for threads in (1, 3):
            executable = CpuBackend(threads, isa).compile(program, Cache())
            expected.check(executable.run([image]), executable.kernels)
