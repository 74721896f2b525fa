"""Checks a device's products against NumPy before it is trusted with a request."""

from __future__ import annotations

import copy
import subprocess
import sys
from collections.abc import Callable, Hashable
from dataclasses import replace

import numpy as np

from gemmserve.kernels.backend import DeviceFaultError, DeviceMemoryError, Prepared
from gemmserve.kernels.buffers import FLOAT32, INT8, UINT8, Array, Buffer, Constant, DType
from gemmserve.kernels.opencl.device import Device
from gemmserve.kernels.opencl.discovery import DeviceInfo, discover
from gemmserve.kernels.opencl.errors import translated_errors
from gemmserve.kernels.opencl.executable import OpenClExecutable
from gemmserve.kernels.opencl.tuning import Tile, paths_offered, tuning_for
from gemmserve.kernels.program import Program
from gemmserve.kernels.stage import FloatStage
from gemmserve.kernels.steps import Gemm

_REHEARSAL_SECONDS = 300


class _NoCache:
    def get(self, key: Hashable, prepare: Callable[[], Prepared]) -> Prepared:
        return prepare()

    def has_room(self, key: Hashable, nbytes: int) -> bool:
        return True


def open_tested(info: DeviceInfo, path: str) -> Device:
    try:
        with translated_errors():
            device = Device(info, tuning_for(info.handle, path, info.is_gpu))
        self_test(device)
    except DeviceMemoryError as error:
        raise DeviceFaultError(f"{info.name} has too little free memory: {error}") from error
    return device


def rehearse(info: DeviceInfo, path: str) -> None:
    """Tests a path in another process, since a kernel that crashes can spoil a driver for good.

    The driver caches what that process compiles, so this one need not compile it again.
    """
    index = discover(gpus_only=info.is_gpu).devices.index(info)
    command = [sys.executable, "-P", "-m", __name__, str(index), path]
    try:
        subprocess.run(command, capture_output=True, check=True, timeout=_REHEARSAL_SECONDS)
    except subprocess.CalledProcessError as error:
        cause = error.stderr.decode(errors="replace").strip()[-500:]
        raise DeviceFaultError(f"its self-test ended with {error.returncode}: {cause}") from error
    except (subprocess.TimeoutExpired, OSError) as error:
        raise DeviceFaultError(f"its self-test did not finish: {error}") from error


def with_one_tile(device: Device, tile: Tile) -> Device:
    """The same device, made to use one of its tiles whatever the shape."""
    narrowed = copy.copy(device)
    narrowed.tuning = replace(device.tuning, float_tiles=(tile,), integer_tiles=(tile,))
    return narrowed


def self_test(device: Device) -> None:
    """Runs each tile and the skinny kernel on ragged shapes that span more than one tile."""
    for dtype in (UINT8, INT8, FLOAT32):
        for tile in device.tuning.tiles(dtype):
            _check(with_one_tile(device, tile), dtype, tile, tile.rows + 5)
        _check(device, dtype, tile, rows=3)


def _check(device: Device, dtype: DType, tile: Tile, rows: int) -> None:
    """The floats are small whole numbers, so their sums are exact in any order.

    The scale and the bias then show whether the compiler fuses what must be rounded twice.
    """
    rng = np.random.default_rng(0)
    columns, depth = tile.columns + 6, (9 * tile.depth * 16 - 3) // dtype.itemsize
    x = rng.integers(0, 256, (1, rows, depth)).astype(dtype)
    weights = rng.integers(-128, 128, (1, depth, columns)).astype(INT8)
    scale, bias = rng.random((2, columns), FLOAT32)
    zero_point = 0 if dtype == FLOAT32 else 7
    sums: Array = np.einsum("gmk,gkn->gmn", x.astype(np.int32) - zero_point, weights)
    expected = sums.astype(FLOAT32) * scale + bias * 2**15

    step = Gemm(
        input=Buffer(dtype, x.shape),
        weights=Constant.of(weights.astype(FLOAT32 if dtype == FLOAT32 else INT8)),
        input_zero_point=zero_point,
        stage=FloatStage(scale=scale, bias=Constant.of(bias * 2**15)),
        output=Buffer(FLOAT32, expected.shape),
    )
    executable = OpenClExecutable(
        device, Program((step.input,), (step.output,), (step,)), _NoCache()
    )
    if not np.array_equal(executable.run([x])[0], expected):
        raise DeviceFaultError(f"{executable.kernels[0]} gave a wrong answer in its self-test")


if __name__ == "__main__":
    _info, _path = discover().devices[int(sys.argv[1])], sys.argv[2]
    if _path not in paths_offered(_info.handle):
        sys.exit(f"{_info.name} has no path {_path}")
    open_tested(_info, _path)
