"""Small networks of each family, in every form that ONNX Runtime's quantizer writes."""

import gc
import platform
import tracemalloc
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from gemmserve import Engine, TensorInfo
from gemmserve.kernels.cpu import CpuBackend
from gemmserve.kernels.reference import ReferenceBackend
from tests.engine.faults import ScriptedDevice
from tests.engine.importers.networks import (
    NETWORKS,
    Net,
    float_model,
    images,
    onnx_runtime,
    quantized_model,
    run,
)
from tests.engine.jobs import occupy
from tests.serving import BorrowedDevice, engine_with, wait_until

X = images()
# The quantizer gives the others other scales, or other quantized nodes, in the two forms.
SAME_IN_BOTH_FORMS = ["resnet", "mobilenet", "squeezenet"]
SOFTMAX = ("inception", "y_quantized")


@cache
def reference(model):
    with engine_with(BorrowedDevice(ReferenceBackend())) as engine:
        return run(engine, model, X)


def steps(engine, model):
    engine.models.put("model", model)
    return Counter(step.step for step in engine.models.describe("model").steps)


@pytest.mark.parametrize("name", NETWORKS)
def test_floats_agree_with_onnx_runtime(each_engine, name):
    [expected] = onnx_runtime(float_model(name), {"x": X})
    assert_allclose(run(each_engine, float_model(name), X), expected, rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize("name", NETWORKS)
def test_quantized_bytes_are_the_same_everywhere(each_engine, name):
    """Both forms become the same operations, so one of them is enough."""
    model = quantized_model(name, "QOperator" if name in ("inception", "densenet") else "QDQ")
    assert_array_equal(run(each_engine, model, X), reference(model), strict=True)
    assert_array_equal(each_engine.infer("model", {"x": X[1:2]})["y"].data, reference(model)[1:2])


@pytest.mark.parametrize("name", ["resnet", "mobilenet", "squeezenet"])  # no windowed averages
@pytest.mark.parametrize("per_channel", [True, False])
def test_qoperator_equals_onnx_runtime(engine, name, per_channel):
    model = quantized_model(name, per_channel=per_channel)
    assert_array_equal(run(engine, model, X), onnx_runtime(model, {"x": X})[0], strict=True)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="elsewhere ONNX Runtime may use fma")
def test_a_norm_rounds_as_onnx_runtimes_does(each_engine):
    """A quantized DenseNet keeps its norms in float32, between two integer tensors."""
    net = Net((2, 37, 3, 3))
    net.norm("x", 37)
    model, x = net.bytes(), net.normal(2, 37, 3, 3)
    assert_array_equal(run(each_engine, model, x), onnx_runtime(model, {"x": x})[0], strict=True)


@pytest.mark.parametrize("name", NETWORKS)
@pytest.mark.parametrize(("form", "kind"), [("QOperator", "QUInt8"), ("QDQ", "QInt8")])
def test_each_node_is_within_a_step_of_onnx_runtime(engine, name, form, kind):
    """A difference of one grows from layer to layer, so each starts from our own integers."""
    model = onnx.load_model_from_string(quantized_model(name, form, kind))
    engine.models.put("model", model.SerializeToString())
    names = [node.output[0] for node in model.graph.node if node.op_type.startswith("Q")]
    ours = {key: one.data for key, one in engine.infer("model", {"x": X}, outputs=names).items()}
    del model.graph.output[:], model.graph.value_info[:]
    for node in model.graph.node:
        if (key := node.output[0]) in ours:
            kind = onnx.helper.np_dtype_to_tensor_dtype(ours[key].dtype)
            node.output[0] = f"their {key}"
            model.graph.input.append(onnx.helper.make_tensor_value_info(key, kind, None))
            model.graph.output.append(
                onnx.helper.make_tensor_value_info(node.output[0], kind, None)
            )
    theirs = onnx_runtime(model.SerializeToString(), {"x": X, **ours}, optimize=form != "QDQ")
    exact = form == "QOperator" and name != "gated" and platform.machine() == "x86_64"
    for (key, data), expected in zip(ours.items(), theirs, strict=True):
        errors = np.abs(data.astype(int) - expected)
        if exact and not key.startswith("averagepool") and (name, key) != SOFTMAX:
            assert not errors.any(), key
        # A quarter of the averages of four values are ties, which float sums break either way.
        assert errors.max() <= 1 and errors.mean() < (0.2 if "pool" in key else 0.01), key


