"""Builds and calls x86.c."""

from __future__ import annotations

import ctypes
import platform
from collections.abc import Callable, Sequence

from benchmarks.harness.c_library import library_beside

_SUPPORTED = (platform.system(), platform.machine()) == ("Linux", "x86_64")


def peak_loop(dtype: str, isa: str) -> Callable[[], int] | None:
    """Multiplies on one core as fast as it can, and returns the number of operations."""
    if not _SUPPORTED or isa not in ("avx2", "avx512", "avx512_vnni", "amx"):
        return None
    shares_floats = dtype == "float32" and isa != "avx2"
    loop = library_beside(__file__)["float32_avx512" if shares_floats else f"{dtype}_{isa}"]
    loop.restype = ctypes.c_long
    return loop


def hide_features(bits: Sequence[int]) -> bool:
    """Whether libraries loaded from here on will miss these bits of CPUID."""
    masks = (ctypes.c_uint32 * 8)(*bits)
    return _SUPPORTED and bool(library_beside(__file__).hide_features(masks))
