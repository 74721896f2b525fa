"""Layers of a transformer are sized once, and on tensor cores a few rows take few launches."""

from functools import cache

import numpy as np
import pytest

from gemmserve.kernels import transformer_steps as steps
from gemmserve.kernels.backend import NotFiniteError
from gemmserve.kernels.buffers import FLOAT16, FLOAT32, INT8, INT32, UINT8, Buffer, Constant
from gemmserve.kernels.opencl.runtime.launch import ALL_LIVE
from gemmserve.kernels.program import Extent, Program
from gemmserve.kernels.stage import FloatStage
from gemmserve.kernels.steps import Gemm
from tests.kernels.cases.draw import Case
from tests.kernels.harness import Cache, Expectation

TEXTS = 8
# Rows, width, the feed-forward's width, a head's size, and layers
SMALL = 20, 128, 128, 32, 2
LARGE = [(64, 384, 1536, 32, 4), (256, 768, 3072, 64, 1), (64, 1024, 4096, 64, 1)]
UNUSUAL = [(64, 128, 4224, 64, 2), (64, 256, 200, 32, 2), (300, 128, 256, 64, 3)]


@cache
def encoder(rows, width, inner, depth, layers):
    rng, made = np.random.default_rng(0), []

    def noise(*shape):
        return Constant.of(rng.standard_normal(shape, FLOAT32))

    def quantize(kind, x, **fields):
        outputs = {"scale": Buffer(FLOAT32, (rows,)), "output": Buffer(UINT8, x.shape)}
        balance, block = noise(x.shape[1]), np.gcd(x.shape[1], 128).item()
        made.append(kind(input=x, balance=balance, block=block, label="x", **outputs, **fields))
        return made[-1]

    def norm(x):
        fields = {"gain": noise(width), "bias": noise(width), "epsilon": 1e-5}
        return quantize(steps.QuantizeNormalized, x, normalized=Buffer(FLOAT32, x.shape), **fields)

    def linear(x, columns, residual=None):
        addend = residual and residual.normalized.reshape(1, rows, columns)
        scale = rng.random(columns, FLOAT32) / (30 * x.output.shape[1])
        step = Gemm(
            input=x.output.reshape(1, rows, -1),
            weights=Constant.of(rng.integers(-128, 128, (1, x.output.shape[1], columns), INT8)),
            input_zero_point=128,
            stage=FloatStage(scale=scale, row_scale=x.scale, addend=addend, bias=noise(columns)),
            output=Buffer(FLOAT32 if addend else FLOAT16, (1, rows, columns)),
        )
        made.append(step)
        return step.output.reshape(rows, columns)

    x, ends = inputs = Buffer(FLOAT32, (rows, width)), Buffer(INT32, (TEXTS,))
    for layer in range(layers):
        first, heads = norm(x), Buffer(FLOAT16, (rows, width // depth, depth))
        projected = linear(first, 3 * width).reshape(rows, 3, -1, depth)
        fields = {"bias": noise(width // depth, 9), "reach": 11} if layer == 2 else {}
        fields |= {"ends": ends, "longest": rows, "scale": 0.2, "label": "x", "output": heads}
        made.append(steps.IntegerAttention(input=projected, **fields))
        mixed = quantize(steps.QuantizeRotated, heads.reshape(rows, width))
        second = norm(linear(mixed, width, first))
        x = linear(quantize(steps.QuantizeRotated, linear(second, inner), gelu=True), width, second)
    by_row = [inputs[0], *(buffer for step in made for buffer in step.writes)]
    extents = dict.fromkeys((buffer.memory for buffer in by_row), Extent(rows))
    return Program(inputs, (x,), tuple(made), extents | {ends.memory: Extent(TEXTS)})


@cache
def expectations(sizes):
    rng, (rows, width, *_), runs = np.random.default_rng(1), sizes, []
    for ends in [16], [3, 4, rows], [1], [2, 17]:
        inputs = [rng.standard_normal((ends[-1], width), FLOAT32), np.int32(ends)]
        runs.append(Expectation(Case(f"{sizes} on {ends}", encoder(*sizes), inputs)))
    return runs


def test_any_live_counts(each_path):
    for sizes in [SMALL, *(LARGE + UNUSUAL) * each_path.context.tuning.has_tensor_cores]:
        executable = each_path.compile(encoder(*sizes), Cache())
        for run in expectations(sizes) * (20 if each_path.info.is_gpu else 1):
            run.check(executable.run(run.case.inputs), executable.kernels)


def test_a_run_after_a_refused_one_is_right(each_path):
    executable, run = each_path.compile(encoder(*SMALL), Cache()), expectations(SMALL)[0]
    rows, ends = run.case.inputs
    with pytest.raises(NotFiniteError):
        executable.run([rows * np.float32(np.nan), ends])
    run.check(executable.run([rows, ends]), executable.kernels)


def test_layers_are_chained_or_else_sized_once(each_path):
    schedule = each_path.compile(encoder(*SMALL), Cache()).schedule
    launches = [launch(ALL_LIVE) for launch in schedule.launches]
    if each_path.context.tuning.has_tensor_cores:
        assert {launch.kernel for launch in launches} == {"chain"} and len(launches) <= 2
    else:  # of eight products, only three differ
        products = [i for i, launch in enumerate(launches) if launch.kernel in ("tiled", "skinny")]
        assert (len(products), len({schedule.twins[i] for i in products})) == (8, 3)