@pytest.mark.parametrize("name", SAME_IN_BOTH_FORMS)
@pytest.mark.parametrize("kind", ["QUInt8", "QInt8"])
def test_the_form_makes_no_difference(engine, name, kind):
    answers = [run(engine, quantized_model(name, form, kind), X) for form in ("QDQ", "QOperator")]
    assert_array_equal(*answers)


def test_symmetric_activations_keep_their_relus_but_cost_no_step(engine):
    model = quantized_model("resnet", "QDQ", "QInt8", ActivationSymmetric=True)
    [expected] = onnx_runtime(model, {"x": X}, optimize=False)
    assert_allclose(run(engine, model, X), expected, atol=0.02 * np.ptp(expected))
    assert b"Relu" in model and steps(engine, model) == steps(engine, quantized_model("resnet"))


@pytest.mark.parametrize("form", ["QOperator", "QDQ"])
def test_a_resnet_is_one_step_for_each_product_and_pool(engine, form):
    inside = {"Conv": 7, "MaxPool": 1, "AveragePool": 1, "Gemm": 1}
    edges = {"Quantize": 1, "Copy": 1, "Dequantize": 1}
    assert steps(engine, quantized_model("resnet", form)) == inside | edges
    assert [step.step for step in engine.models.describe("model").steps[:2]] == ["Quantize", "Copy"]


@pytest.mark.parametrize("name", ["resnet", "mobilenet"])
def test_float_residuals_cost_no_step(engine, name):
    assert set(steps(engine, float_model(name))) <= {
        "Copy",
        "Conv",
        "MaxPool",
        "AveragePool",
        "Gemm",
    }


