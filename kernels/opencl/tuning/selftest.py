"""Checks a device's products against NumPy before it is trusted with a request."""

from __future__ import annotations

import copy
import pickle
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np

from gemmserve.kernels.backend import (
    DeviceFaultError,
    DeviceMemoryError,
    KeepingCache,
    StoppedError,
)
from gemmserve.kernels.buffers import (
    FLOAT16,
    FLOAT32,
    INT8,
    INT32,
    UINT8,
    Array,
    Buffer,
    Constant,
    DType,
)
from gemmserve.kernels.opencl.planning.executable import OpenClExecutable
from gemmserve.kernels.opencl.runtime.context import Context
from gemmserve.kernels.opencl.runtime.discovery import DeviceInfo, discover
from gemmserve.kernels.opencl.runtime.errors import translated_errors
from gemmserve.kernels.opencl.source.paths import paths_offered
from gemmserve.kernels.opencl.source.tiles import Tile, Tuning
from gemmserve.kernels.opencl.tuning.warp_test import check_warp_kernels
from gemmserve.kernels.program import Program
from gemmserve.kernels.stage import (
    FloatStage,
    IntegerStage,
    OutputStage,
    QuantizedSum,
    Rescale,
    Residual,
    Rule,
)
from gemmserve.kernels.steps import Conv, Window

_SUBPROCESS_SECONDS = 300
_POLL_SECONDS = 0.1


def open_tested(
    info: DeviceInfo, tuning: Tuning, is_wanted: Callable[[], bool] = lambda: True
) -> Context:
    try:
        with translated_errors():
            context = Context(info, tuning, is_wanted)
        self_test(context)
    except DeviceMemoryError as error:
        raise DeviceFaultError(f"{info.name} has too little free memory: {error}") from error
    return context


def test_in_subprocess(info: DeviceInfo, tuning: Tuning, is_wanted: Callable[[], bool]) -> None:
    """Tests kernels in another process, since a kernel that crashes can spoil a driver for good.

    The driver caches what that process compiles, so this one need not compile it again.
    """
    if info not in (listed := discover(gpus_only=info.is_gpu).devices):
        raise DeviceFaultError("its driver no longer lists it")
    task = pickle.dumps((listed.index(info), tuning)).hex()
    try:
        status, errors = _run([sys.executable, "-P", "-m", __name__, task], is_wanted)
    except OSError as error:
        raise DeviceFaultError(f"its self-test did not finish: {error}") from error
    # Ctrl-C reaches it too. That is no fault of the path, so no slower one is to be tried.
    if -status in (signal.SIGINT, signal.SIGTERM):
        raise InterruptedError("its self-test was interrupted")
    if status:
        cause = errors.decode(errors="replace").strip()[-500:]
        raise DeviceFaultError(f"its self-test ended with {status}: {cause}")


def _run(command: list[str], is_wanted: Callable[[], bool]) -> tuple[int, bytes]:
    """Its exit status and its standard error."""
    end = time.monotonic() + _SUBPROCESS_SECONDS
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as child:
        try:
            while is_wanted():
                with suppress(subprocess.TimeoutExpired):
                    _, errors = child.communicate(timeout=_POLL_SECONDS)
                    return child.returncode, errors
                if time.monotonic() > end:
                    raise TimeoutError(f"it took over {_SUBPROCESS_SECONDS} s")
            raise StoppedError
        finally:
            child.kill()


def with_one_tile(context: Context, tile: Tile, units: int | None = None) -> Context:
    """The same device, made to use one tile whatever the shape, and perhaps fewer units."""
    narrowed, units = copy.copy(context), units or context.tuning.compute_units
    narrowed.tuning = replace(
        context.tuning, float_tiles=(tile,), integer_tiles=(tile,), compute_units=units
    )
    return narrowed


def self_test(context: Context) -> None:
    for dtype in (UINT8, INT8, FLOAT32):
        for tile in context.tuning.tiles(dtype):
            check_tile(context, dtype, tile)
        _check(context, dtype, rows=3, columns=12, depth=20)  # the skinny kernel
    if context.tuning.has_tensor_cores:
        check_warp_kernels(context)


