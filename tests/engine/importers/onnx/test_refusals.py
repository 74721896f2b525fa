"""Models that are damaged, absurd or beyond what is supported."""

import random
import tracemalloc

import numpy as np
import onnx
import pytest
from onnx import helper

from gemmserve import GemmserveError
from gemmserve.engine.graph import budget
from gemmserve.engine.importers.onnx import protobuf
from tests.engine.importers.networks import (
    CLIENT_ERRORS,
    NETWORKS,
    Net,
    float_model,
    images,
    quantized_model,
    refusal,
    run,
)


def test_all_unsupported_nodes_are_listed_at_once(engine):
    net = Net()
    whole = net.Cast("x", to=onnx.TensorProto.INT32)
    x = net.LRN(net.Relu(net.LRN(net.Add("x", net.Det(whole)), size=3)), size=3)
    x = net.Pad(net.MaxPool(x, kernel_shape=[1, 1, 1]), [0] * 8, mode="mirror")
    net.Relu(net.Det(x), sharpness=2)
    message = refusal(engine, net)
    for node in net.nodes:
        assert (f"'{node.name}'" in message) == (node.name not in ("/cast0", "/add2", "/relu4")), (
            node.name
        )
    assert "LRN '/lrn5', Det '/det8':" in message


def test_nodes_behind_a_refused_one_are_listed_too(engine):
    net, x = Net(opset=21), "x"
    for _ in range(2):
        x = net.QuantizeLinear(net.Relu(x), np.float32(1), np.int32(0))
        x = net.Pad(net.DequantizeLinear(x, np.float32(1), np.int32(0)), [0, 0, -20, -20] * 2)
    x = net.Tile(net.conv(x, 3, 4), net.Cast(net.ReduceMean("x"), to=onnx.TensorProto.INT64))
    net.Reshape(x, net.Cast(net.Shape(x), to=onnx.TensorProto.INT64))
    message = refusal(engine, net)
    listed = [node.op_type for node in net.nodes if f"'{node.name}'" in message]
    assert listed == ["QuantizeLinear", "Pad", "QuantizeLinear", "Pad", "Tile"]


def test_nodes_that_no_output_needs_are_ignored(engine):
    net = Net((2,))
    output, _ = net.Relu("x"), net.NonZero("x")
    assert run(engine, net.bytes(output), [-1, 1]).tolist() == [0, 1]


def test_every_truncation(engine):
    model = quantized_model("resnet")
    opsets = len(
        onnx.ModelProto(opset_import=onnx.load_from_string(model).opset_import).SerializeToString()
    )
    for length in range(0, model.rindex(b"com.microsoft") - opsets, 97):
        assert "cut short" in refusal(engine, model[:length])


def test_broken_wiring(engine):
    net = Net()
    net.Relu(net.Add("x", "y"))
    assert "cycle" in refusal(engine, net)
    net = Net()
    net.Add("x", "z")
    assert "needs 'z'" in refusal(engine, net)
    net = Net()
    net.nodes += [helper.make_node("Relu", ["x"], ["y"])] * 2
    assert "defines 'y' twice" in refusal(engine, net)
    for opset in (8, 1000):
        net = Net(opset=opset)
        net.Relu("x")
        assert f"opset {opset}" in refusal(engine, net)


def doubling(net, x, times=60):
    for _ in range(times):
        x = net.Concat(x, x, axis=0)
    return x


def chain(net, count):
    x = "x"
    for _ in range(count):
        x = net.Add(x, "x")


def lying(net):
    net.Add("x", np.float32([1]))
    net.initializers[0].dims[:] = [1 << 20] * 3


def derived(net):
    return net.DequantizeLinear(np.ones(1, np.int8), np.float32(1))


def relabelled(net):
    """Each node would keep a list of a million scales."""
    x, scales = net.input("z", [1, 1 << 20], np.int8), doubling(net, np.float32([1]), 20)
    net.Concat(*[net.Shape(net.DequantizeLinear(x, scales)) for _ in range(1000)], axis=0)


def stretched(net):
    x = net.input("z", [1, 2, 1 << 23])
    for number in range(100):
        weight = net.DequantizeLinear(np.int8([number]), np.float32(1))
        x = net.Mul(x, net.Expand(weight, [1, 2, 1 << 23]))


