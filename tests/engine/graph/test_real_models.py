"""Published ResNets. These run if GEMMSERVE_TEST_MODELS names a folder; see docs/development.md."""

import gc
import os
import tracemalloc
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from gemmserve import Engine, TensorInfo
from gemmserve.kernels.buffers import Constant
from tests.engine.graph.networks import onnx_runtime
from tests.reference import ReferenceBackend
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


def logits(engine, name, images=None):
    engine.models.put("real", Path(FOLDER, name))
    return engine.infer("real", {"image": photos() if images is None else images})["logits"].data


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


@pytest.mark.parametrize("name", [name for name in QUANTIZED if name.endswith(".QDQ.onnx")])
def test_the_form_makes_no_difference(engine, name):
    assert_array_equal(logits(engine, name), logits(engine, name.replace("QDQ", "QOperator")))


@pytest.mark.parametrize("name", NAMES)
def test_memory(name):
    with Engine(devices="cpu", threads=1) as engine:
        logits(engine, name, photos()[:1])  # imports all that is needed
        engine.models.delete("real")
        tracemalloc.start()
        try:
            logits(engine, name, photos()[:1])
            gc.collect()
            held = tracemalloc.get_traced_memory()[0]  # all but the kernels' own memory
        finally:
            tracemalloc.stop()
        inputs = {"image": TensorInfo(photos()[:1].shape)}
        plan = engine.configure("infer", model="real", inputs=inputs)._plan
    pairs = [
        step.output.nbytes + max(one.nbytes for one in step.reads if not isinstance(one, Constant))
        for step in plan.program.steps
    ]
    assert held + plan.scratch_bytes <= Path(FOLDER, name).stat().st_size + 2 * max(pairs)
