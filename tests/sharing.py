"""Stores that several replicas share, and that can be taken down."""

from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

from tests.bucket import aws_variables, fake_s3


@dataclass
class Shared:
    location: object
    outage: Callable  # a context manager


@pytest.fixture
def s3(monkeypatch):
    with fake_s3() as server:
        for name, value in aws_variables(server.endpoint).items():
            monkeypatch.setenv(name, value)
        yield server


@pytest.fixture(params=["folder", "bucket"])
def shared(request, tmp_path):
    if request.param == "folder":
        return shared_folder(tmp_path / "store")
    server = request.getfixturevalue("s3")

    @contextmanager
    def outage():
        before, server.before = server.before, lambda method, key: 403  # which is not retried
        yield
        server.before = before

    return Shared("s3://bucket/some/prefix", outage)


def shared_folder(root):
    @contextmanager
    def unmounted():
        away = root.rename(root.with_name("away"))
        root.mkdir()
        yield
        away.rename(root)  # fails if anything was written to the bare mount point

    return Shared(root, unmounted)


def scaling_model(factor):
    """y = factor · x."""
    x, y = (helper.make_tensor_value_info(n, TensorProto.FLOAT, ["n", 1]) for n in "xy")
    weights = numpy_helper.from_array(np.float32([[factor]]), "w")
    node = helper.make_node("MatMul", ["x", "w"], ["y"])
    graph = helper.make_graph([node], "scaling", [x], [y], [weights])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]).SerializeToString()
