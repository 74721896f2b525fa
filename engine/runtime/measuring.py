"""Before a device takes work, it must give right answers, and we must know how fast it is."""

from __future__ import annotations

import time
from collections.abc import Callable

import numpy as np

from gemmserve.engine.runtime.forecast import Rates
from gemmserve.engine.runtime.pool import Pool
from gemmserve.kernels.backend import Backend, DeviceFaultError, Executable, Timing
from gemmserve.kernels.buffers import FLOAT32, INT8, INT32, UINT8, Array, Buffer, Constant, DType
from gemmserve.kernels.program import Program
from gemmserve.kernels.stage import FloatStage, IntegerStage, type_range
from gemmserve.kernels.steps import Copy, Gemm

_LONG_ENOUGH = 0.0005  # seconds of one run, for a rate that is not mostly overhead

Trial = tuple[Program, Array]


def self_test(backend: Backend) -> None:
    """Ragged products of extreme values, small enough to be exact in float32 too."""
    for dtype, weight_dtype in ((UINT8, INT8), (FLOAT32, FLOAT32)):
        for rows in (1, 37):
            a = np.resize([255, 255, 0, 254, 7, 255, 128], (1, rows, 131))
            b = np.resize([127, 127, -128, -128, 3], (1, 131, 67))
            program, data = _product(a.astype(dtype), b.astype(weight_dtype))
            expected = (a[..., None] * b[:, None]).sum(axis=2)
            if not np.array_equal(_compile(backend, program).run([data])[0], expected):
                raise DeviceFaultError(f"it gave a wrong {dtype} product in its self-test")


def measure_rates(backend: Backend) -> Rates:
    overhead, _ = _time(backend, _copy(1))
    copy, wall, timing = _until_long_enough(backend, _copy, [1 << 18, 1 << 20, 1 << 22])
    nbytes = 2 * copy.inputs[0].nbytes
    return Rates(
        overhead=overhead,
        integer=_product_rate(backend, UINT8, INT8),
        floating=_product_rate(backend, FLOAT32, FLOAT32),
        memory=nbytes / max(timing.run, 1e-7),
        transfer=nbytes / max(wall - timing.run - overhead, 1e-7),
    )


def _product_rate(backend: Backend, dtype: DType, weight_dtype: DType) -> float:
    def cube(size: int) -> Trial:
        row = np.arange(size) * 37 % 61
        a = np.tile(row.astype(dtype), (1, size, 1))
        return _product(a, np.tile((row - 30).astype(weight_dtype), (1, size, 1)))

    program, _, timing = _until_long_enough(backend, cube, [128, 256, 512, 1024, 2048])
    return program.operations / max(timing.run, 1e-7)


def _until_long_enough(
    backend: Backend, trial: Callable[[int], Trial], sizes: list[int]
) -> tuple[Program, float, Timing]:
    for size in sizes:
        program, data = trial(size)
        wall, timing = _time(backend, (program, data))
        if timing.run > _LONG_ENOUGH:
            break
    return program, wall, timing


def _time(backend: Backend, trial: Trial) -> tuple[float, Timing]:
    executable, runs = _compile(backend, trial[0]), []
    for _ in range(4):
        start = time.perf_counter()
        _, timing = executable.run_timed([trial[1]])
        runs.append((time.perf_counter() - start, timing))
    return min(runs)


def _compile(backend: Backend, program: Program) -> Executable:
    return Pool[Executable].unbounded().get(None, lambda cache: backend.compile(program, cache))


def _product(a: Array, b: Array) -> Trial:
    low, high = type_range(INT32)
    floats = a.dtype == FLOAT32
    source = Buffer(a.dtype, a.shape)
    step = Gemm(
        input=source,
        weights=Constant(b.dtype, b.shape, None, lambda: b),
        stage=FloatStage() if floats else IntegerStage(low=low, high=high),
        output=Buffer(FLOAT32 if floats else INT32, (*a.shape[:2], b.shape[2])),
    )
    return Program((source,), (step.output,), (step,)), a


def _copy(size: int) -> Trial:
    source, output = Buffer(FLOAT32, (size,)), Buffer(FLOAT32, (size,))
    step = Copy(input=source, strides=(1,), output=output)
    return Program((source,), (output,), (step,)), np.ones(size, FLOAT32)