@pytest.mark.parametrize("groups", [1, 20])
@pytest.mark.parametrize(("bias", "order"), [("none", -1), ("own", 1), ("norm", -1)])
def test_a_float_residual_joins_its_convolution(each_engine, groups, bias, order):
    net = Net(("batch", 3, 9, 7))
    skip = net.Relu(net.conv("x", 3, 20))
    constants = [net.normal(20, 20 // groups, 3, 3), net.normal(20)][: 1 + (bias == "own")]
    y = net.Conv(skip, *constants, pads=[1] * 4, group=groups)
    net.Relu(net.Add(*[net.norm(y, 20) if bias == "norm" else y, skip][::order]))
    model, x = net.bytes(), net.normal(2, 3, 9, 7)
    assert steps(each_engine, model) == {"Copy": 2, "Conv": 2}
    assert_allclose(run(each_engine, model, x), onnx_runtime(model, {"x": x})[0], atol=1e-4)


@pytest.mark.parametrize("other", [(2, 4, 1), (2, 1, 5), (3, 2, 4, 5), (5,)])
def test_a_residual_may_broadcast(engine, other):
    net = Net((2, 3, 5))
    net.Add(net.input("w", other), net.Conv("x", net.normal(4, 3, 1), net.normal(4)))
    feed = {"x": net.normal(2, 3, 5), "w": net.normal(*other)}
    engine.models.put("model", net.bytes())
    [expected] = onnx_runtime(net.bytes(), feed, optimize=False)
    assert_allclose(engine.infer("model", feed)["y"].data, expected, atol=1e-5, strict=True)


def test_norms_fold_into_products_and_merge_with_activations(engine):
    counted = steps(engine, float_model("densenet"))
    assert (counted["Conv"], counted["Pointwise"], counted["Copy"]) == (6, 4, 1)
    net = Net(("batch", 5))
    net.norm(net.Gemm(net.norm(net.linear("x", 5, 4), 4), net.normal(4, 3)), 3)
    assert steps(engine, net.bytes()) == {"Gemm": 2}
    x = net.normal(2, 5)
    assert_allclose(run(engine, net.bytes(), x), onnx_runtime(net.bytes(), {"x": x})[0], atol=1e-5)


@pytest.mark.parametrize("name", NETWORKS)
@pytest.mark.parametrize("form", [None, "QDQ"])
def test_asking_for_every_tensor_changes_no_byte(engine, name, form):
    """It also leaves no step that could be fused."""
    model = quantized_model(name, form) if form else float_model(name)
    expected, nodes = run(engine, model, X), onnx.load_model_from_string(model).graph.node
    shapes = ("shape", "gather", "unsqueeze", "concat") if name == "mobilenet" else ()
    names = [node.output[0] for node in nodes if not node.output[0].startswith(shapes)]
    results = engine.infer("model", {"x": X}, outputs=names)
    assert list(results) == names
    assert_array_equal(results["y"].data, expected)


def test_intermediates_come_in_the_models_layout_with_their_quantization(engine):
    engine.models.put("model", float_model("densenet"))
    model = onnx.load_model_from_string(float_model("densenet"))
    names = ["conv0", "batchnormalization1", "concat9"]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    results = engine.infer("model", {"x": X}, outputs=names).values()
    expected = onnx_runtime(model.SerializeToString(), {"x": X}, names)
    for result, wanted in zip(results, expected, strict=True):
        assert_allclose(result.data, wanted, atol=1e-4)

    engine.models.put("model", quantized_model("resnet"))
    results = engine.infer("model", {"x": X}, outputs=["y_quantized", "y"])
    reals = engine.requantize(results["y_quantized"], output="float32")
    assert_array_equal(reals.data, results["y"].data)


def test_a_model_holds_its_bytes_once_and_shares_weights_among_batch_sizes():
    net = Net(("batch", 1024))
    net.norm(net.linear(net.Relu(net.linear("x", 1024, 1024)), 1024, 1024), 1024)
    model = net.bytes()
    with Engine(devices="cpu", threads=1) as engine:
        run(engine, float_model("resnet"), X)  # imports all that is needed
        engine.models.delete("model")
        tracemalloc.start()
        try:
            run(engine, model, net.normal(1, 1024))
            prepared = engine.devices()["devices"][0]["pool"]["bytes"]
            for rows in range(2, 6):
                engine.infer("model", {"x": net.normal(rows, 1024)})
            gc.collect()
            held = tracemalloc.get_traced_memory()[0]  # the kernels' own memory is not traced
        finally:
            tracemalloc.stop()
        assert len(model) <= held < 1.05 * len(model)
        assert engine.devices()["devices"][0]["pool"]["bytes"] < 1.01 * prepared
        engine.models.delete("model")
        assert engine.devices()["devices"][0]["pool"]["bytes"] == 0


@pytest.mark.parametrize("form", [None, "QOperator"])
def test_waiting_requests_run_as_one_batch_with_the_same_bytes(form):
    model = quantized_model("resnet", form) if form else float_model("resnet")
    device = ScriptedDevice(CpuBackend(threads=1), slots=1)
    with engine_with(device) as engine, ThreadPoolExecutor(len(X)) as threads:
        alone = [run(engine, model, row[None]) for row in X]
        occupy(engine, device)
        waiting = [threads.submit(engine.infer, "model", {"x": row[None]}) for row in X]
        wait_until(lambda: engine.devices()["devices"][0]["waiting"] == len(X))
        device.script.gate.set()
        assert_array_equal([one.result()["y"].data for one in waiting], alone)
        assert device.script.runs[1:] == [X.shape]


def test_a_repeated_request_follows_its_own_arrays_and_the_current_model(engine):
    for op, compute in (("Sub", np.subtract), ("Mul", np.multiply)):
        net = Net(("batch", 2))
        getattr(net, op)("x", net.input("w", ("batch", 2)))
        engine.models.put("model", net.bytes())
        for rows in (1, 1, 2, 2, 1):
            x, w = net.normal(2, rows, 2)
            for inputs in ({"x": x, "w": w}, {"w": w, "x": x}):
                assert_array_equal(engine.infer("model", inputs)["y"].data, compute(x, w))


def test_a_configured_model_runs_like_infer(engine):
    expected = run(engine, quantized_model("resnet"), X)
    function = engine.configure("infer", model="model", inputs={"x": TensorInfo(X.shape)})
    assert_array_equal(function.run(inputs={"x": X}).data, expected)
