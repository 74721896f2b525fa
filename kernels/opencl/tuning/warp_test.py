"""Checks the kernels that are built on cl/warps.cl against the reference."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from gemmserve.kernels import transformer_steps as steps
from gemmserve.kernels.backend import DeviceFaultError, KeepingCache, NotFiniteError
from gemmserve.kernels.buffers import FLOAT16, FLOAT32, INT8, INT32, UINT8, Buffer, Constant, DType
from gemmserve.kernels.opencl.planning.executable import OpenClExecutable
from gemmserve.kernels.opencl.runtime.context import Context
from gemmserve.kernels.opencl.source.modules import TUNED_HEADS
from gemmserve.kernels.program import Program
from gemmserve.kernels.reference import evaluate
from gemmserve.kernels.stage import FloatStage
from gemmserve.kernels.steps import Gemm, Step


def check_warp_kernels(context: Context) -> None:
    for program in _programs():
        expected = [array.tobytes() for array in map(evaluate(program, []), program.outputs)]
        try:
            found = OpenClExecutable(context, program, KeepingCache()).run([])
        except NotFiniteError:
            found = []
        if [array.tobytes() for array in found] != expected:
            names = " and ".join(type(step).__name__ for step in program.steps)
            raise DeviceFaultError(f"{names} gave a wrong answer in its self-test")


def _programs() -> Iterator[Program]:
    for some in (*((step,) for step in _steps()), *map(_layer, TUNED_HEADS)):
        yield Program((), tuple(some[-1].writes), some)


def _layer(depth: int) -> tuple[Step, ...]:
    """Few rows through each kind of link of a chain."""
    rng, rows, width = np.random.default_rng(0), 37, 128

    def noise(*shape: int) -> Constant:
        return Constant.of(rng.standard_normal(shape, FLOAT32))

    def rotation() -> dict[str, Any]:
        outputs = {"scale": Buffer(FLOAT32, (rows,)), "output": Buffer(UINT8, (rows, width))}
        return {"balance": noise(width), "block": 128, "label": "", **outputs}

    def product(x: steps.Rotation, dtype: DType, columns: int, addend: Buffer | None) -> Gemm:
        scale = rng.random(columns, FLOAT32) / 4096
        return Gemm(
            input=x.output.reshape(1, rows, width),
            weights=Constant.of(rng.integers(-128, 128, (1, width, columns), INT8)),
            input_zero_point=128,
            stage=FloatStage(scale=scale, row_scale=x.scale, addend=addend, bias=noise(columns)),
            output=Buffer(dtype, (1, rows, columns)),
        )

    x, normalized = noise(rows, width), Buffer(FLOAT32, (rows, width))
    norm = steps.QuantizeNormalized(input=x, epsilon=1e-5, normalized=normalized, **rotation())
    projection = product(norm, FLOAT16, 3 * width, None)
    attention = steps.IntegerAttention(
        input=projection.output.reshape(rows, 3, -1, depth),
        ends=Constant.of(np.array([5, rows], INT32)),
        longest=rows,
        scale=0.25,
        label="",
        output=Buffer(FLOAT16, (rows, width // depth, depth)),
    )
    mixed = steps.QuantizeRotated(input=attention.output.reshape(rows, width), **rotation())
    last = product(mixed, FLOAT32, width, normalized.reshape(1, rows, width))
    return norm, projection, attention, mixed, last


def _steps() -> Iterator[Step]:
    rng = np.random.default_rng(0)

    def noise(dtype: DType, *shape: int) -> Constant:
        return Constant.of(rng.standard_normal(shape).astype(dtype))

    rows, width = shape = 13, 384
    rotation: dict[str, Any] = {"balance": noise(FLOAT32, width), "block": 128, "label": ""}
    rotation |= {"scale": Buffer(FLOAT32, (rows,)), "output": Buffer(UINT8, shape)}
    yield steps.QuantizeRotated(
        input=noise(FLOAT16, *shape), gelu=True, gate=noise(FLOAT16, *shape), **rotation
    )
    yield steps.QuantizeNormalized(
        input=noise(FLOAT32, *shape),
        epsilon=1e-5,
        gain=noise(FLOAT32, width),
        bias=noise(FLOAT32, width),
        normalized=Buffer(FLOAT32, shape),
        **rotation,
    )
    for depth in TUNED_HEADS:
        # The second sequences are short enough to take one launch.
        for ends, bias, reach in ([5, 262], None, None), ([5, 99, 100], noise(FLOAT32, 2, 21), 40):
            yield steps.IntegerAttention(
                input=noise(FLOAT16, ends[-1], 3, 2, depth),
                ends=Constant.of(np.array(ends, INT32)),
                longest=257,
                scale=0.25,
                bias=bias,
                reach=reach,
                label="",
                output=Buffer(FLOAT16, (ends[-1], 2, depth)),
            )
