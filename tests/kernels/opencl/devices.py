"""The OpenCL devices that tests run on. Run as a module, it opens every path of every GPU."""

import os
import sys
import warnings
from functools import cache, partial
from pathlib import Path

import pytest

from gemmserve.kernels import opencl
from gemmserve.kernels.opencl.source.paths import paths_offered

# Where `make test` installs PoCL, and lists it with the system's other drivers.
POCL_FOLDER = Path(sys.prefix, "pocl")
POCL_VENDORS = POCL_FOLDER / "vendors"
LEFT_OUT = "left out because "

if POCL_VENDORS.is_dir():
    os.environ.setdefault("OCL_ICD_VENDORS", str(POCL_VENDORS))
    os.environ.setdefault("POCL_CACHE_DIR", str(POCL_FOLDER / "cache"))


def missing(what):
    """CI must have everything; elsewhere a test that cannot run is skipped, and listed."""
    if os.environ.get("CI") == "true":
        pytest.fail(what, pytrace=False)
    pytest.skip(LEFT_OUT + what)


@cache
def _first_device_or_why_not():
    found = opencl.discover()
    cure = "" if POCL_VENDORS.is_dir() else " `make test` installs PoCL if conda-forge has it."
    if not found.devices:
        return f"there is no OpenCL device. {found.problem}{cure}"
    import pyopencl as cl  # the checks that emulate other processors do not have it

    info = found.devices[0]
    try:
        with warnings.catch_warnings(action="ignore"):  # some drivers always leave a log
            cl.Program(cl.Context([info.handle]), "kernel void nothing(void) {}").build()
    except cl.Error:
        return f"{info.platform} {info.driver_version} compiles nothing for {info.name}.{cure}"
    return info


def first_device():
    """A GPU if there is one."""
    if isinstance(found := _first_device_or_why_not(), str):
        missing(found)
    return found


@cache
def default_backend():
    return opencl.OpenClBackend(first_device())


def opencl_makers():
    """Every path of every GPU, or else one device that runs on the CPU."""
    makers = {
        f"opencl{index}-{path}": cache(partial(opencl.OpenClBackend, info, path))
        for index, info in enumerate(opencl.discover(gpus_only=True).devices)
        for path in paths_offered(info.handle)
    }
    return makers or {"opencl": default_backend}


OPENCL_BACKENDS = opencl_makers()

if __name__ == "__main__":  # fills the driver's cache, so that test processes do not all compile
    if "opencl" in OPENCL_BACKENDS:
        raise SystemExit(opencl.discover(gpus_only=True).problem)
    for name, make in OPENCL_BACKENDS.items():
        print(name, make().info.name)