WIDE = 1 << 15
ABSURD = {
    "a huge input": lambda net: (net.input("z", [1 << 40, 1 << 40]), net.Add("x", "z")),
    "a huge fill": lambda net: net.Add("x", net.ConstantOfShape([1 << 20] * 3)),
    "a fill that overflows": lambda net: net.Add("x", net.ConstantOfShape([1 << 62] * 4)),
    "a huge fill from a shape": lambda net: net.ConstantOfShape(net.Mul(net.Shape("x"), [999])),
    "doubling a constant": lambda net: net.Add("x", doubling(net, np.float32([1]))),
    "doubling weights": lambda net: net.Add("x", net.ReduceMean(doubling(net, derived(net), 26))),
    "one long list in many nodes": relabelled,
    "small constants that are stretched": stretched,
    "a long attribute": lambda net: net.Transpose("x", perm=[0] * 10_000),
    "doubling a shape": lambda net: net.Reshape("x", doubling(net, net.Shape("x"))),
    "doubling the input": lambda net: doubling(net, "x"),
    "an outer sum": lambda net: net.Add("x", net.Add(net.normal(WIDE, 1), net.normal(WIDE))),
    "an outer gather": lambda net: net.Gather(net.normal(1, WIDE), np.zeros(WIDE, int)),
    "huge padding": lambda net: net.Conv("x", net.normal(1, 3, 1, 1), pads=[60000] * 4),
    "a huge pad": lambda net: net.Pad("x", [1 << 40] * 8),
    "a huge window": lambda net: net.AveragePool("x", kernel_shape=[60000] * 2, pads=[40000] * 4),
    "a huge reflection": lambda net: net.Pad("x", [0, 0, 0, 1 << 30] * 2, mode="wrap"),
    "a huge range": lambda net: net.Add("x", net.Range(*np.float32([0, 1e12, 1]))),
    "a huge tiling": lambda net: net.Tile("x", [1, 1, 1 << 20, 1 << 20]),
    "a long resize": lambda net: net.Resize("x", "", "", [1, 1, 1, 1 << 30], mode="cubic"),
    "a long reversal": lambda net: net.Slice(
        net.input("z", [1 << 30]), [-1], [-(2**62)], [0], [-1]
    ),
    "a long function of constants": lambda net: net.Exp(net.ConstantOfShape([1 << 24])),
    "a huge spread": lambda net: net.ConvTranspose("x", net.normal(3, 1, 1, 1), strides=[9000] * 2),
    "no stride": lambda net: net.MaxPool("x", kernel_shape=[1, 1], strides=[0, 0]),
    "no groups": lambda net: net.Conv("x", net.normal(1, 3, 1, 1), group=0),
    "many axes": lambda net: net.Unsqueeze("x", list(range(9))),
    "a negative scale": lambda net: net.QuantizeLinear("x", np.float32(-1)),
    "too many nodes": lambda net: chain(net, 10001),
    "less data than its shape": lying,
}


@pytest.mark.parametrize("name", ABSURD)
def test_absurd_models_are_refused_in_little_memory(engine, name):
    ABSURD[name](net := Net())
    model = net.bytes()
    tracemalloc.start()
    try:
        refusal(engine, model)
        assert tracemalloc.get_traced_memory()[1] < 300 << 20
    finally:
        tracemalloc.stop()


def test_fields_are_counted_before_they_are_parsed(engine, monkeypatch):
    def field(number, body):
        return bytes([number << 3 | 2, len(body)]) + body

    monkeypatch.setattr(protobuf, "MAX_FIELDS", 100)
    (net := Net()).Relu("x")
    engine.models.put("model", net.bytes())
    empty_nodes = field(7, field(1, b"") * 60)
    packed_numbers = field(7, field(5, field(7, b"\1" * 60)))
    for more in (empty_nodes, packed_numbers):
        assert "at most 100 names, numbers" in refusal(engine, net.bytes() + more * 2)


def test_steps_are_limited(engine, monkeypatch):
    monkeypatch.setattr(budget, "MAX_STEPS", 50)
    chain(net := Net(), 51)
    assert "at most 50 steps" in refusal(engine, net)


def mutate(model, choose):
    graph, numbers = model.graph, (-(2**62), -5, -1, 0, 1, 2, 3, 7, 2**31, 2**62)
    node, tensor = choose(graph.node), choose(graph.initializer)
    names = [*(one.output[0] for one in graph.node), *(one.name for one in graph.initializer), ""]
    attribute = choose([*node.attribute, *choose(graph.node).attribute, onnx.AttributeProto()])
    match choose(range(8)):
        case 0:
            node.op_type, node.domain = (other := choose(graph.node)).op_type, other.domain
        case 1 | 2:
            node.input[choose(range(len(node.input)))] = choose(names)
        case 3:
            node.input[:] = node.input[:-1] or ["x"]
        case 4:
            attribute.i, attribute.f = choose(numbers), choose([0, -1, np.nan, np.inf])
            attribute.ints[:] = [choose(numbers) for _ in range(choose([len(attribute.ints), 1]))]
        case 5:
            tensor.data_type = choose(range(30))
        case 6:
            tensor.dims[:] = choose([[], [1, *tensor.dims], tensor.dims[::-1], [0], [-1]])
        case 7:
            node.attribute.append(attribute)


@pytest.mark.parametrize("name", NETWORKS)
def test_a_mutated_model_is_refused_or_runs(engine, name):
    choose, outcomes = random.Random(name).choice, set()
    for form in (None, "QOperator", "QDQ") * 3:
        model = onnx.load_from_string(quantized_model(name, form) if form else float_model(name))
        for _ in range(choose([1, 2])):
            mutate(model, choose)
        try:
            run(engine, model.SerializeToString(), images(1))
        except GemmserveError as error:
            outcomes.add(error.code)
    assert outcomes and outcomes <= set(CLIENT_ERRORS)


def test_requests_that_do_not_fit_the_model(api):
    api.models.put("model", quantized_model("resnet"))
    x = images(1)
    for inputs, options, field, words in (
        ({"X": x}, {}, "inputs.X", "did you mean x?"),
        ({"x": x[0]}, {}, "inputs.x", "add a batch axis"),
        ({"x": x.transpose(0, 2, 3, 1)}, {}, "inputs.x", "move the channels"),
        ({"x": x.astype(np.int8)}, {}, "inputs.x.dtype", "takes float32"),
        ({"x": x * np.nan}, {}, "inputs.x", "NaN"),
        ({"x": x}, {"outputs": ["z"]}, "outputs", "the model lacks"),
        ({"x": x}, {"outputs": []}, "outputs", "from 1 to"),
    ):
        with pytest.raises(GemmserveError) as caught:
            api.infer("model", inputs, **options)
        assert caught.value.field == field and words in str(caught.value)
