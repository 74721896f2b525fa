"""Operators with random attributes against ONNX Runtime: in both layouts, batched, and as QDQ."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from gemmserve.engine.importers import onnx as onnx_importer
from gemmserve.engine.importers import saved
from gemmserve.engine.store.record import ALONE
from gemmserve.kernels.buffers import Constant
from tests.engine.importers.networks import Net, onnx_runtime, run
from tests.engine.importers.onnx import random_layers
from tests.engine.importers.onnx.random_layers import LAYERS, Draw

SHAPE = (1, 4, 6, 4)
SEEDS = range(8)


def started(seed, quantized=False):
    """With an odd seed, a convolution that changes no value has put the channels last."""
    net = Net(("batch", *SHAPE[1:]), seed=seed, opset=23)
    x = net.Conv("x", np.ones((4, 1, 1, 1), np.float32), group=4) if seed % 2 else "x"
    return Draw(net, rounded(net, x, 1 / 32, np.uint8(120)) if quantized else x, SHAPE)


def rounded(net, x, scale, zero_point):
    parameters = np.float32(scale), zero_point
    return net.DequantizeLinear(net.QuantizeLinear(x, *parameters), *parameters)


def step_names(engine):
    return [step.step for step in engine.models.describe("model").steps]


@pytest.mark.parametrize("layer", LAYERS)
def test_answers_agree_and_a_batch_changes_no_byte(engine, layer):
    batched = 0
    for seed in SEEDS:
        draw = started(seed, quantized=seed % 4 > 1)
        model, x = draw.net.bytes(layer(draw)), draw.net.normal(5, *SHAPE[1:])
        first = run(engine, model, x[:2])
        [expected] = onnx_runtime(model, {"x": x[:2]}, optimize=False)
        assert_allclose(first, expected, 1e-4, 2e-5, err_msg=str(seed), strict=True)
        if engine.models.describe("model").batched:
            whole, alone = (engine.infer("model", {"x": rows})["y"].data for rows in (x, x[4:]))
            assert_array_equal(whole[[0, 1, 4]], np.concatenate([first, alone]), str(seed))
            batched += 1
    assert batched > 1


def test_every_device_gives_the_same_bytes(engine, each_engine):
    net = (draw := started(9)).net
    net.Concat(*(net.Reshape(layer(draw), [-1]) for layer in LAYERS), axis=0)
    model, x = net.bytes(), net.normal(2, *SHAPE[1:])
    assert run(each_engine, model, x).tobytes() == run(engine, model, x).tobytes()


def test_their_operations_can_be_stored():
    net = (draw := started(9)).net
    net.Concat(*(layer(draw) for layer in LAYERS * 12), axis=0)
    graph = onnx_importer.read({ALONE: Constant.of(np.frombuffer(net.bytes(), np.uint8))})
    members = {name: Constant.of(array) for name, array in saved.graph_members(graph).items()}
    operations = [node.operation for node in graph.needed_for(graph.outputs)]
    assert [node.operation for node in saved.read(members).nodes] == operations


@pytest.mark.parametrize("seed", SEEDS)
def test_a_quantized_transposed_convolution_is_computed_in_integers(engine, seed):
    """Scales are powers of two, so that float32 computes all of it exactly."""
    net = (draw := started(seed, quantized=True)).net

    def in_integers(weights, bias):
        scales = np.float32(2.0 ** -net.random.integers(6, 8, weights.shape[1]))
        units = np.resize(scales / 32, bias.shape)
        return (
            net.DequantizeLinear((weights * 64).astype(np.int8), scales, axis=1),
            net.DequantizeLinear((bias / units).astype(np.int32), units, axis=0),
        )

    rounded(net, random_layers.conv_transpose(draw, in_integers), 1 / 16, np.uint8(128))
    x = net.normal(2, *SHAPE[1:])
    [expected] = onnx_runtime(net.bytes(), {"x": x}, optimize=False)
    assert_array_equal(run(engine, net.bytes(), x), expected)
    assert [step_names(engine).count(name) for name in ("Quantize", "Dequantize")] == [1, 1]


def test_a_transposed_convolution_multiplies_by_no_zeros(engine):
    net = Net((1, 2, 5))
    net.ConvTranspose("x", net.normal(2, 3, 3), strides=[2])
    x = np.zeros((1, 2, 5), np.float32)
    x[0, 0, 2] = np.inf
    assert np.flatnonzero(run(engine, net.bytes(), x)[0, 0]).tolist() == [4, 5, 6]


def test_what_only_moves_stays_in_8_bits_with_its_channels_last(engine):
    net = (draw := started(1, quantized=True)).net
    x = draw.x
    for move in (
        lambda x: net.Resize(x, "", np.float32([1, 1, 2, 1.5])),
        lambda x: net.Pad(x, [0, 0, 1, 1] * 2, mode="reflect"),
        lambda x: net.ReduceMax(x, [2]),
        lambda x: net.Reshape(x, [0, 4, 2, -1]),
    ):
        x = rounded(net, move(x), 1 / 32, np.uint8(120))
    net.ArgMax(x, axis=1)
    engine.models.put("model", net.bytes(dtype=np.int64))
    assert step_names(engine) == ["Copy", "Conv", "Quantize", *["Gather"] * 4, *["ReduceAxis"] * 2]


def test_a_chain_between_8_bit_tensors_is_one_table(engine):
    net = Net(("batch", 256), np.uint8, opset=20)
    x = net.DequantizeLinear("x", np.float32(0.05), np.uint8(128))
    net.QuantizeLinear(net.Mul(net.Mul(net.Mish(x), x), np.float32(0.5)), np.float32(0.1))
    levels = np.arange(256, dtype=np.uint8)[None]
    [expected] = onnx_runtime(model := net.bytes(dtype=np.uint8), {"x": levels}, optimize=False)
    assert_allclose(run(engine, model, levels).astype(int), expected, atol=1)
    assert step_names(engine) == ["Lookup"]
