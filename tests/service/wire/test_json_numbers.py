"""Numbers in JSON answers read back as the values that were written."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from numpy.testing import assert_array_equal

from gemmserve import GemmserveError
from gemmserve.kernels.cpu import available_isas, floats_as_json
from gemmserve.service.wire import answers
from gemmserve.service.wire import json as wire_json


def written(array):
    return b"".join(answers.encode_array(array))


@pytest.mark.parametrize("isa", available_isas())
def test_floats_read_back_bit_for_bit_through_float64(isa):
    edges = (np.arange(256)[:, None] << 23) + [-1, 0, 1]
    tens = (10.0 ** np.arange(-45, 39)).astype(np.float32).view(np.int32)[:, None] + [-1, 0, 1]
    rounded_twice = [0x15AE43FD, 0x95AE43FD, 0x15AE43FE]
    drawn = np.random.default_rng(0).integers(0, 1 << 32, 5000)
    bits = np.concatenate([edges.ravel(), tens.ravel(), rounded_twice, drawn])
    values = bits.astype(np.uint32).view(np.float32)
    values = values[np.isfinite(values)]
    assert (text := floats_as_json(values, isa)) == written(values)
    assert np.array(json.loads(text), np.float32).tobytes() == values.tobytes()


def test_floats_are_short_and_non_finite_ones_are_strings():
    values = np.float32([[np.nan, -0.0, 0.1], [-np.inf, 11, np.inf]])
    assert written(values) == b'[["NaN",-0.0,0.1],["-Infinity",11.0,"Infinity"]]'
    assert written(values.T) == b'[["NaN","-Infinity"],[-0.0,11.0],[0.1,"Infinity"]]'
    assert written(np.array(-np.inf, np.float32)) == b'"-Infinity"'


@settings(derandomize=True, database=None, deadline=None)
@given(hnp.arrays(np.float32, hnp.array_shapes(min_dims=1, max_dims=4)), st.integers(1, 40))
def test_any_shape_is_written_in_bounded_pieces(array, most):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(answers, "_WRITTEN_AT_ONCE", most)
        pieces = [bytes(piece) for piece in answers.encode_array(array)]
    assert max(piece.count(b",") for piece in pieces) <= most
    read = wire_json.decode_tensor(b"".join(pieces), "a")
    assert_array_equal(np.asarray(read, np.float32), array, strict=True)


@pytest.mark.parametrize("repeats", [1, 3_000_000], ids=["short", "long"])
@pytest.mark.parametrize(
    ("first", "last", "expected"),
    [
        ("1", "9007199254740993", np.int64(2**53 + 1)),
        ("1", "100.0", np.float64(100)),
        ("1", "10000000000000000000", np.float64(1e19)),
        ("true", "false", np.False_),
    ],
)
def test_a_list_is_typed_as_it_is_written(repeats, first, last, expected):
    repeats //= len(first) if repeats > 1 else 1
    text = f"[[{f'{first},' * repeats}{last}]]"
    read = wire_json.decode_tensor(text.encode(), "a")
    assert (read.dtype, read.shape, read[0, -1]) == (expected.dtype, (1, repeats + 1), expected)


@pytest.mark.parametrize("text", [b"[true, 1]", b"[1, true]", b'[true, "NaN"]'])
def test_numbers_and_booleans_do_not_mix(text):
    with pytest.raises(GemmserveError, match="numbers only"):
        wire_json.decode_tensor(text, "a")
