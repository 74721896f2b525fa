"""Checks the kernels that are built on cl/warps.cl against the reference."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from gemmserve.kernels import transformer_steps as steps
from gemmserve.kernels.backend import DeviceFaultError, KeepingCache, NotFiniteError
from gemmserve.kernels.buffers import FLOAT16, FLOAT32, INT32, UINT8, Buffer, Constant, DType
from gemmserve.kernels.opencl.planning.executable import OpenClExecutable
from gemmserve.kernels.opencl.runtime.context import Context
from gemmserve.kernels.opencl.source.modules import TUNED_HEADS
from gemmserve.kernels.program import Program
from gemmserve.kernels.reference import evaluate
from gemmserve.kernels.steps import Step


def check_warp_kernels(context: Context) -> None:
    for step in _steps():
        program = Program((), tuple(step.writes), (step,))
        expected = [array.tobytes() for array in map(evaluate(program, []), step.writes)]
        try:
            found = OpenClExecutable(context, program, KeepingCache()).run([])
        except NotFiniteError:
            found = []
        if [array.tobytes() for array in found] != expected:
            raise DeviceFaultError(f"{type(step).__name__} gave a wrong answer in its self-test")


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
