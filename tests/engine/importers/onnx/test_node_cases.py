"""ONNX's own test cases for every operator that a model may hold, and other published vectors."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from gemmserve.engine.importers import manual
from gemmserve.engine.importers.onnx.operators import OPERATORS
from tests.conformance import vectors
from tests.engine.importers.networks import Net, run
from tests.engine.importers.onnx.node_cases import cases, excuse, outcome
from tests.test_docs import ROOT

LISTED = sorted(name for name in OPERATORS if "." not in name)


@pytest.mark.parametrize("op", LISTED)
def test_node_cases(engine, op):
    outcomes = {case.name: (outcome(engine, case), excuse(case)) for case in cases(op)}
    assert {name: why for name, (why, excused) in outcomes.items() if why and not excused} == {}
    assert not all(why for why, _ in outcomes.values())


def test_the_manual_lists_the_operators():
    page = (ROOT / "docs/onnx.md").read_text()
    current = manual.with_table(page, {name: one.section for name, one in OPERATORS.items()})
    assert page == current, "run python -m gemmserve.engine.importers.onnx.operators"


def test_max_pool_vectors(each_engine):
    for name, case in vectors("maxpool").items():
        x, y = (
            np.array(tensor["data"], tensor["dtype"]).reshape(tensor["shape"])
            for tensor in (case["inputs"]["x"], case["expected"]["y"])
        )
        window = dict(case["attributes"])
        assert window.pop("layout") == "NCHW"
        net = Net(x.shape, x.dtype)
        net.MaxPool("x", kernel_shape=window.pop("kernel"), **window)
        assert_array_equal(run(each_engine, net.bytes(dtype=y.dtype), x), y, name, strict=True)
