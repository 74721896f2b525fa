"""The OpenCL backend. The kernels are in cl/; the Python here builds and launches them.

`discover` finds devices, and `OpenClBackend` turns one into a `Backend`. Importing this package
loads neither pyopencl nor any driver.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from gemmserve.kernels.opencl.discovery import DeviceInfo, Discovery, discover
from gemmserve.kernels.opencl.tuning import PATHS

if TYPE_CHECKING:
    from gemmserve.kernels.opencl.backend import OpenClBackend

__all__ = ["PATHS", "DeviceInfo", "Discovery", "OpenClBackend", "discover"]


def __getattr__(name: str) -> Any:
    if name != "OpenClBackend":
        raise AttributeError(name)
    from gemmserve.kernels.opencl.backend import OpenClBackend

    return OpenClBackend
