import socket

import pytest

from tests.deploy.rig import Rig
from tests.deploy.seaweed import Seaweed


@pytest.fixture(scope="session", autouse=True)
def isolated():
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        pytest.exit("run these with `make test-deploy`, which leaves them only loopback", 2)


@pytest.fixture
def rig(tmp_path):
    with Rig(tmp_path) as rig:
        yield rig


@pytest.fixture(scope="session")
def seaweed(tmp_path_factory):
    with Rig(tmp_path_factory.mktemp("seaweed")) as rig:
        yield Seaweed(rig)
