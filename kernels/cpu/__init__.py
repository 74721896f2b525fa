"""The CPU backend: C++ kernels, picked at run time for the processor. See docs/cpu.md."""

from gemmserve.kernels.cpu._native import (
    Signature,
    available_isas,
    concatenate,
    default_float_mode,
    floats_as_json,
    free_recycled,
    lock_waits,
)
from gemmserve.kernels.cpu.backend import CpuBackend, CpuExecutable
from gemmserve.kernels.host import default_threads, processor_name

__all__ = [
    "CpuBackend",
    "CpuExecutable",
    "Signature",
    "available_isas",
    "concatenate",
    "default_float_mode",
    "default_threads",
    "floats_as_json",
    "free_recycled",
    "lock_waits",
    "processor_name",
]
