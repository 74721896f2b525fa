"""Float32 results depend on nothing but their operands."""

import ctypes
import platform
import struct
from contextlib import contextmanager

import numpy as np
import pytest

from gemmserve.kernels.cpu import CpuBackend, available_isas, default_float_mode
from tests.kernels.cpu.programs import checked_kernel, conv, gemm
from tests.kernels.harness import Cache, Expectation

each_isa = pytest.mark.parametrize("isa", available_isas())
# Where glibc's fenv_t has the control register, and its bits that flush and round upward.
CONTROL = {"x86_64": (28, 0x8040 | 0x4000), "aarch64": (0, 1 << 24 | 1 << 22)}
needs_glibc = pytest.mark.skipif(
    platform.libc_ver()[0] != "glibc" or platform.machine() not in CONTROL,
    reason="it sets the float mode through glibc",
)


@contextmanager
def flushing_and_rounding_upward():
    libm, saved = ctypes.CDLL("libm.so.6"), ctypes.create_string_buffer(64)
    libm.fegetenv(saved)
    changed, (offset, bits) = ctypes.create_string_buffer(saved.raw), CONTROL[platform.machine()]
    struct.pack_into("I", changed, offset, struct.unpack_from("I", saved, offset)[0] | bits)
    libm.fesetenv(changed)
    try:
        yield
    finally:
        libm.fesetenv(saved)


def flushes(tiny=np.float32(2.0**-126)):  # noqa: B008
    return (tiny / np.float32(4)).view(np.uint32) == 0


@needs_glibc
@each_isa
@pytest.mark.parametrize("threads", [1, 3])
def test_the_callers_float_mode_changes_nothing_and_is_kept(isa, threads):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((256, 64), np.float32)
    x[::2] *= np.float32(2.0**-130)
    case = gemm(x, rng.standard_normal((64, 128), np.float32))
    with flushing_and_rounding_upward():
        executable = CpuBackend(threads, isa).compile(case.program, Cache())
        outputs = executable.run(case.inputs)
        assert flushes()
    Expectation(case).check(outputs, executable.kernels)


@needs_glibc
def test_python_can_ask_for_the_default_float_mode():
    with flushing_and_rounding_upward():
        with default_float_mode():
            assert not flushes()
        assert flushes()


@each_isa
@pytest.mark.parametrize("exponent", [0, 103, -126, -127, -140])
def test_a_term_near_a_tie_rounds_once(isa, exponent):
    """Each product misses half a unit of its sum by less than a double can hold beside the sum."""
    unit = 2.0 ** max(exponent - 23, -149)
    sums = np.outer([1, -1], 2.0**exponent + unit * np.arange(8)).ravel()
    x = np.float32([[total, (1 + 2.0**-23) * 2.0**-30] for total in sums])
    halves = np.array([1 - 2.0**-23, -1 + 2.0**-23, 1 - 2.0**-24, 1]) * unit * 2.0**29
    checked_kernel(CpuBackend(1, isa), gemm(x, np.float32([np.ones(4), halves])))


@each_isa
@pytest.mark.parametrize("groups", [1, 32])
@pytest.mark.parametrize("weight", [1, np.inf, np.nan])
def test_padding_is_a_zero_that_is_multiplied(isa, groups, weight):
    rng = np.random.default_rng(0)
    weights = rng.standard_normal((32, 3, 3, 32 // groups), np.float32)
    weights[5, 0, 0, 0] = weight
    x = rng.standard_normal((2, 9, 8, 32), np.float32)
    x[1, 4, 4, 3] = -np.nan
    kernel = checked_kernel(CpuBackend(1, isa), conv(x, weights, groups=groups))
    assert ("bordered" in kernel) == (groups == 1 and weight == 1)  # which skips the padding