def check_tile(context: Context, dtype: DType, tile: Tile) -> None:
    """On a ragged shape of four tiles, of which a work-group that can takes several."""
    narrowed = with_one_tile(context, tile, units=1)
    _check(narrowed, dtype, tile.rows + 5, tile.columns + 12, 3 * tile.depth + 1)


def _check(context: Context, dtype: DType, rows: int, columns: int, depth: int) -> None:
    """A padded convolution with three taps of about `depth` chunks, through each form of the stage.

    The floats are small whole numbers, so their sums are exact in any order; float_test.py has the
    hard cases.
    """
    rng, channels = np.random.default_rng(0), (16 * depth - 3) // dtype.itemsize
    x = rng.integers(0, 256, (1, rows, 1, channels)).astype(dtype)
    weights = rng.integers(-128, 128, (columns, 3, 1, channels))
    zero_point = 0 if dtype == FLOAT32 else 7
    padded = np.pad(x[0, :, 0].astype(np.float64) - zero_point, ((1, 1), (0, 0)))
    sums = sum(padded[tap : tap + rows] @ weights[:, tap, 0].T for tap in range(3))
    constant = Constant.of(weights.astype(FLOAT32 if dtype == FLOAT32 else INT8))

    for stage, expected in _stages(np.reshape(sums, (1, rows, 1, columns)), dtype, rng):
        step = Conv(
            input=Buffer(dtype, x.shape),
            weights=constant,
            window=Window((3, 1), padding=(1, 0)),
            input_zero_point=zero_point,
            stage=stage,
            output=Buffer(expected.dtype, expected.shape),
        )
        program = Program((step.input,), (step.output,), (step,))
        executable = OpenClExecutable(context, program, KeepingCache())
        if not np.array_equal(executable.run([x])[0], expected):
            raise DeviceFaultError(f"{executable.kernels[0]} gave a wrong answer in its self-test")


def _stages(
    sums: Array, dtype: DType, rng: np.random.Generator
) -> Iterator[tuple[OutputStage, Array]]:
    """With what they make of the sums."""
    columns = sums.shape[-1]
    if dtype == FLOAT32:
        yield FloatStage(), sums.astype(FLOAT32)
        return
    # These show whether the compiler fuses what must be rounded twice.
    scale, bias = rng.random((2, columns), FLOAT32)
    floats = sums.astype(FLOAT32) * scale
    yield FloatStage(scale=scale, bias=Constant.of(bias * 2**15)), floats + bias * 2**15
    by_row = rng.random((sums.shape[1], 1, 1), FLOAT32) / 256
    other = rng.random(sums.shape, FLOAT32)
    linear = FloatStage(scale=scale, row_scale=Constant.of(by_row.ravel()), bias=Constant.of(bias))
    scaled = sums.astype(FLOAT32) * (by_row * scale)
    yield linear, (scaled + bias).astype(FLOAT16)
    yield replace(linear, addend=Constant.of(other)), scaled + other + bias
    yield IntegerStage(low=-(2**31), high=2**31 - 1), sums.astype(INT32)

    by_shifting = Rescale(Rule.SINGLE, np.full(columns, 2**30, INT32), np.full(columns, -11, INT32))
    levels = np.floor(sums / 2**12 + 0.5).clip(-128, 127)
    yield IntegerStage(rescale=by_shifting, low=-128, high=127), levels.astype(INT8)

    by_floats = Rescale(Rule.FLOAT, scale / 2**11, np.zeros(columns, INT32))
    stage = IntegerStage(rescale=by_floats, zero_point=99, low=0, high=255)
    levels = (np.rint(floats / 2**11) + 99).clip(0, 255)
    yield stage, levels.astype(UINT8)

    addend = rng.integers(0, 256, sums.shape, UINT8)
    residual = Residual(Constant.of(addend), QuantizedSum(0.5, 0.25, 3.0, 0, 255), False)
    yield replace(stage, residual=residual), np.rint(levels / 2 + addend / 4 + 3).astype(UINT8)


if __name__ == "__main__":
    _index, _tuning = pickle.loads(bytes.fromhex(sys.argv[1]))
    _info = discover().devices[_index]
    if _tuning.path not in paths_offered(_info.handle):
        sys.exit(f"{_info.name} has no path {_tuning.path}")
    open_tested(_info, _tuning)
