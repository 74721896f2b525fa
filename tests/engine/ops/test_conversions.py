"""`requantize`, `concat`, `reduce`, and the activations that are curves."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from gemmserve import Tensor
from gemmserve.kernels.reference.fixed_point import nearest
from tests.engine.expected import (
    ROUNDINGS,
    centred,
    clamp_levels,
    f32,
    output_stage,
    pick,
    random_activation,
    random_output,
    random_tensor,
    refused,
    spread,
)

CURVES = [
    ("sigmoid", lambda x: 1 / (1 + np.exp(-x))),
    ("tanh", np.tanh),
    ("hard_swish", lambda x: x * np.clip(x + 3, 0, 6) / 6),
    ({"leaky_relu": 0.125}, lambda x: np.where(x < 0, x / 8, x)),
]


def test_requantize_integers(each_engine):
    rng = np.random.default_rng(0)
    for _ in range(40):
        shape = tuple(rng.integers(1, 7, pick(rng, 1, 2, 4)))
        dtype = pick(rng, np.uint8, np.int8, np.int16, np.int32)
        x = random_tensor(rng, shape, dtype, pick(rng, None, int(rng.integers(len(shape)))))
        axis = int(rng.integers(len(shape)))
        bias = rng.integers(-100, 100, shape[axis], np.int32)
        (activation, bounds), rounding = random_activation(rng), pick(rng, *ROUNDINGS)
        output = random_output(rng, shape)
        got = each_engine.requantize(
            x, bias=bias, axis=axis, output=output, activation=activation, rounding=rounding
        )
        sums = centred(x) + bias.reshape(-1, *[1] * len(shape[axis + 1 :]))
        expected = output_stage(sums, spread(x, x.scale), 1, got, rounding, bounds)
        assert_array_equal(got.data, expected)


def test_requantize_floats(each_engine):
    rng = np.random.default_rng(1)
    for _ in range(30):
        shape = tuple(rng.integers(1, 7, pick(rng, 1, 3)))
        x, bias = 5 * rng.standard_normal(shape, f32), rng.standard_normal(shape[-1], f32)
        activation, bounds = random_activation(rng)
        got = each_engine.requantize(
            x, bias=bias, output=random_output(rng, shape), activation=activation
        )
        if got.dtype == f32:
            expected = np.clip(x + bias, *map(f32, bounds))
        else:
            scale, zero_point = spread(got, got.scale), spread(got, got.zero_point)
            expected = clamp_levels(
                nearest((x + bias) / scale), got.dtype, scale, zero_point, bounds
            )
        assert_array_equal(got.data, expected)


def test_quantizing_rounds_ties_to_even_and_clamps_infinities(api):
    got = api.requantize([0.5, 1.5, -2.5, np.inf, -np.inf], output={"dtype": "int8", "scale": 1})
    assert got.data.tolist() == [0, 2, -2, 127, -128]


class Foreign:
    """An array that prints rounded, as PyTorch's tensors do."""

    def __init__(self, value):
        self.value = value

    def __array__(self, dtype=None, copy=None):
        return np.array(self.value, f32)

    def __repr__(self):
        return f"{self.value:.4f}"


def test_scales_that_print_alike_do_not_share_a_plan(api):
    for scale, level in (0.00101, 99), (0.00104, 96):
        got = api.requantize([0.1], output={"dtype": "int8", "scale": Foreign(scale)})
        assert (got.scale, got.data.tolist()) == (f32(scale), [level])


def test_a_scalar_stays_one(api):
    got = api.requantize(3.0, output={"dtype": "uint8", "scale": 0.5})
    assert (got.shape, got.data) == ((), 6)


