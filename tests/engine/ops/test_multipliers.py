"""Integer multipliers and shifts in place of scales, and those that `validate` shows."""

import numpy as np
import pytest

from gemmserve import Tensor
from gemmserve.kernels.reference.fixed_point import double_rounding, up
from tests.engine.expected import centred, convolve, random_tensor, refused

RULES = {
    "double": lambda x, multiplier, shift: double_rounding(x, multiplier, -shift),
    "single": lambda x, multiplier, shift: up(x * multiplier, 31 + shift),
}


def unscaled(tensor):
    return Tensor(tensor.data, zero_point=tensor.zero_point)


@pytest.mark.parametrize("rounding", RULES)
@pytest.mark.parametrize("least", [2**30, 2**26], ids=["normalized", "short"])
def test_each_channel_has_its_own(engine, rounding, least):
    rng = np.random.default_rng(least)
    multiplier, shift = rng.integers(least, 2 * least, 5), rng.integers(-2, 3, 5) + least // 2**27
    bias = rng.integers(-999, 999, 5, np.int32)
    stage = {"multiplier": multiplier, "shift": shift, "rounding": rounding, "bias": bias}

    def check(result, sums, axis):
        expected = RULES[rounding](np.moveaxis(sums, axis, -1) + bias, multiplier, shift) + 9
        expected = np.moveaxis(expected, -1, axis)
        limits = np.iinfo(result.dtype)
        assert np.array_equal(result.data, expected.clip(limits.min, limits.max))
        assert (result.scale, result.zero_point) == (None, 9) and len(np.unique(result.data)) > 20

    for dtype in ("uint8", "int16", "int32"):
        stage["output"] = {"dtype": dtype, "zero_point": 9}
        a, b = (unscaled(random_tensor(rng, shape)) for shape in ((60, 2), (2, 5)))
        check(engine.gemm(a, b, **stage), centred(a) @ centred(b), 1)
        x, w = (unscaled(random_tensor(rng, shape)) for shape in ((2, 1, 7, 7), (5, 1, 2, 1)))
        sums = convolve(centred(x), centred(w), (1, 1), (1, 1), (0, 0, 0, 0), 1)
        check(engine.conv(x, w, **stage), sums, 1)
        check(engine.requantize(sums.astype(np.int32), axis=1, **stage), sums, 1)


def test_a_shift_is_to_the_right_as_in_compute_library(api):
    def halved(shift, **fields):
        fields |= {"multiplier": 2**30, "shift": shift, "output": "int32"}
        return api.requantize(np.int32([-6, 1, 40, 2**31 - 1]), **fields).data.tolist()

    assert halved(1) == [-2, 1, 10, 2**29]
    assert halved(-2) == [-12, 2, 80, 2**30]  # the shifted value saturates
    assert halved(0, activation="relu") == [0, 1, 20, 2**30]


@pytest.mark.parametrize("rounding", ["double_f32", "double", "single"])
def test_what_validate_shows_gives_the_same_bytes(api, rounding):
    rng = np.random.default_rng(0)
    a, b = random_tensor(rng, (50, 8)), random_tensor(rng, (8, 6), np.int8, axis=1)
    fields = {"output": {"dtype": "int8", "scale": 0.3, "zero_point": -3}, "rounding": rounding}
    info, result = api.validate("gemm", a=a, b=b, **fields), api.gemm(a, b, **fields)
    assert info == result.info
    reals = np.ldexp(info.multiplier, -31 - np.array(info.shift))
    assert np.allclose(reals, a.scale * b.scale / 0.3, rtol=1e-6, atol=0)
    given = api.gemm(unscaled(a), b, multiplier=info.multiplier, shift=info.shift, **fields)
    assert np.array_equal(given.data, result.data) and given.info == result.info


def test_validate_answers_with_them_beside_the_result(server):
    fields = {"input": {"dtype": "int32", "shape": [4], "scale": 0.75}}
    fields["output"] = {"dtype": "int8", "scale": 8}
    answer = server.http.post("/requantize/validate?multipliers=true", json=fields).json()
    assert (answer["multiplier"], answer["shift"]) == (3 * 2**29, 3)
    answer = server.http.post(
        "/requantize/validate?multipliers=true", json=fields | {"rounding": "float"}
    ).json()
    assert list(answer) == ["output"]


def test_a_form_takes_them(server):
    fields = {"input": "[40, 40]", "input.dtype": "int32", "output": "int8"}
    fields |= {"multiplier": str(2**30), "shift": "[1, 2]"}
    files = {name: (None, text) for name, text in fields.items()}
    answer = server.http.post("/requantize", files=files, headers={"accept": "application/json"})
    assert answer.json()["output"]["data"] == [10, 5]


@pytest.mark.parametrize(
    ("changes", "field", "word"),
    [
        ({"shift": None}, "shift", "missing"),
        ({"multiplier": None}, "multiplier", "missing"),
        ({"multiplier": -1}, "multiplier", "from 0"),
        ({"multiplier": 0.5}, "multiplier", "whole"),
        ({"shift": [1, 32]}, "shift", "to 31"),
        ({"shift": [1, 2, 3]}, "shift", "or 2"),
        ({"rounding": "float"}, "rounding", "double"),
        ({"output": "float32"}, "multiplier", "integer output"),
        ({"output": None}, "output.dtype", "missing"),
        ({"bias": [0.5, 1.5]}, "multiplier", "float32"),
        ({"a": [[0.5]]}, "multiplier", "float32"),
        ({"activation": "relu6"}, "output.scale", "missing"),
        ({"top_k": 1}, "multiplier", "top_k"),
    ],
)
def test_refusals(engine, changes, field, word):
    fields = {"a": np.int8([[1]]), "b": np.int8([[1, 2]]), "output": "int8"}
    with refused(field, word):
        engine.gemm(**fields | {"multiplier": 2**30, "shift": 1} | changes)
