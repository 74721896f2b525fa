"""The corners of the fixed-point operations, each of which takes a path of its own."""

from decimal import Decimal

import numpy as np
import pytest

from gemmserve.engine.graph.operations.fixed_point import tables
from tests.conftest import BACKENDS
from tests.engine.importers.tflite import cases
from tests.engine.importers.tflite.files import File
from tests.engine.importers.tflite.test_operators import assert_as_litert
from tests.serving import BorrowedDevice, engine_with


def steps(engine):
    return [step.step for step in engine.models.describe("tflite").steps]


def dense(scales, output_scale, biases):
    """Its sums are each bias, plus every number from −128 to 127."""
    f = File()
    x = f.input((256, 1), "int8", cases.LEVELS.astype(np.int8)[:, None], scale=1.0, zero=0)
    weights = f.constant(np.ones((len(biases), 1)), "int8", scale=scales)
    result = {"dtype": "int8", "scale": output_scale, "zero": 3}
    f.add("FULLY_CONNECTED", [x, weights, f.constant(biases, "int32", scale=scales)], result)
    return f


@pytest.mark.parametrize("output_scale", [2.0, 6.0, 10.0, 14.0, 98.0, 0.3])
def test_a_dense_layer_breaks_ties_as_float64_does(engine, output_scale):
    assert_as_litert(engine, dense(1.0, output_scale, np.arange(-60, 60) * 256))


def test_a_multiplier_that_31_bits_cannot_hold_takes_thresholds(engine):
    rng = np.random.default_rng(0)
    scales = rng.uniform(1e-7, 2e-7, 200).astype(np.float32)
    ties = (rng.integers(-125, 120, 200) + 0.5) * np.float32(1.1) / scales.astype(np.float64)
    assert_as_litert(engine, dense(scales, 1.1, ties.astype(np.int32)))
    assert "Gather" in steps(engine)
    assert_as_litert(engine, dense(0.01, 1.1, [0, 5000]))
    assert steps(engine) == ["Gemm"]


def test_a_residual_sum_joins_its_convolution(engine):
    f = File()
    x = f.input((1, 16, 16, 8), "int8", scale=0.0371, zero=-3)
    weights, bias, levels = cases.product(f, x, (8, 1, 1, 8), 0, 8)
    y = f.add("CONV_2D", [x, weights, bias], levels, StrideH=1, StrideW=1)
    f.outputs = [f.add("ADD", [x, y], levels | {"scale": 0.0913}, FusedActivationFunction=1)]
    assert_as_litert(engine, f)
    assert steps(engine) == ["Conv"]


@pytest.mark.parametrize("side", [(2, 2), (64, 64), (66, 65)])
@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_averages_at_and_beside_ties(engine, side, dtype):
    f, count = File(), side[0] * side[1]
    ones = np.arange(count)[:, None, None] < count // 2 + np.arange(-1, 2)
    data = (np.r_[0:255:14, 126:130, 254][:, None] + np.iinfo(dtype).min + ones).reshape(
        1, *side, -1
    )
    window = {"FilterHeight": side[0], "FilterWidth": side[1], "StrideH": 1, "StrideW": 1}
    f.add("AVERAGE_POOL_2D", [f.input(data.shape, dtype, data)], Padding=1, **window)
    assert_as_litert(engine, f)


@pytest.mark.parametrize("kind", ["RELU", "RELU6", "ABS", "QUANTIZE", "LEAKY_RELU", "PRELU", "MUL"])
def test_multipliers_are_worked_out_in_float64(engine, kind):
    """These ratios are short fractions in float32, and miss their ties in float64."""
    f, levels = File(), cases.LEVELS.astype(np.int8)
    for scale, other, result in (3 / 512, 0.25, 0.05), (0.3, 0.15, 0.2), (0.125, 1 / 64, 0.1):
        inputs = [f.input((256, 256), "int8", levels, scale=scale, zero=0)]
        if kind in ("PRELU", "MUL"):
            inputs.append(f.input((256, 1), "int8", levels[:, None], scale=other, zero=0))
        options = {"Alpha": other} if kind == "LEAKY_RELU" else {}
        f.add(kind, inputs, {"dtype": "int8", "scale": result}, **options)
    assert_as_litert(engine, f)


def test_so_is_that_of_an_inverse_root(engine):
    f = File()
    for scale, result in (0.0348, 0.0063), (0.0261, 0.006175), (0.0534, 0.008475):
        x = f.input((256,), "int8", cases.LEVELS.astype(np.int8), scale=scale, zero=-128)
        f.add("RSQRT", [x], f.like(x) | {"scale": result})
    assert_as_litert(engine, f)


def test_a_negative_slope_breaks_ties_as_litert_does(engine):
    f = File()
    for dtype in ("int8", "uint8"):
        x = f.input((256,), dtype, cases.LEVELS.astype(dtype), scale=0.07, zero=100)
        for slope in (-0.125, -0.3, -0.5, -1.5):
            f.add("LEAKY_RELU", [x], f.like(x) | {"zero": 0}, Alpha=slope)
    assert_as_litert(engine, f)


def test_a_dead_channel_gives_the_zero_point(engine):
    f = File()
    x, scales = f.input((1, 4, 4, 2), "int8"), [0.01, 0, 1e-42, 1e-30]
    bias, options = f.constant([5, 2**30, -(2**30), 7], scale=scales), {"StrideH": 1, "StrideW": 1}
    f.add("CONV_2D", [x, f.constant(f.values((4, 1, 1, 2), "int8"), scale=scales), bias], **options)
    f.add("FULLY_CONNECTED", [x, f.constant(f.values((4, 2), "int8"), scale=scales), bias])
    assert_as_litert(engine, f)


@pytest.mark.parametrize("length", [600, 4096, 8200])
def test_a_softmax_of_many_equals_is_zero_where_litert_aborts(engine, length):
    f = File()
    data = np.array([[0] * length, [127] + [-128] * (length - 1)])
    x = f.input(data.shape, "int8", data, scale=0.5)
    f.add("SOFTMAX", [x], {"dtype": "int8", "scale": 1 / 256, "zero": -128}, Beta=1.0)
    engine.models.put("tflite", f.save())
    assert np.array_equal(engine.infer("tflite", f.inputs())["t1"].data, [[-128] * length, data[1]])


def test_exp_and_tanh_are_correctly_rounded():
    rng = np.random.default_rng(0)
    x = (rng.normal(size=2000) * 10.0 ** rng.uniform(-5, 1.3, 2000)).astype(np.float32)
    powers = [Decimal(one).exp() for one in x.tolist()]
    assert np.array_equal(tables.exp(x), np.float32(powers))
    assert np.array_equal(tables.tanh(x), np.float32([(p * p - 1) / (p * p + 1) for p in powers]))


@pytest.mark.parametrize("device", [name for name in BACKENDS if "opencl" in name][:1])
def test_the_general_steps_give_the_same_on_opencl(device):
    f = File(1)
    for kind in ("SUB", "RESIZE_BILINEAR", "MEAN"):
        cases.CASES[kind](f, kind, "int8")
    with engine_with(BorrowedDevice(BACKENDS[device]())) as engine:
        assert_as_litert(engine, f)
