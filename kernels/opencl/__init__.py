"""The OpenCL backend. Each folder stands only on those before it:

    cl/         the kernels
    source/     that source as Python sees it: paths, tiles, modules and records
    runtime/    all that calls the driver: discovery, building, memory, streams and waiting
    planning/   from the steps of a program to launches
    tuning/     which tiles a device uses, and their self-test

`discover` finds devices, and `OpenClBackend` turns one into a `Backend`. Importing this package
loads neither pyopencl nor any driver.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from gemmserve.kernels.opencl.runtime.discovery import DeviceInfo, Discovery, discover
from gemmserve.kernels.opencl.source.paths import PATHS

if TYPE_CHECKING:
    from gemmserve.kernels.opencl.backend import OpenClBackend

__all__ = ["PATHS", "DeviceInfo", "Discovery", "OpenClBackend", "discover"]


def __getattr__(name: str) -> Any:
    if name != "OpenClBackend":
        raise AttributeError(name)
    from gemmserve.kernels.opencl.backend import OpenClBackend

    return OpenClBackend
