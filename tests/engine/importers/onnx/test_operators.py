"""Corners of ONNX's operators that its own cases leave out."""

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from onnx import TensorProto, helper

from gemmserve import GemmserveError, Tensor
from tests.engine.importers.networks import Net, onnx_runtime, quantize, refusal, run

ROW = np.float32([[1, 2, 3, 4]])


@pytest.mark.parametrize(
    ("pads", "expected"),
    [([-1, 1], [2, 3, 4, 0]), ([2, -3], [0, 0, 1]), ([-1, -1], [2, 3]), ([-5, 3], [0, 0])],
)
def test_negative_pads_cut(engine, pads, expected):
    net = Net(("batch", 4))
    net.Pad("x", [0, pads[0], 0, pads[1]])
    assert run(engine, net.bytes(), ROW).tolist() == [expected]


@pytest.mark.parametrize(("end", "expected"), [(-9, [[1]]), (-(2**63), [[1]])])
def test_a_backward_slice_starts_at_the_first_element_at_the_least(engine, end, expected):
    for data in ("x", ROW):
        net = Net((1, 4))
        net.Slice(data, [-7], [end], [1], [-1])
        assert run(engine, net.bytes(), ROW).tolist() == expected


@pytest.mark.parametrize(("saturate", "largest"), [(1, 57344), (0, np.inf)])
def test_a_cast_to_float8_saturates_if_it_is_asked_to(engine, saturate, largest):
    net = Net((1,), opset=21)
    small = net.Cast(np.float32([1e6, -np.inf, 1.1]), to=TensorProto.FLOAT8E5M2, saturate=saturate)
    net.Cast(small, to=TensorProto.FLOAT)
    assert run(engine, net.bytes(), [0]).tolist() == [largest, -largest, 1]


@pytest.mark.parametrize("bias", [(1, 5, 1, 1), (5, 1, 1), (), (4,), (2, 5, 4, 4)])
@pytest.mark.parametrize("order", [1, -1])
def test_an_int32_bias_is_added_to_integer_sums(each_engine, bias, order):
    net = Net((2, 3, 6, 6), np.uint8)
    sums = net.ConvInteger("x", net.random.integers(0, 256, (5, 3, 3, 3), np.uint8), np.uint8(7))
    total = net.Add(*[sums, net.random.integers(-(2**26), 2**26, bias, np.int32)][::order])
    net.Mul(net.Cast(total, to=TensorProto.FLOAT), np.float32(0.01))
    x = net.random.integers(0, 256, (2, 3, 6, 6), np.uint8)
    [expected] = onnx_runtime(net.bytes(), {"x": x}, optimize=False)
    assert_array_equal(run(each_engine, net.bytes(), x), expected, strict=True)


@pytest.mark.parametrize("product", ["Conv", "Gemm"])
@pytest.mark.parametrize("gain", [1, 100])  # which makes the channel's multiplier subnormal too
def test_a_dead_channel_runs_in_both_forms(engine, product, gain):
    net = Net(("batch", 3, 4, 4))
    weights, bias = net.normal(4, 3, 4, 4), net.normal(4)
    weights, bias[1] = weights * np.float32([gain, 1e-36, gain, gain]).reshape(4, 1, 1, 1), 0
    if product == "Conv":
        net.Relu(net.Conv("x", weights, bias))
    else:
        net.Relu(net.Gemm(net.Flatten("x"), weights.reshape(4, -1), bias, transB=1))
    model, x = onnx.shape_inference.infer_shapes(net.model()), net.normal(8, 3, 4, 4)
    qdq, operators = (quantize(model.SerializeToString(), x, form) for form in ("QDQ", "QOperator"))
    constants = map(onnx.numpy_helper.to_array, onnx.load_from_string(qdq).graph.initializer)
    assert any(one.dtype == np.float32 and 0 < one.min() < 1.1e-38 for one in constants)
    [expected] = onnx_runtime(operators, {"x": x})
    assert_array_equal(run(engine, operators, x), expected)
    assert_array_equal(run(engine, qdq, x), expected)
    names = [node.output[0] for node in onnx.load_from_string(qdq).graph.node]
    assert_array_equal(engine.infer("model", {"x": x}, outputs=names)["y"].data, expected)


def test_a_filled_constant_costs_its_own_size(engine):
    def filled(elements):
        net = Net((1,))
        large = net.Reshape(net.ConstantOfShape([elements]), [2, -1])
        net.Add("x", net.Slice(large, [0, 0], [1, 1]))
        return net

    assert run(engine, filled(33 << 20).bytes(), [2]).tolist() == [[2]]
    assert "256 MiB" in refusal(engine, filled(65 << 20), "too_large")


def test_a_norm_in_training_mode_is_refused_though_nothing_reads_its_statistics(engine):
    net = Net((5, 1), opset=13)
    net.norm("x", 1)
    net.nodes[0].output.extend(["mean", "variance", "saved_mean", "saved_variance"])
    assert "eval()" in refusal(engine, net, "unsupported")


def twice(net):
    net.Softmax("x", axis=1)
    net.nodes[0].attribute.append(helper.make_attribute("axis", 0))


def with_outputs(net, output, *more):
    net.nodes[-1].output.extend(more)
    return output


