"""What `Tensor` and `TensorInfo` do on their own."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from gemmserve import GemmserveError, Tensor, TensorInfo


@pytest.mark.parametrize(
    ("tensor", "reals"),
    [
        (Tensor(np.uint8([0, 255]), 0.5, 128), [-64, 63.5]),
        (
            Tensor(np.int8([[-128, 1], [127, 2]]), [1, 4], [127, -128], 0),
            [[-255, -126], [1020, 520]],
        ),
        (Tensor(np.int32([2**31 - 1]), 0.5, -(2**31)), [2**30]),
        (Tensor([1.5]), [1.5]),
    ],
)
def test_dequantizing_gives_what_the_operator_does(engine, tensor, reals):
    assert_array_equal(tensor.dequantize(), np.float32(reals), strict=True)
    assert_array_equal(engine.requantize(tensor, output="float32").data, reals)


def test_raw_integers_have_no_real_values():
    with pytest.raises(GemmserveError, match="scale is missing"):
        Tensor(np.int8([1])).dequantize()


def test_a_long_list_of_scales_is_shown_short():
    shown = repr(TensorInfo((1000,), "int8", np.arange(1, 1001), axis=0))
    assert "1000." in shown and len(shown) < 120
