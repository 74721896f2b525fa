"""The OpenCL devices that tests run on. Run as a module, it opens every path of every GPU."""

import os
from functools import cache, partial

import pytest

from gemmserve.kernels import opencl
from gemmserve.kernels.opencl.source.paths import paths_offered


def missing(what):
    """CI must have everything; elsewhere a test that cannot run is skipped."""
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(what)


@cache
def first_device():
    """A GPU if there is one."""
    found = opencl.discover()
    if not found.devices:
        missing(f"no OpenCL device, not even PoCL. {found.problem}")
    return found.devices[0]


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
