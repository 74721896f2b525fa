"""Published ResNets. These run if GEMMSERVE_TEST_MODELS names a folder; see docs/benchmarks.md."""

import os
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from gemmserve.kernels.reference import ReferenceBackend
from tests.engine.importers.networks import onnx_runtime
from tests.serving import BorrowedDevice, engine_with

FOLDER = os.environ.get("GEMMSERVE_TEST_MODELS")
pytestmark = pytest.mark.skipif(not FOLDER, reason="GEMMSERVE_TEST_MODELS is not set")

NAMES = ["resnet18.onnx", "resnet50.onnx"]  # uint8 QOperator, per channel
FILES = sorted(path.name for path in Path(FOLDER).glob("*.onnx")) if FOLDER else []
QUANTIZED = [name for name in FILES if "float32" not in name]


@cache
def photos():
    names = ("chelsea", "coffee", "camera")
    return np.concatenate([np.load(Path(FOLDER, f"{name}.npy")) for name in names])


def logits(engine, name, batch=None):
    engine.models.put("real", Path(FOLDER, name))
    return engine.infer("real", {"image": photos() if batch is None else batch})["logits"].data


@cache
def reference(name):
    with engine_with(BorrowedDevice(ReferenceBackend())) as engine:
        return logits(engine, name)


@pytest.mark.parametrize("name", NAMES)
def test_logits_are_the_same_on_every_backend_and_in_any_batch(each_engine, name):
    assert_array_equal(logits(each_engine, name), reference(name), strict=True)
    alone = each_engine.infer("real", {"image": photos()[:1]})["logits"].data
    assert_array_equal(alone, reference(name)[:1])


@pytest.mark.parametrize("name", NAMES)
def test_logits_equal_onnx_runtimes(name):
    [expected] = onnx_runtime(Path(FOLDER, name), {"image": photos()})
    assert_array_equal(reference(name), expected)
    assert expected.argmax(1)[0] in range(281, 286)  # a cat


@pytest.mark.parametrize("name", FILES)
def test_each_file_classifies_as_onnx_runtime_does(engine, name):
    # In its exact mode, ONNX Runtime has no kernel for QGemm on int8 activations.
    theirs = name.replace("QInt8.QOperator", "QInt8.QDQ")
    [expected], ours = onnx_runtime(Path(FOLDER, theirs), {"image": photos()}), logits(engine, name)
    assert_array_equal(ours.argmax(1), expected.argmax(1))
    if name not in QUANTIZED:
        assert_allclose(ours, expected, atol=1e-3)


@pytest.mark.parametrize("name", [name for name in QUANTIZED if "qdq" in name.lower()])
def test_the_form_makes_no_difference(engine, name):
    other = name.replace("QDQ", "QOperator").replace("-qdq", "")
    assert_array_equal(logits(engine, name), logits(engine, other))
