"""Graphs that are built by hand, as another importer would build them. No ONNX takes part."""

import subprocess
import sys
import types

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from gemmserve import GemmserveError, Tensor
from gemmserve.engine.graph.graph import Graph, TensorSpec
from gemmserve.engine.graph.operations.conversions.quantizing import Dequantize, Quantize
from gemmserve.engine.graph.operations.elementwise.activations import Clamp
from gemmserve.engine.graph.operations.elementwise.arithmetic import Add
from gemmserve.engine.graph.operations.layers.convolutions import Conv
from gemmserve.engine.graph.operations.layers.pools import GlobalAveragePool, MaxPool
from gemmserve.engine.graph.operations.layers.products import Dense
from gemmserve.engine.graph.operations.movement.slices import Split
from gemmserve.engine.graph.operations.shared.windows import Same, WindowSpec
from gemmserve.engine.importers import bundles, formats
from gemmserve.kernels.buffers import FLOAT32, INT8

RANDOM = np.random.default_rng(0)
NHWC = WindowSpec(pads=Same.AFTER, channels_last=True)


@pytest.fixture
def bundle(monkeypatch):
    """Makes a function the importer of a new format, and gives the file of such a model."""

    def register(read, **members):
        monkeypatch.setitem(sys.modules, "toy", types.SimpleNamespace(read=read))
        monkeypatch.setitem(formats.IMPORTERS, "toy", "toy")
        return b"".join(bundles.pack({formats.FORMAT: np.frombuffer(b"toy", np.uint8), **members}))

    return register


def normal(*shape):
    return RANDOM.normal(size=shape).astype(np.float32)


def two_heads(members):
    graph = Graph({"x": TensorSpec(FLOAT32, (-1, 3))}, {"left": None, "right": None})
    hidden = graph.add(Dense(), "x", members["weights"], members["bias"], label="the layer")
    graph.add(Split(axis=1, parts=2), graph.add(Clamp(low=0), hidden), outputs=["left", "right"])
    return graph


def test_a_second_importer_has_named_weights_and_a_node_with_two_results(each_engine, bundle):
    weights, bias, x = normal(3, 5), normal(5), normal(4, 3)
    file = bundle(two_heads, weights=weights, bias=bias)
    digest = each_engine.models.put("heads", file)
    results, expected = each_engine.infer("heads", {"x": x}), np.maximum(x @ weights + bias, 0)
    assert_allclose(results["left"].data, expected[:, :3], atol=1e-6)
    assert_allclose(results["right"].data, expected[:, 3:], atol=1e-6)

    info = each_engine.models.describe("heads")
    assert info.batched and info.outputs["right"] == TensorSpec(FLOAT32, (-1, 2))
    assert each_engine.models.get("heads") == file and info.digest == digest
    each_engine.models.delete("heads")


def test_an_unknown_format_and_plain_weights_are_refused(engine):
    for members, code, cure in (
        ({formats.FORMAT: np.frombuffer(b"later", np.uint8)}, "unsupported", "upgrade"),
        ({"weights": normal(2)}, "unreadable", "/weights"),
    ):
        with pytest.raises(GemmserveError, match=cure) as caught:
            engine.models.put("refused", b"".join(bundles.pack(members)))
        assert (caught.value.code, caught.value.field) == (code, "model")


def test_each_node_rounds_by_its_own_rule_with_channels_last(each_engine, bundle):
    rules = ["float", "double", "single"]
    weights = Tensor(RANDOM.integers(-2, 3, (4, 3, 3, 3), np.int8), 0.5)
    x, bias = Tensor(RANDOM.integers(-9, 10, (2, 7, 6, 3), np.int8), 0.5), np.int32([1, -2, 3, 0])

    def read(members):
        graph = Graph({"x": TensorSpec(INT8, (-1, 7, 6, 3))}, dict.fromkeys(rules))
        image = graph.add(Dequantize(), "x", np.float32(0.5))
        filters = graph.add(Dequantize(), members["weights"], np.float32(0.5))
        for rule in rules:
            sums = graph.add(Conv(NHWC), image, filters, bias, rounding=rule)
            graph.add(Quantize(), sums, np.float32(1), np.int8(0), outputs=[rule])
        return graph

    each_engine.models.put("rules", bundle(read, weights=weights.data))
    results = each_engine.infer("rules", {"x": x})
    layouts = {"layout": "NHWC", "weights_layout": "OHWI", "pads": "same"}
    for rule in rules:
        output = {"dtype": "int8", "scale": 1}
        expected = each_engine.conv(x, weights, bias=bias, output=output, rounding=rule, **layouts)
        assert_array_equal(results[rule].data, expected.data, strict=True)
    assert len({result.data.tobytes() for result in results.values()}) == len(rules)
    assert [step.step for step in each_engine.models.describe("rules").steps] == ["Conv"] * 3
    each_engine.models.delete("rules")


def test_a_rule_that_a_node_cannot_follow_is_refused(engine, bundle):
    def read(members):
        graph = Graph({"x": TensorSpec(FLOAT32, (2,))}, {"y": None})
        graph.add(Add(), "x", "x", outputs=["y"], rounding="double")
        return graph

    with pytest.raises(GemmserveError, match=r"Add 'y'.*double") as caught:
        engine.models.put("refused", bundle(read))
    assert caught.value.code == "unsupported"


def test_a_float_network_with_channels_last_moves_nothing(engine, bundle):
    weights, bias, x = normal(4, 1, 1, 4), normal(4), normal(2, 4, 6, 4)

    def read(members):
        graph = Graph({"x": TensorSpec(FLOAT32, (-1, 4, 6, 4))}, {"y": None})
        total = graph.add(Add(), graph.add(Conv(NHWC), "x", weights, bias), "x")
        pooled = graph.add(MaxPool(WindowSpec((2, 2), (2, 2), channels_last=True)), total)
        graph.add(GlobalAveragePool(channels_last=True), pooled, outputs=["y"])
        return graph

    engine.models.put("last", bundle(read))
    total = x @ weights[:, 0, 0].T + bias + x
    expected = total.reshape(2, 2, 2, 3, 2, 4).max((2, 4)).mean((1, 2), keepdims=True)
    assert_allclose(engine.infer("last", {"x": x})["y"].data, expected, atol=1e-5, strict=True)
    steps = [step.step for step in engine.models.describe("last").steps]
    assert steps == ["Conv", "MaxPool", "AveragePool"]
    engine.models.delete("last")


def test_onnx_is_not_imported_until_a_model_needs_it():
    script = (
        "import sys, gemmserve, gemmserve.service.app\n"
        "gemmserve.Client, gemmserve.Engine(devices='cpu').models.list()\n"
        "assert 'gemmserve.engine.graph.model' in sys.modules and 'onnx' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
