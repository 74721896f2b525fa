"""A bias has one unit and one axis, whatever the output."""

from functools import partial

import httpx2
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from gemmserve import Tensor
from tests.engine.expected import f32, random_tensor, refused

A, B = Tensor([[10, 20]], 0.5, dtype="uint8"), Tensor([[1], [1]], 0.5, dtype="int8")
QUANTIZED = {"dtype": "uint8", "scale": 0.5}
RUNS = {
    "gemm": lambda api, **fields: api.gemm(A, B, **fields),
    "conv": lambda api, **fields: api.conv(
        *(Tensor(x.data.reshape(1, 2, 1, 1), 0.5) for x in (A, B)), **fields
    ),
    "requantize": lambda api, **fields: api.requantize(api.gemm(A, B), **fields),
}


@pytest.mark.parametrize("run", RUNS.values(), ids=RUNS)
def test_integers_count_accumulators_and_floats_are_real(api, run):
    def real(**fields):
        return run(api, **fields).dequantize().item()

    for output in (QUANTIZED, "float32"):
        assert real(bias=np.int32([100]), output=output) == 32.5
        assert real(bias=np.float32([100]), output=output) == 107.5
        assert real(bias=[100.0], output=output) == 107.5
    assert real(bias=[100], output=QUANTIZED) == real(bias=[100], output="int32") == 32.5
    with refused("bias", "dtype"):
        real(bias=[100], output="float32")
    with refused("bias.dtype", "int32"):
        real(bias=[100.0], output="int32")


@pytest.mark.parametrize("run", RUNS.values(), ids=RUNS)
def test_storing_a_list_never_changes_its_answer(api, run):
    def real(bias):
        api.weights.put("a-bias", bias)
        return run(api, bias="a-bias", output=QUANTIZED).dequantize().item()

    with refused("bias", "int32.*in the request"):
        real([100])
    assert run(api, bias=api.weights.get("a-bias"), output=QUANTIZED).dequantize() == 107.5
    assert real({"dtype": "int32", "data": [100]}) == 32.5
    assert (real([100.5]), real([0])) == (108, 7.5)


@pytest.mark.parametrize(("text", "level"), [("[100]", 65), ("[100.0]", 215), ("[1e2]", 215)])
def test_json_tells_them_apart_as_python_does(server, text, level):
    sums = '{"dtype": "int32", "data": [30], "scale": 0.25}'
    body = f'{{"input": {sums}, "bias": {text}, "output": {{"dtype": "uint8", "scale": 0.5}}}}'
    assert httpx2.post(f"{server.url}/requantize", content=body).json()["output"]["data"] == [level]


def test_bare_integers_keep_every_digit(api):
    assert api.gemm(A, B, bias=[2**24 + 1]).data == 2**24 + 31


def test_a_float_bias_gives_the_float_result_quantized(each_engine):
    rng = np.random.default_rng(0)
    a, b = random_tensor(rng, (5, 40), axis=0), random_tensor(rng, (40, 7), axis=1)
    b = Tensor(b.data, b.scale * f32([1e-20, *[1] * 6]), b.zero_point, 1)  # a dead channel
    bias, output = rng.normal(0, 9, 7).astype(f32), {"dtype": "int8", "scale": 0.3}
    floats = each_engine.gemm(a, b, bias=bias, output="float32").data
    got = each_engine.gemm(a, b, bias=bias, output=output)
    assert_array_equal(got.data, np.clip(np.rint(floats / f32(0.3)), -128, 127))
    assert (got.data[:, 0] == round(bias[0] / 0.3)).all()


@pytest.mark.parametrize("kind", [np.int32, np.float32])
@pytest.mark.parametrize(("layout", "channels"), [("NCHW", 1), ("NHWC", 3)])
def test_requantize_adds_along_the_channels_as_conv_does(each_engine, layout, channels, kind):
    rng = np.random.default_rng(1)
    x, w = random_tensor(rng, (2, 4, 4, 4)), random_tensor(rng, (4, 4, 1, 1), axis=0)
    stage = {"bias": (rng.normal(0, 1, 4) * (5000 if kind is np.int32 else 3)).astype(kind)}
    stage["output"] = {"dtype": "int8", "scale": 0.1}
    conv = partial(each_engine.conv, x, layout=layout, weights_layout="OIHW")
    assert_array_equal(each_engine.requantize(conv(w), **stage).data, conv(w, **stage).data)

    w = Tensor(w.data, 0.02)
    named = each_engine.requantize(conv(w), axis=channels, **stage)
    assert_array_equal(named.data, conv(w, **stage).data)
    with refused("axis", "channels", "missing_field"):
        each_engine.requantize(conv(w), **stage)


def test_scales_of_rows_leave_the_bias_along_the_columns(engine):
    rng = np.random.default_rng(2)
    a, b = random_tensor(rng, (3, 9), axis=0), random_tensor(rng, (9, 4))
    stage = {"bias": [900, -900, 0, 5000], "output": {"dtype": "int8", "scale": 0.1}}
    expected = engine.gemm(a, b, **stage)
    assert_array_equal(engine.requantize(engine.gemm(a, b), **stage).data, expected.data)
    with refused("axis", "both"):
        engine.requantize(engine.gemm(random_tensor(rng, (4, 9), axis=0), b), **stage)


def test_an_axis_needs_a_bias(engine):
    with refused("axis", "output.axis"):
        engine.requantize([[1.0]], axis=0, output=QUANTIZED)
