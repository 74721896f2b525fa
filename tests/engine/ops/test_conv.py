import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from gemmserve import Engine, GemmserveError, Tensor, TensorInfo
from tests.engine.expected import (
    ROUNDINGS,
    centred,
    convolve,
    f32,
    output_stage,
    pick,
    random_activation,
    random_output,
    random_tensor,
    refused,
)


def geometry(rng):
    groups = pick(rng, 1, 1, 2, 5)
    inputs, outputs = groups * pick(rng, 1, 3, 8), groups * pick(rng, 1, 2, 7)
    options = {
        "strides": rng.integers(1, 4, 2).tolist(),
        "dilations": rng.integers(1, 3, 2).tolist(),
        "pads": rng.integers(0, 3, 4).tolist(),
        "groups": groups,
    }
    image = (pick(rng, 1, 2), inputs, *rng.integers(5, 9, 2))
    return image, (outputs, inputs // groups, *rng.integers(1, 4, 2)), options


def laid_out(tensor, source, layout):
    order = [source.index(letter) for letter in layout]
    axis = None if tensor.axis is None else order.index(tensor.axis)
    return Tensor(tensor.data.transpose(order), tensor.scale, tensor.zero_point, axis)


def run(engine, rng, x, w, layout, **fields):
    """Takes and returns NCHW, whatever layouts it sends."""
    weights_layout = pick(rng, "OIHW", "OHWI", "HWIO", None if layout == "NCHW" else "IHWO")
    weights = laid_out(w, "OIHW", weights_layout or "OIHW")
    if pick(rng, False, True):
        engine.weights.put("w", weights)
        weights = "w"
    image = laid_out(x, "NCHW", layout)
    result = engine.conv(image, weights, layout=layout, weights_layout=weights_layout, **fields)
    return laid_out(result, layout, "NCHW")


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_float32(each_engine, layout):
    rng = np.random.default_rng(0)
    for _ in range(15):
        image, filters, options = geometry(rng)
        x, w, bias = (rng.standard_normal(shape, f32) for shape in (image, filters, filters[0]))
        activation, bounds = random_activation(rng)
        fields = {"bias": bias, "activation": activation, **options}
        got = run(each_engine, rng, Tensor(x), Tensor(w), layout, **fields)
        sums = convolve(x.astype(float), w, **options) + bias[:, None, None]
        assert_allclose(got.data, np.clip(sums, *bounds), atol=1e-4)


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_8_bits(each_engine, layout):
    rng = np.random.default_rng(1)
    for _ in range(25):
        image, filters, options = geometry(rng)
        x, w = random_tensor(rng, image), random_tensor(rng, filters, axis=pick(rng, None, 0))
        bias = rng.integers(-5000, 5000, filters[0], np.int32)
        sums = convolve(centred(x), centred(w), **options) + bias[:, None, None]
        raw = run(each_engine, rng, x, w, layout, bias=bias, **options)
        assert_array_equal(raw.data, sums)
        assert_array_equal(raw.scale, x.scale * w.scale)
        assert raw.axis == (None if w.axis is None else 1)

        (activation, bounds), rounding = random_activation(rng), pick(rng, *ROUNDINGS)
        output = random_output(rng, [sums.shape["NCHW".index(letter)] for letter in layout])
        fields = {"output": output, "activation": activation, "rounding": rounding, **options}
        got = run(each_engine, rng, x, w, layout, bias=bias, **fields)
        scales = x.scale, np.reshape(w.scale, (-1, 1, 1))
        assert_array_equal(got.data, output_stage(sums, *scales, got, rounding, bounds))


@pytest.mark.parametrize(
    ("fields", "pads"),
    [
        ({"pads": "same"}, [1, 0, 1, 1]),
        ({"pads": "SAME", "strides": 2}, [0, 0, 1, 1]),
        ({"pads": "same", "dilations": [2, 3]}, [2, 1, 2, 2]),
        ({"pads": "valid"}, [0, 0, 0, 0]),
        ({"pads": 2}, [2, 2, 2, 2]),
        ({"pads": (1, 3)}, [1, 3, 1, 3]),
    ],
)
def test_forms_of_padding(api, fields, pads):
    rng = np.random.default_rng(2)
    x, w = rng.random((1, 2, 6, 7), f32), rng.random((3, 2, 3, 2), f32)
    assert_array_equal(
        api.conv(x, w, **fields).data, api.conv(x, w, **fields | {"pads": pads}).data
    )


def test_the_lines_under_a_depthwise_window_count_as_scratch_memory():
    """Two channels take as much room there as 64."""
    x, weights = np.ones((1, 1, 1, 2), np.float32), np.ones((64, 16, 3, 1), np.float32)
    window = {"dilations": [1, 65535], "pads": [15, 65535, 0, 65535]}
    with Engine(devices="cpu", threads=2, max_scratch_size="100MiB") as engine:
        with pytest.raises(GemmserveError, match="padded input") as refusal:
            engine.conv(x, weights, layout="NHWC", groups=2, **window)
        assert refusal.value.code == "too_large"
        wide = np.ones((1, 3, 100_000, 2), np.float32)
        assert engine.conv(wide, weights[:2, :3], layout="NHWC", groups=2).data.min() == 9


def test_every_thread_keeps_lines_of_its_own():
    """These take 1 MiB."""
    fields = {"input": TensorInfo((1, 2, 1, 4096)), "weights": TensorInfo((2, 1, 1, 4096))}
    with Engine(devices="cpu", threads=2, max_scratch_size="2MiB") as engine:
        assert engine.validate("conv", groups=2, **fields).shape == (1, 2, 1, 1)
    refusal = pytest.raises(GemmserveError, match="takes 3 MiB")
    with Engine(devices="cpu", threads=3, max_scratch_size="2MiB") as engine, refusal:
        engine.validate("conv", groups=2, **fields)


@pytest.mark.parametrize(
    ("channels", "shape", "groups", "other"),
    [(3, (8, 3, 3, 3), 1, "OIHW"), (8, (3, 3, 8, 8), 1, "HWIO"), (4, (4, 1, 3, 1), 4, "OIHW")],
)
def test_weights_that_fit_two_layouts_must_name_theirs(api, channels, shape, groups, other):
    x, w = np.ones((1, 9, 9, channels), f32), np.ones(shape, f32)
    with refused("weights_layout", other, "missing_field"):
        api.conv(x, w, layout="NHWC", groups=groups)
    assert api.conv(x, w, layout="NHWC", groups=groups, weights_layout="OHWI").shape[3] == shape[0]


@pytest.mark.parametrize("multiplier", [1, 2])
def test_depthwise_weights_of_litert(each_engine, multiplier):
    rng = np.random.default_rng(3)
    x, w = random_tensor(rng, (1, 4, 6, 7)), random_tensor(rng, (4 * multiplier, 1, 3, 2), axis=0)
    image, weights = laid_out(x, "NCHW", "NHWC"), laid_out(w, "OIHW", "IHWO")
    got = each_engine.conv(image, weights, layout="NHWC", groups=4)
    sums = convolve(centred(x), centred(w), (1, 1), (1, 1), (0,) * 4, 4)
    assert_array_equal(got.data, sums.transpose(0, 2, 3, 1))
    with refused("weights.axis" if multiplier == 1 else "weights", "depthwise.*groups"):
        each_engine.conv(image, weights, layout="NHWC")