@pytest.mark.parametrize(("activation", "curve"), CURVES)
def test_curves(each_engine, activation, curve):
    rng = np.random.default_rng(2)
    a, b = random_tensor(rng, (9, 6)), random_tensor(rng, (6, 11), axis=1)
    image, filters = Tensor(a.data[None, None], a.scale), Tensor(b.data[None, None, :2, :2], 0.002)
    runs = [
        lambda **fields: each_engine.gemm(a, b, **fields),
        lambda **fields: each_engine.conv(image, filters, **fields),
        lambda **fields: each_engine.requantize(a, **fields),
    ]
    for run in runs:
        floats = run(output="float32").data.astype(float)
        assert_allclose(
            run(output="float32", activation=activation).data, curve(floats), 2e-6, 1e-7
        )
        for dtype, step in (("int8", 1 / 20), ("uint8", 1 / 20), ("int16", 1 / 4000)):
            before = {"scale": step, "zero_point": 60}
            staged = run(output={"dtype": dtype, **before})
            output = {"dtype": dtype, "scale": step / 3, "zero_point": 7}
            got = run(output=output, activation=activation, activation_input=before)
            real = curve(centred(staged) * float(staged.scale)) / float(got.scale)
            assert_array_equal(
                got.data, np.clip(np.rint(real) + 7, np.iinfo(dtype).min, np.iinfo(dtype).max)
            )


def requantized(tensor, like):
    real = tensor.data if tensor.dtype == f32 else centred(tensor).astype(f32) * tensor.scale
    if like.dtype == f32:
        return real
    if (tensor.dtype, tensor.scale, tensor.zero_point) == (like.dtype, like.scale, like.zero_point):
        return tensor.data
    levels = nearest(real / like.scale, ties_away=True)
    return clamp_levels(levels, like.dtype, like.scale, like.zero_point, (-np.inf, np.inf))


def test_concat_along_any_axis(each_engine):
    rng = np.random.default_rng(3)
    for _ in range(30):
        shape = rng.integers(1, 5, pick(rng, 1, 2, 4, 5))
        axis, inputs = int(rng.integers(-len(shape), len(shape))), []
        for _ in range(pick(rng, 1, 2, 4)):
            shape[axis] = rng.integers(1, 40)
            quantized = random_tensor(rng, tuple(shape), pick(rng, None, None, np.int16))
            inputs.append(pick(rng, quantized, quantized, Tensor(rng.standard_normal(shape, f32))))
        output = pick(
            rng, inputs[0].info, "float32", {"dtype": "int8", "scale": 0.03, "zero_point": -4}
        )
        got = each_engine.concat(inputs, axis=axis, output=output)
        assert_array_equal(got.data, np.concatenate([requantized(x, got) for x in inputs], axis))


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize(("border", "fill"), [("acl", 80), ("zero", 100)])
def test_concat_centres_smaller_planes(each_engine, layout, border, fill):
    order = ["NCHW".index(letter) for letter in layout]
    large = np.arange(2 * 3 * 5, dtype=np.uint8).reshape(2, 1, 3, 5)
    small = np.full((2, 2, 1, 1), 30, np.uint8)
    inputs = [Tensor(large.transpose(order), 0.25, 100), Tensor(small.transpose(order), 0.5, 10)]
    expected = np.full((2, 3, 3, 5), fill, np.uint8)
    expected[:, :1], expected[:, 1:, 1, 2] = large, 140
    got = each_engine.concat(inputs, layout=layout, border=border, output=inputs[0].info)
    assert_array_equal(got.data, expected.transpose(order))


def test_reduce(each_engine):
    rng = np.random.default_rng(4)
    for _ in range(20):
        shape = tuple(rng.integers(1, 40, pick(rng, 1, 2, 3)))
        x, axis = random_tensor(rng, shape), int(rng.integers(-len(shape), len(shape)))
        multiplier = pick(rng, 1, -128, 0, 1000)
        got = each_engine.reduce(x, axis, multiplier=multiplier)
        assert (got.dtype, got.scale) == (np.int32, None)
        assert_array_equal(got.data, x.data.sum(axis, int) * multiplier)


def test_concat_asks_for_an_output_rather_than_clamp(api):
    fine, coarse = Tensor([100], 0.01, dtype="int8"), Tensor([100], 0.05, dtype="int8")
    for other, output in ((coarse, None), (coarse, "int8"), ([0.5], None)):
        with refused("output", "scale", "missing_field"):
            api.concat([fine, other], axis=0, output=output)
    assert_allclose(api.concat([coarse, fine], axis=0).dequantize(), [5, 1])
    assert api.concat([fine, coarse], axis=0, output={"scale": 0.01}).data.tolist() == [100, 127]
