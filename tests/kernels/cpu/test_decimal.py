import json

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from gemmserve.kernels.cpu import available_isas, floats_as_text


def significant(text):
    return text.partition("e")[0].replace(".", "").strip("-0")


def test_floats_read_back_bit_for_bit_and_are_short():
    rng = np.random.default_rng(0)
    edges = (np.arange(256)[:, None] << 23) + [-1, 0, 1]
    tens = (10.0 ** np.arange(-45, 39)).astype(np.float32).view(np.int32)[:, None] + [-1, 0, 1]
    bits = np.concatenate([edges.ravel(), tens.ravel(), rng.integers(0, 1 << 32, 5000)])
    values = bits.astype(np.uint32).view(np.float32)
    values = values[np.isfinite(values)]
    text = floats_as_text(values)
    assert np.array(json.loads(text), np.float32).tobytes() == values.tobytes()
    assert all(floats_as_text(values, isa) == text for isa in available_isas())
    # NumPy prints the shortest. We pass over what lies at the very edge of a float's interval.
    ours = text.decode().strip("[]").split(",")
    longer = [
        len(significant(a)) > len(significant(str(b))) for a, b in zip(ours, values, strict=True)
    ]
    assert np.mean(longer) < 0.02


@pytest.mark.parametrize("isa", available_isas())
def test_how_floats_are_written(isa):
    values = [0, -0.0, 0.1, 11, -1.5, 1e-4, 1e8, 1e-9, 1.25e20, np.nan, np.inf, -np.inf]
    assert floats_as_text(np.float32(values), isa) == (
        b'[0.0,-0.0,0.1,11.0,-1.5,0.0001,100000000.0,1e-9,1.25e20,"NaN","Infinity","-Infinity"]'
    )


@pytest.mark.parametrize("shape", [(), (1,), (1, 1, 1), (300, 1, 1), (2, 3, 129)])
def test_lists_nest_by_shape_at_the_longest_numbers(shape):
    for longest in (-1.00000015e-20, -1.00000025e-5):
        values = np.full(shape, longest, np.float32)
        assert_array_equal(np.float32(json.loads(floats_as_text(values))), values, strict=True)
