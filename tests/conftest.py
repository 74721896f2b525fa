"""The backends that tests run on."""

from functools import cache, partial

import pytest

from gemmserve.kernels.cpu import CpuBackend, available_isas
from tests.kernels.opencl.devices import OPENCL_BACKENDS


def backend_makers():
    """By test id. A backend is made only if a selected test needs it."""
    makers = {f"cpu-{isa}": partial(CpuBackend, threads=1, isa=isa) for isa in available_isas()}
    makers["cpu-threads"] = partial(CpuBackend, threads=3)
    return makers | OPENCL_BACKENDS


BACKENDS = {name: cache(make) for name, make in backend_makers().items()}


@pytest.fixture(params=BACKENDS)
def backend(request):
    return BACKENDS[request.param]()
