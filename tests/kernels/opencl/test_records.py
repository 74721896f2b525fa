"""The records that kernels take as arguments."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gemmserve.kernels.opencl.source import records


@given(st.integers(1, 2**31 - 1), st.integers(0, 2**31 - 1))
def test_division_by_multiplying(value, x):
    by = records.divisor(value)
    for dividend in (x, x - x % value, max(x - x % value - 1, 0), 2**31 - 1):
        assert (
            (dividend * by.multiplier >> 32) + dividend
        ) % 2**32 >> by.shift == dividend // value


def test_a_misspelt_field_is_an_error():
    with pytest.raises(AttributeError):
        records.record("Divisor", valeu=1)
