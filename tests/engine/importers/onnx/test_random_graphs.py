"""Random chains of operators, which meet each other in every layout, against ONNX Runtime."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests.engine.importers.networks import Net, onnx_runtime, run


def grow(net, x, shape, earlier):
    """Adds a random operator. `shape` is that of `x` for a batch of one."""
    random, rank = net.random, len(shape)
    axis, number = int(random.integers(rank)), lambda low, high: int(random.integers(low, high + 1))
    window = {
        "kernel_shape": (size := [number(1, min(3, n + 1)) for n in shape[2:]]),
        "strides": [number(1, 2) for _ in size],
        "pads": [n // 2 for n in size] + [number(0, n - 1) for n in size],
    }
    operand = net.normal(*[n if random.random() < 0.6 else 1 for n in shape[number(0, rank) :]])
    other = next((name for name, known in earlier if known == shape), x)
    length = lambda: net.Unsqueeze(net.Gather(net.Shape(x), np.int64(axis)), [0])  # noqa: E731
    choices = [
        lambda: getattr(net, random.choice(["Relu", "Tanh", "Sigmoid", "HardSigmoid"]))(x),
        lambda: getattr(net, random.choice(["Add", "Sub", "Mul"]))(x, operand),
        lambda: getattr(net, random.choice(["Add", "Sub", "Mul"]))(operand, x),
        lambda: getattr(net, random.choice(["Add", "Sub", "Mul"]))(other, x),
        lambda: net.Mul(x, net.Cast(length(), to=1)),
        lambda: net.Transpose(x, perm=[0, *(1 + random.permutation(rank - 1))]),
        lambda: net.Transpose(x, perm=random.permutation(rank).tolist()),
        lambda: net.Softmax(x, axis=axis),
        lambda: net.ReduceMean(x, axes=sorted({axis, number(0, rank - 1)}), keepdims=int(rank < 3)),
        lambda: net.Concat(x, other, axis=axis),
        lambda: net.Flatten(x, axis=number(0, rank)),
        lambda: net.Reshape(x, random.choice([[0, -1], [1, -1], [-1, shape[-1]]])),
        lambda: net.Reshape(x, net.Concat(length(), [-1, 1], axis=0)),
        lambda: net.Unsqueeze(x, [axis]) if rank < 5 else net.Identity(x),
        lambda: net.Pad(x, random.integers(0, 4, 2 * rank) // 3, np.float32(0.5)),
        lambda: net.Pad(x, [*np.eye(rank, dtype=int)[axis] * 2, *-np.eye(rank, dtype=int)[axis]]),
        lambda: net.Slice(x, [shape[axis] // 2], [2**62], [axis], [number(1, 2)]),
        lambda: net.Slice(net.Slice(x, [0], [2**62]), [-1], [-(2**62)], [axis], [-1]),
        lambda: net.Gather(x, random.integers(-1, 1, (2,) * number(rank < 2, 2)), axis=axis),
        lambda: net.MatMul(x, net.normal(shape[-1], 3, deviation=0.5)),
    ]
    if rank in (3, 4):
        ceil = {"ceil_mode": number(0, 1)}
        choices += 2 * [
            lambda: net.Conv(x, net.normal(4, shape[1], *size, deviation=0.3), **window),
            lambda: net.MaxPool(x, **window, **ceil),
            lambda: net.AveragePool(x, count_include_pad=number(0, 1), **window, **ceil),
            lambda: net.norm(x, shape[1]),
        ]
    return choices[number(0, len(choices) - 1)]()


def random_model(seed):
    net = Net(("batch", 3, 5, 4), seed=seed, opset=17)
    x, shape, earlier = "x", (1, 3, 5, 4), []
    for _ in range(net.random.integers(2, 7)):
        earlier.append((x, shape))
        x = grow(net, x, shape, earlier)
        sample = {"x": np.zeros((1, 3, 5, 4), np.float32)}
        shape = onnx_runtime(net.bytes(), sample, optimize=False)[0].shape
    return net


@pytest.mark.parametrize("first", range(0, 80, 40))
def test_answers_agree_and_batching_is_claimed_only_where_it_is_right(engine, first):
    batched = 0
    for seed in range(first, first + 40):
        net = random_model(seed)
        model, x = net.bytes(), net.normal(3, 3, 5, 4)
        rows = [run(engine, model, row[None]) for row in x]
        [expected] = onnx_runtime(model, {"x": x[:1]}, optimize=False)
        assert_allclose(rows[0], expected, rtol=1e-4, atol=1e-5, err_msg=str(seed), strict=True)
        if engine.models.describe("model").batched:
            whole = engine.infer("model", {"x": x})["y"].data
            assert_allclose(whole, np.concatenate(rows), rtol=1e-4, atol=1e-5, err_msg=str(seed))
            batched += 1
    assert 5 < batched < 35


def quantize(net, x, scale, zero_point):
    parameters = np.float32(scale), zero_point
    return net.DequantizeLinear(net.QuantizeLinear(x, *parameters), *parameters)


@pytest.mark.parametrize("kind", [np.uint8, np.int8])
def test_quantized_patterns_that_other_tools_write(each_engine, kind):
    """Scales are powers of two, so that float32 computes all of it exactly, with many ties."""
    net = Net(("batch", 4, 6, 6))
    x = quantize(net, "x", 1 / 16, kind(100))
    # Training with quantization saves float weights and a float bias, and leaves activations in.
    weights = quantize(net, net.constant(net.normal(4, 4, 3, 3, deviation=0.2)), 1 / 64, np.int8(0))
    y = net.Clip(net.Conv(x, weights, pads=[1] * 4), np.float32(-0.3125), np.float32(1.5625))
    y = quantize(net, net.MaxPool(y, kernel_shape=[1, 1]), 1 / 8, kind(20))
    z = net.Conv(y, weights, np.float32([0.5, -0.25, 0, 1]), pads=[1] * 4)
    z = quantize(net, net.Relu(z), 1 / 4, np.uint8(6))
    z = quantize(net, net.Relu(net.Add(z, x)), 1 / 2, kind(4))
    joined = quantize(net, net.Concat(x, y, z, axis=1), 1 / 4, kind(64))
    joined = quantize(net, net.Pad(joined, [0, 0, 1, 1] * 2), 1 / 4, kind(64))
    pooled = quantize(
        net, net.AveragePool(joined, kernel_shape=[4, 4], strides=[4, 4]), 1 / 8, kind(2)
    )
    matrix = quantize(net, net.constant(net.normal(48, 5, deviation=0.3)), 1 / 32, np.int8(0))
    flat = quantize(net, net.Flatten(pooled), 1 / 8, kind(2))
    quantize(net, net.Gemm(flat, matrix, np.float32([[1]]), alpha=0.5, beta=2.0), 1 / 16, kind(90))
    image = net.normal(5, 4, 6, 6)
    [expected] = onnx_runtime(net.bytes(), {"x": image}, optimize=False)
    assert len(np.unique(expected)) > 10
    assert_array_equal(run(each_engine, net.bytes(), image), expected)


def test_qoperator_forms_that_no_network_here_has(engine):
    def levels(scale):
        return np.float32(scale), np.uint8(120)

    net, domain = Net(("batch", 4, 6, 6), np.uint8), {"domain": "com.microsoft"}
    x = net.QLinearLeakyRelu("x", *levels(0.1), *levels(0.07), alpha=0.3, **domain)
    x = net.QLinearReduceMean(x, *levels(0.07), *levels(0.03), axes=[3], keepdims=1, **domain)
    net.QLinearMul(x, *levels(0.03), "x", *levels(0.1), *levels(0.2), **domain)
    data = net.random.integers(0, 256, (2, 4, 6, 6), np.uint8)
    reals = (data - 120.0) * 0.1
    expected = np.maximum(reals, 0.3 * reals).clip(None, 9.45).mean(3, keepdims=True)
    expected = (expected.clip(-3.6, 4.05) * reals / 0.2 + 120).clip(0, 255)
    assert_allclose(run(engine, net.bytes(dtype=np.uint8), data), expected, atol=3)


def test_nodes_may_come_in_any_order_and_planes_in_any_size(engine):
    net = Net(("batch", 2, "height", "width"), opset=9)
    net.Softmax(net.Relu(net.conv("x", 2, 3, (3, 3), 2)))
    model = net.model()
    model.graph.node.reverse()
    for shape in ((1, 2, 5, 8), (2, 2, 9, 3)):
        x = net.normal(*shape)
        [expected] = onnx_runtime(net.bytes(), {"x": x})
        assert_allclose(run(engine, model.SerializeToString(), x), expected, atol=1e-6)
    assert engine.models.describe("model").outputs["y"].shape == (-1, 3, -1, -1)
