"""Holds peers to an instruction set below the CPU's best, where they have a setting for it."""

from __future__ import annotations

from benchmarks.peers import LIBRARIES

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
    "avx512_vnni": ("AVX512_CORE_VNNI", "avx512", "AVX512_E1", "AVX512_E1", "SkylakeX"),
}
_WITHOUT_SETTING = ("litert", "ort")


def environment(isa: str) -> dict[str, str]:
    """The libraries read these as they load."""
    return dict(zip(_VARIABLES, _CAPS[isa], strict=True)) if isa in _CAPS else {}


def uncapped(isa: str) -> list[str]:
    """The libraries that go on using all that the CPU has."""
    return [LIBRARIES[module] for module in (_WITHOUT_SETTING if isa in _CAPS else LIBRARIES)]
