"""Builds and calls x86.c."""

from __future__ import annotations

import ctypes
import platform
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path

_SUPPORTED = (platform.system(), platform.machine()) == ("Linux", "x86_64")


@cache
def _library() -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        built, source = Path(folder, "x86.so"), Path(__file__).with_suffix(".c")
        subprocess.run(["cc", "-O2", "-shared", "-fPIC", source, "-o", built], check=True)
        return ctypes.CDLL(str(built))


def peak_loop(dtype: str, isa: str) -> Callable[[], int] | None:
    """Multiplies on one core as fast as it can, and returns the number of operations."""
    if not _SUPPORTED or isa not in ("avx2", "avx512", "avx512_vnni", "amx"):
        return None
    shares_floats = dtype == "float32" and isa != "avx2"
    loop = _library()["float32_avx512" if shares_floats else f"{dtype}_{isa}"]
    loop.restype = ctypes.c_long
    return loop


def hide_features(bits: Sequence[int]) -> bool:
    """Whether libraries loaded from here on will miss these bits of CPUID."""
    return _SUPPORTED and bool(_library().hide_features((ctypes.c_uint32 * 8)(*bits)))
