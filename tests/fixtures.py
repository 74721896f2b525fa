"""Fixtures for the engine's and the service's tests, whose conftest files import them."""

import pytest

from gemmserve import Engine
from tests.conftest import BACKENDS
from tests.serving import BorrowedDevice, engine_with, serving


@pytest.fixture(scope="session")
def engine():
    """On the CPU. It is shared, so give weights names of the test's own."""
    with Engine(devices="cpu", threads=2) as engine:
        yield engine


@pytest.fixture
def each_engine(backend):
    """An engine for each CPU instruction set and OpenCL device."""
    with engine_with(BorrowedDevice(backend)) as engine:
        yield engine


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("store"), threads=2) as served:
        yield served


@pytest.fixture(scope="module", params=BACKENDS)
def each_server(request, tmp_path_factory):
    device = BorrowedDevice(BACKENDS[request.param]())
    with serving(tmp_path_factory.mktemp("store"), [device]) as served:
        yield served


@pytest.fixture(params=["engine", "client"])
def api(request):
    """`Engine` and then `Client`, which must behave alike."""
    if request.param == "engine":
        return request.getfixturevalue("engine")
    return request.getfixturevalue("server").client
