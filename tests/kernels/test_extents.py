"""One executable serves every live count up to its capacity."""

import math
from dataclasses import is_dataclass, replace
from functools import lru_cache

import numpy as np
import pytest

from gemmserve.kernels import steps
from gemmserve.kernels.backend import NotFiniteError
from gemmserve.kernels.buffers import Buffer, Constant
from gemmserve.kernels.program import Extent
from gemmserve.kernels.tensor_steps import CumulativeSum, Elementwise, Gather
from gemmserve.kernels.transformer_steps import Rotation
from tests.kernels.cases import FAMILIES
from tests.kernels.cases.draw import SCALE
from tests.kernels.harness import Expectation, compile_or_skip, guarded

# Families, and how many of their cases to take.
WITH_ROWS = {
    "gemm_integer": 16,
    "gemm_usual_stages": 8,
    "gemm_float": 8,
    "gemm_integer_large": 3,
    "gemm_trained_weights_large": 1,
    "conv_integer": 8,
    "conv_float": 4,
    "conv_depthwise_integer": 3,
    "conv_depthwise_float": 2,
    "conv_3x3_integer_large": 2,
    "conv_layers_integer_large": 3,
    "concat": 4,
    "lookup": 2,
    "quantize": 6,
    "quantize_rows": 2,
    "dequantize": 4,
    "requantize": 6,
    "pointwise": 3,
    "add": 2,
    "reduce": 3,
    "top_k": 3,
    "softmax": 2,
    "max_pool": 2,
    "average_pool": 2,
    "normalize": 2,
    "quantize_rotated": 2,
    "rotary": 1,
    "expression": 6,
    "reduce_axis": 4,
    "cumulative_sum": 3,
    "gather": 4,
    "resample": 2,
    "network_classifier": 4,
}
SHARED_BY_ROWS = ("weights", "bias", "sum_bias", "scale", "table")


def row_buffers(part, name=""):
    """The operands of a step that have one share for each row."""
    if isinstance(part, steps.QuantizeRows | Rotation):
        return [part.input, *part.writes]
    if isinstance(part, Gather) and part.output.shape[0] == 1:
        return [part.indices, part.output]
    if isinstance(part, Gather | Elementwise):
        return [one for one in part.reads + part.writes if one.shape[0] == part.output.shape[0]]
    if name in SHARED_BY_ROWS:
        return []
    if isinstance(part, Buffer):
        return [part]
    if isinstance(part, tuple):
        return [buffer for item in part for buffer in row_buffers(item)]
    items = vars(part).items() if is_dataclass(part) else ()
    return [buffer for key, item in items for buffer in row_buffers(item, key)]


def count_rows(program):
    """How many independent rows a program has."""
    if len(program.steps) > 1:
        return program.inputs[0].shape[0]
    [step] = program.steps
    shape = step.output.shape
    if isinstance(step, steps.Gemm):
        return shape[1] if shape[0] == 1 else shape[0] // step.weights.shape[0]
    if isinstance(step, Gather | CumulativeSum) and shape[0] == 1:
        return shape[1]
    if isinstance(step, steps.Quantize | steps.FromIntegers) and shape[:2] == (1, 1):
        return 1 if getattr(step, "bias", None) else shape[2]
    if isinstance(step, steps.FromIntegers) and step.bias and math.prod(shape[1:]) % step.bias.size:
        return 1
    return shape[0]


def with_extent(case):
    """The case with its rows as an extent, if it has several and they arrive with the run."""
    program, capacity = case.program, count_rows(case.program)
    buffers = [buffer for step in program.steps for buffer in row_buffers(step)]
    if capacity == 1 or len(buffers) < 2 or any(isinstance(buffer, Constant) for buffer in buffers):
        return None
    extents = dict.fromkeys((buffer.memory for buffer in buffers), Extent(capacity))
    return replace(case, program=replace(program, extents=extents))


def cut(case, count):
    program = case.program
    counts = dict.fromkeys(program.extents.values(), count)
    shapes = [program.live_shape(buffer, counts) for buffer in program.inputs]
    inputs = [
        array.ravel()[: math.prod(shape)].reshape(shape)
        for array, shape in zip(case.inputs, shapes, strict=True)
    ]
    return replace(case, name=f"{case.name} with {count} rows", inputs=inputs)


@lru_cache(maxsize=1)
def expectations(family):
    """For each case, a run at its capacity and some shorter ones."""
    cases = filter(None, (with_extent(FAMILIES[family].case(index)) for index in range(999)))
    runs = []
    for _ in range(math.ceil(WITH_ROWS[family] * SCALE)):
        case = next(cases)
        capacity = count_rows(case.program)
        counts = dict.fromkeys([capacity // 2, capacity, 1, capacity - 1])
        runs.append([Expectation(cut(case, count)) for count in counts])
    return runs


@pytest.fixture(scope="module", params=WITH_ROWS)
def family(request):
    return request.param


def test_any_live_count(family, backend):
    for runs in expectations(family):
        executable = compile_or_skip(backend, runs[0].case.program)
        for run in runs:
            outputs = executable.run([guarded(array) for array in run.case.inputs])
            run.check(outputs, executable.kernels)


def test_rows_of_an_earlier_run_are_not_refused_again(backend):
    short, full, *_ = expectations("network_classifier")[0]
    whole = full.case
    executable = compile_or_skip(backend, whole.program)
    spoiled = whole.inputs[0].copy()
    spoiled[-1] = np.nan
    with pytest.raises(NotFiniteError):
        executable.run([spoiled])
    short.check(executable.run(short.case.inputs), executable.kernels)