def qlinear_add(net, *more, **attributes):
    levels = np.float32(1), np.uint8(0)
    x = net.QuantizeLinear("x", *levels)
    net.QLinearAdd(x, *levels, x, *levels, *levels, *more, **attributes)


MICROSOFT = {"domain": "com.microsoft"}
POOL = {"kernel_shape": [2, 2]}
NOT_UNDERSTOOD = {
    "sharpness": lambda net: net.Relu("x", sharpness=1),
    "wrong type": lambda net: net.LeakyRelu("x", alpha=1),
    "axis twice": twice,
    "ceil_mode must": lambda net: net.MaxPool("x", ceil_mode=2, **POOL),
    "auto_pad": lambda net: net.MaxPool("x", auto_pad="VALID", pads=[1] * 4, **POOL),
    "both as an attribute": lambda net: net.Clip("x", np.float32(0), min=1.0),
    "needs the attribute axis": lambda net: net.Concat("x", "x"),
    "one value": lambda net: net.Add("x", net.Constant(value_float=1.0, value_int=2)),
    "more outputs": lambda net: with_outputs(net, net.Relu("x"), "second"),
    "first output": lambda net: net.Add(with_outputs(net, net.Dropout("x"), "mask"), "mask"),
    "zero point in int8": lambda net: net.QuantizeLinear(
        "x", np.float32(1), np.uint8(0), output_dtype=TensorProto.INT8
    ),
    "to 8 inputs": lambda net: qlinear_add(net, np.float32(1), **MICROSOFT),
    "channels_last": lambda net: qlinear_add(net, channels_last=0, **MICROSOFT),
    "not a supported operator": qlinear_add,
}


@pytest.mark.parametrize("words", NOT_UNDERSTOOD)
def test_what_is_not_understood_is_refused(engine, words):
    NOT_UNDERSTOOD[words](net := Net(opset=21))
    assert words in refusal(engine, net)


def test_a_second_output_that_changes_nothing_may_go_unread(engine):
    net = Net((1, 1, 4))
    pooled = with_outputs(net, net.MaxPool("x", kernel_shape=[2]), "indices")
    with_outputs(net, net.Dropout(pooled), "mask")
    assert run(engine, net.bytes(), ROW[None]).tolist() == [[[2, 3, 4]]]


def test_an_input_cannot_contradict_the_models_scale(engine):
    net = Net((2,), np.uint8)
    net.DequantizeLinear(net.Reshape("x", [1, 2]), np.float32(0.5))
    data = np.uint8([2, 4])
    assert run(engine, net.bytes(), Tensor(data, scale=0.5)).tolist() == [[1, 2]]
    for other in (Tensor(data, scale=0.25), Tensor(data, 0.5, 1)):
        with pytest.raises(GemmserveError, match="leave them out") as caught:
            engine.infer("model", {"x": other})
        assert caught.value.field == "inputs.x"


def test_floats_are_not_taken_for_levels(api):
    net = Net(("batch", 2), np.uint8)
    net.Mul(net.Cast("x", to=TensorProto.FLOAT), np.float32(0.5))
    assert run(api, net.bytes(), [[3, 255]]).tolist() == [[1.5, 127.5]]
    for x in ([[0.0, 1.0]], np.float32([[0, 1]]), [[3, 256]]):
        with pytest.raises(GemmserveError, match="uint8") as caught:
            api.infer("model", {"x": x})
        assert caught.value.field.startswith("inputs.x")


SIGNAL = np.float32([[[1, 2, 4, 8, 16, 32]]])
WINDOWS = {
    "ceil_mode with VALID": {"auto_pad": "VALID", "ceil_mode": 1, "size": 3, "strides": [2]},
    "SAME with dilations": {"auto_pad": "SAME_UPPER", "size": 3, "dilations": [2]},
    "SAME with a short kernel": {"auto_pad": "SAME_UPPER", "size": 1, "strides": [3]},
}


@pytest.mark.parametrize(
    ("case", "maxima", "means"),
    [
        ("ceil_mode with VALID", [4, 16], [7 / 3, 28 / 3]),
        ("SAME with dilations", [4, 8, 16, 32, 16, 32], [2.5, 5, 7, 14, 10, 20]),
        ("SAME with a short kernel", [1, 8], [1, 8]),
    ],
)
def test_automatic_padding_follows_the_specification(engine, case, maxima, means):
    window = dict(WINDOWS[case])
    window["kernel_shape"] = [window.pop("size")]
    for op, expected in (("MaxPool", maxima), ("AveragePool", means)):
        getattr(net := Net(SIGNAL.shape, opset=19), op)("x", **window)
        assert_allclose(run(engine, net.bytes(), SIGNAL)[0, 0], expected, rtol=1e-6)


def test_constants_keep_their_subnormals_on_a_thread_that_flushes_them(engine):
    torch = pytest.importorskip("torch")
    net = Net((1,))
    net.Mul("x", net.Mul(net.Mul(np.float32(2**-70), np.float32(2**-70)), np.float32(2**70)))
    model = net.bytes()
    torch.set_flush_denormal(True)
    try:
        engine.models.put("model", model)
        engine.models.describe("model")
    finally:
        torch.set_flush_denormal(False)
    assert engine.infer("model", {"x": [1]})["y"].data.tolist() == [2**-70]
