"""Whether a device's float32 gives the same bytes as every other's.

One that fails is still good for integers, so it only leaves those programs to the others.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import pyopencl as cl

from gemmserve.kernels.backend import KeepingCache
from gemmserve.kernels.buffers import FLOAT32, Array, Buffer, Constant
from gemmserve.kernels.opencl.planning.executable import OpenClExecutable
from gemmserve.kernels.opencl.runtime.context import Context
from gemmserve.kernels.opencl.runtime.discovery import POCL
from gemmserve.kernels.opencl.tuning.selftest import with_one_tile
from gemmserve.kernels.program import Program
from gemmserve.kernels.reference import evaluate
from gemmserve.kernels.stage import FloatStage
from gemmserve.kernels.steps import Curve, Gemm, Pointwise, Step

EXACT_DIVISION = cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT
_NEEDED = {
    cl.device_fp_config.DENORM: "subnormal floats",
    cl.device_fp_config.INF_NAN: "infinities and NaN",
    cl.device_fp_config.ROUND_TO_NEAREST: "rounding to the nearest float",
}
_DEPTH, _COLUMNS = 70, 8


def claims(device: cl.Device, flag: int) -> bool:
    """PoCL claims little on Arm, where it has all the same. Its answers alone decide."""
    return bool(device.single_fp_config & flag) or device.platform.name == POCL


def float_defect(context: Context) -> str | None:
    """What the device lacks, by its own word or by its answers."""
    for flag, name in _NEEDED.items():
        if not claims(context.handle.devices[0], flag):
            return f"lacks {name}"
    for where, step in _hard_steps(context):
        program = Program((), (step.output,), (step,))
        executable = OpenClExecutable(where, program, KeepingCache())
        if executable.run([])[0].tobytes() != evaluate(program, [])(step.output).tobytes():
            return f"gave other float32 bytes in the self-test of {executable.kernels[0]}"
    return None


def _hard_steps(context: Context) -> Iterator[tuple[Context, Step]]:
    rng = np.random.default_rng(0)
    x, weights = _hard_operands(rng)
    # These show whether the compiler fuses what must be rounded twice.
    scale, bias = rng.random((2, _COLUMNS), FLOAT32)
    tiled = [(with_one_tile(context, tile), len(x)) for tile in context.tuning.float_tiles]
    for stage in (FloatStage(), FloatStage(scale=scale, bias=Constant.of(bias))):
        for where, rows in [(context, 7), *tiled]:  # few rows take the skinny kernel
            output = Buffer(FLOAT32, (1, rows, _COLUMNS))
            a, b = Constant.of(x[None, :rows]), Constant.of(weights[None])
            yield where, Gemm(input=a, weights=b, stage=stage, output=output)
    factors, rows_of_x = Constant.of(rng.random(_DEPTH, FLOAT32)), Constant.of(x)
    output = Buffer(FLOAT32, x.shape)
    yield context, Pointwise(input=rows_of_x, scale=factors, addend=rows_of_x, output=output)
    if claims(context.handle.devices[0], EXACT_DIVISION):
        yield context, Pointwise(input=rows_of_x, curve=Curve.SIGMOID, output=output)


def _hard_operands(rng: np.random.Generator) -> tuple[Array, Array]:
    """Random sums show another order or an unfused product. The first rows are special."""
    x = rng.standard_normal((20, _DEPTH), FLOAT32)
    weights = rng.standard_normal((_DEPTH, _COLUMNS), FLOAT32)
    x[:4] = 0
    # Just under a tie, which an fma that goes by way of float64 rounds the wrong way.
    x[0, :2], weights[:2, 0] = (1 + 2**-23, 1 + 2**-23), (1, 2**-24 - 2**-47)
    x[1, -1], weights[-1, 0] = -(2.0**-149), 0.25  # a sum that underflows to -0
    x[2] = rng.integers(1, 2**20, _DEPTH, np.int32).view(FLOAT32)  # subnormals
    x[3, 5:7] = np.inf, -np.inf
    x.view(np.uint32)[4, 3] = 0xFFC12345  # a NaN with a sign and a payload
    return x, weights
