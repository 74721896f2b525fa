"""Small twins of the blocks that benchmarks/models/agreement.py checks in whole networks."""

from collections import Counter
from functools import cache

import numpy as np
import onnx
import pytest
from numpy.testing import assert_array_equal

from gemmserve.kernels.cpu import CpuBackend
from tests.engine.importers.networks import Net, onnx_runtime, quantize, run
from tests.serving import BorrowedDevice, engine_with

X = Net(seed=1).normal(3, 3, 16, 16)
FORMS = ["float32", "QDQ", "QOperator"]


def silu(net, x):
    return net.Mul(x, net.Sigmoid(x))


def linear(net, x, inputs, outputs):
    product = net.MatMul(x, net.normal(inputs, outputs, deviation=inputs**-0.5))
    return net.Add(net.normal(outputs, deviation=0.1), product)


def convnext(net):
    x = net.conv("x", 3, 8, (3, 3), 2)
    y = net.Transpose(net.conv(x, 8, 8, (7, 7), groups=8), perm=[0, 2, 3, 1])
    y = linear(net, net.LayerNormalization(y, net.normal(8), net.normal(8)), 8, 32)
    rising = net.Add(net.Erf(net.Div(y, np.float32(2**0.5))), np.float32(1))
    y = linear(net, net.Mul(net.Mul(y, rising), np.float32(0.5)), 32, 8)
    net.Add(net.Mul(net.Transpose(y, perm=[0, 3, 1, 2]), net.normal(1, 8, 1, 1)), x)


def excited(net):
    """The blocks of EfficientNet and MobileNetV3."""
    x = net.HardSwish(net.conv(silu(net, net.conv("x", 3, 8, (3, 3), 2)), 8, 8, (5, 5), groups=8))
    means = silu(net, net.conv(net.ReduceMean(x, axes=[2, 3]), 8, 4))
    net.conv(net.Mul(x, net.HardSigmoid(net.conv(means, 4, 8), alpha=1 / 6)), 8, 4)


def segmenter(net):
    """A U-Net's way up, and DeepLab's resized result."""
    skip = net.Relu(net.conv("x", 3, 4, (3, 3), 2))
    x = net.Relu(net.conv(net.MaxPool(skip, kernel_shape=[2, 2], strides=[2, 2]), 4, 8, (3, 3)))
    x = net.ConvTranspose(x, net.normal(8, 4, 2, 2, deviation=0.3), net.normal(4), strides=[2, 2])
    x = net.conv(net.Concat(skip, x, axis=1), 8, 2, (3, 3))
    net.Resize(x, "", np.float32([1, 1, 2, 2]), mode="linear")


def detector(net):
    x = silu(net, net.conv("x", 3, 8, (3, 3), 4))
    first = net.Split(x, [4, 4], axis=1)
    net.nodes[-1].output.append("second")
    x = net.Concat(first, net.Add("second", silu(net, net.conv("second", 4, 4, (3, 3)))), axis=1)
    larger = net.Resize(x, "", np.float32([1, 1, 2, 2]))
    flat = [net.Reshape(net.conv(level, 8, 8), [0, 8, -1]) for level in (x, larger)]
    net.Softmax(
        net.Transpose(net.Reshape(net.Concat(*flat, axis=2), [0, 2, 4, -1]), perm=[0, 2, 1, 3]),
        axis=1,
    )


TWINS = {build.__name__: build for build in (convnext, excited, segmenter, detector)}


@cache
def twin(name, form):
    if form != "float32":
        return quantize(twin(name, "float32"), Net(seed=2).normal(8, 3, 16, 16), form)
    TWINS[name](net := Net(("batch", 3, 16, 16)))
    return onnx.shape_inference.infer_shapes(net.model()).SerializeToString()


@cache
def on_the_cpu(model):
    with engine_with(BorrowedDevice(CpuBackend(threads=1))) as engine:
        return run(engine, model, X)


@pytest.mark.parametrize("name", TWINS)
@pytest.mark.parametrize("form", FORMS)
def test_they_agree_with_onnx_runtime_in_any_batch(engine, name, form):
    ours = run(engine, model := twin(name, form), X)
    [theirs] = onnx_runtime(model, {"x": X})
    gaps = np.abs(ours - theirs) / np.ptp(theirs)
    assert gaps.max() < (1e-5 if form == "float32" else 0.01)  # which is two levels
    assert engine.models.describe("model").batched
    assert_array_equal(engine.infer("model", {"x": X[1:]})["y"].data, ours[1:])


@pytest.mark.parametrize(
    ("name", "form"), [*zip(TWINS, ["QDQ", "QOperator", "float32", "QDQ"], strict=True)]
)
def test_bytes_are_the_same_everywhere(each_engine, name, form):
    model = twin(name, form)
    assert_array_equal(run(each_engine, model, X), on_the_cpu(model), strict=True)


@pytest.mark.parametrize("form", FORMS)
def test_channels_stay_last_and_curves_are_one_pass(engine, form):
    engine.models.put("model", twin("convnext", form))
    steps = Counter(step.step for step in engine.models.describe("model").steps)
    assert steps["Copy"] == 2  # of the input and the result
    assert steps["Elementwise"] <= 1 and not steps["Lookup"]


def test_a_large_quantized_bias_gives_the_bytes_of_a_small_one(monkeypatch):
    expected = on_the_cpu(model := twin("convnext", "QOperator"))
    monkeypatch.setattr("gemmserve.engine.ops.parts.pointwise._LARGEST_REPEATED", 0)
    with engine_with(BorrowedDevice(CpuBackend(threads=1))) as engine:
        assert_array_equal(run(engine, model, X), expected)
        assert sum(step.step == "Elementwise" for step in engine.models.describe("model").steps) > 1
