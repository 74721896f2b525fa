"""Checks a device's products against NumPy before it is trusted with a request."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Hashable
from dataclasses import replace

import numpy as np

from gemmserve.kernels.backend import DeviceFaultError, Prepared
from gemmserve.kernels.buffers import FLOAT32, INT8, UINT8, Array, Buffer, Constant, DType
from gemmserve.kernels.opencl.device import Device
from gemmserve.kernels.opencl.executable import OpenClExecutable
from gemmserve.kernels.opencl.tuning import Tile
from gemmserve.kernels.program import Program
from gemmserve.kernels.stage import FloatStage
from gemmserve.kernels.steps import Gemm


class _NoCache:
    def get(self, key: Hashable, prepare: Callable[[], Prepared]) -> Prepared:
        return prepare()

    def has_room(self, key: Hashable, nbytes: int) -> bool:
        return True


def self_test(device: Device) -> None:
    """Runs each tile and the skinny kernel on ragged shapes that span more than one tile."""
    tuning = device.tuning
    integer_cases = itertools.product((UINT8, INT8), tuning.integer_tiles)
    for dtype, tile in (*integer_cases, *((FLOAT32, tile) for tile in tuning.float_tiles)):
        with_one_tile = copy.copy(device)
        with_one_tile.tuning = replace(tuning, float_tiles=(tile,), integer_tiles=(tile,))
        _check(with_one_tile, dtype, tile, tile.rows + 5)
    for dtype in (UINT8, FLOAT32):
        _check(device, dtype, tuning.float_tiles[-1], rows=3)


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
