"""Checks the reference against facts that do not come from it."""

import math
import zlib
from fractions import Fraction

import numpy as np
import pytest

from gemmserve.kernels.reference import floats, lstm
from gemmserve.kernels.reference.fixed_point import derive_rescale, rescale, split
from gemmserve.kernels.reference.floats import f32
from gemmserve.kernels.reference.transformers import hadamard


def test_lstm_activations_have_the_checksums_of_gemmlowp():
    tables = lstm.sigmoid_table(), lstm.tanh_table(3), lstm.tanh_table(0)
    checksums = [zlib.crc32(table.astype("<i2").tobytes()) for table in tables]
    assert checksums == [0x89B3F38E, 0x70B28DFE, 0xA348DAF8]


@pytest.mark.parametrize(
    ("rounding", "expected"),
    [
        ("double", [-2, -1, 0, 1, 1, 2]),
        ("double_f32", [-2, -1, 0, 1, 1, 2]),
        ("single", [-1, 0, 0, 0, 1, 2]),
        ("float", [-2, 0, 0, 0, 0, 2]),
    ],
)
def test_rules_differ_beside_ties(rounding, expected):
    quarter = derive_rescale(rounding, 0.5, 0.5, 1)
    assert rescale(np.array([-6, -2, -1, 1, 2, 6]), quarter).tolist() == expected


def test_split_at_its_edges():
    assert split(1 - 2**-40) == (2**30, 1)
    assert split(2**-32) == (2**30, -31)
    assert split(2**-33) == (0, 0)


def test_fma_rounds_once():
    # Exactly, this is just under a tie. Rounded to float64 first, it is the tie.
    assert floats.fma(1 + 2**-23, 2**-24 - 2**-47, 1 + 2**-23) == f32(1 + 2**-23)
    rng = np.random.default_rng(0)
    operands = f32(rng.normal(size=(3, 500)) * 2.0 ** rng.integers(-20, 20, (3, 500)))
    for a, b, c, got in zip(*operands.tolist(), floats.fma(*operands), strict=True):
        exact = Fraction(a) * Fraction(b) + Fraction(c)
        around = got, np.nextafter(got, f32(-np.inf)), np.nextafter(got, f32(np.inf))
        assert got == min(around, key=lambda value: abs(Fraction(float(value)) - exact))


def ulps(got, exact):
    return np.max(np.abs(got - exact) / np.spacing(np.abs(f32(exact))))


@pytest.mark.parametrize(
    ("curve", "exact"),
    [
        (floats.sigmoid, lambda x: 1 / (1 + np.exp(-x))),
        (floats.tanh, np.tanh),
        (floats.hard_swish, lambda x: x * np.clip(x + 3, 0, 6) / 6),
    ],
)
def test_curves_are_within_three_ulp(curve, exact):
    magnitudes = np.concatenate([np.geomspace(1e-37, 87, 50_000), np.linspace(0.01, 10, 50_000)])
    x = f32(np.concatenate([-magnitudes, magnitudes]))
    assert ulps(curve(x), exact(np.float64(x))) <= 3


def test_fitted_polynomials_are_as_close_as_stated():
    x = f32(np.linspace(-125, 0, 200_001))
    assert ulps(floats.exp2(x), 2 ** np.float64(x)) <= 3
    x = f32(np.linspace(-12, 12, 100_001))
    wide = np.float64(x)
    exact = wide * np.vectorize(math.erfc)(-wide / math.sqrt(2)) / 2
    inner = math.sqrt(2 / math.pi) * (wide + 0.044715 * wide**3)
    for curve, true in (floats.gelu, exact), (floats.gelu_tanh, wide * (1 + np.tanh(inner)) / 2):
        assert np.all(np.abs(curve(x) - true) <= 2e-7 * np.maximum(1, wide))


def test_hadamard_is_sylvesters_matrix():
    matrix = np.kron(np.kron([[1, 1], [1, -1]], [[1, 1], [1, -1]]), [[1, 1], [1, -1]])
    np.testing.assert_array_equal(hadamard(np.eye(16), 8), np.kron(np.eye(2), matrix))


def test_curves_at_the_ends():
    x = f32([-np.inf, np.inf, np.nan])
    np.testing.assert_array_equal(floats.sigmoid(x), [0, 1, np.nan])
    np.testing.assert_array_equal(floats.tanh(x), [-1, 1, np.nan])
    np.testing.assert_array_equal(floats.hard_swish(x), [0, np.inf, np.nan])


def test_softmax_is_within_four_ulp_of_its_shifted_input():
    x = f32(np.random.default_rng(0).normal(size=(4, 50_000)) * 4)
    e = np.exp(np.float64(x - x.max(axis=1, keepdims=True)))
    assert ulps(floats.softmax(x), e / e.sum(axis=1, keepdims=True)) <= 4
