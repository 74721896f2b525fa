import copy

import pytest

from gemmserve.kernels.opencl.runtime import streams
from tests.kernels.opencl.devices import OPENCL_BACKENDS, default_backend


@pytest.fixture
def opencl():
    """The shared device, with streams of its own."""
    own = copy.copy(default_backend())
    own.context = copy.copy(own.context)
    shared = own.context.streams
    own.context.streams = streams.StreamPool(shared._context, shared._programs)
    yield own
    own.close()


@pytest.fixture(params=OPENCL_BACKENDS)
def each_path(request):
    return OPENCL_BACKENDS[request.param]()
