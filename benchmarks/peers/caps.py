"""Holds peers to an instruction set below the CPU's best.

Most have a setting for that. The others believe CPUID, which many CPUs let a process answer itself.
"""

from __future__ import annotations

import os
from collections.abc import Iterable

from benchmarks.harness import x86

# oneDNN serves PyTorch and OpenVINO; ATen, FBGEMM and MKL serve PyTorch; OpenBLAS serves NumPy.
_VARIABLES = (
    "ONEDNN_MAX_CPU_ISA",
    "ATEN_CPU_CAPABILITY",
    "FBGEMM_ENABLE_INSTRUCTIONS",
    "MKL_ENABLE_INSTRUCTIONS",
    "OPENBLAS_CORETYPE",
)
_CAPS = {
    "avx2": ("AVX2", "avx2", "AVX2", "AVX2", "Haswell"),
    "avx_vnni": ("AVX2_VNNI", "avx2", "AVX2", "AVX2_E1", "Haswell"),
    "avx512": ("AVX512_CORE", "avx512", "AVX512", "AVX512", "SkylakeX"),
    "avx512_vnni": ("AVX512_CORE_VNNI", "avx512", "AVX512_E1", "AVX512_E1", "SkylakeX"),
}
_WITHOUT_SETTING = ("ai-edge-litert", "onnxruntime")
_COMPILED_FOR_THE_CPU = ("llama-cpp-python",)

# Bits of CPUID's leaf 7: EAX to EDX of subleaf 0, and then of subleaf 1.
_AMX = (0, 0, 0, 0x0340_0000, 0x0020_0000, 0, 0, 0x0000_0100)
_AVX512 = (0, 0xDC23_0000, 0x0000_5842, 0x0080_010C, 0x0000_0020, 0, 0, 0x0008_0000)
_AVX_VNNI = (0, 0, 0, 0, 0x0080_0010, 0, 0, 0x0000_0430)
_AVX512_VNNI = (0, 0, 0x0000_0800, 0, 0, 0, 0, 0)
_AVX2 = (0, 0x0000_0020, 0, 0, 0, 0, 0, 0)
_HIDDEN = {
    "avx": (_AMX, _AVX512, _AVX_VNNI, _AVX2),
    "avx2": (_AMX, _AVX512, _AVX_VNNI),
    "avx_vnni": (_AMX, _AVX512),
    "avx512": (_AMX, _AVX512_VNNI, _AVX_VNNI),
    "avx512_vnni": (_AMX,),
}


def environment(isa: str) -> dict[str, str]:
    """The libraries read these as they load."""
    return dict(zip(_VARIABLES, _CAPS[isa], strict=True)) if isa in _CAPS else {}


def impose(isa: str, libraries: Iterable[str]) -> list[str]:
    """Call this before the libraries load. It names those that go on using all that the CPU has."""
    if isa not in _CAPS:
        return list(libraries)
    os.environ.update(environment(isa))
    uncapped = _COMPILED_FOR_THE_CPU + (() if hide_above(isa) else _WITHOUT_SETTING)
    return [library for library in libraries if library in uncapped]


def hide_above(isa: str) -> bool:
    """Whether CPUID will show no more than this to the libraries that load from here on."""
    return x86.hide_features([sum(bits) for bits in zip(*_HIDDEN[isa], strict=True)])
