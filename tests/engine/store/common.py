"""What the tests of the store share."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from gemmserve import GemmserveError, Tensor
from gemmserve.kernels.cpu import CpuBackend
from tests.serving import BorrowedDevice, engine_with

CPU = CpuBackend(threads=1)
NEVER, SOON = 3600, 0.05  # seconds between refreshes
W = Tensor(np.int8([[1, 2], [3, 4]]), [0.5, 0.25], [0, 1], axis=1)
GROUP = {"layer/1.weight": W, "bias": Tensor(np.int32([5, 6])), "data": Tensor(np.float32(7))}


def open_store(store="s3://bucket", refresh=NEVER, **settings):
    return engine_with(BorrowedDevice(CPU), store=store, store_refresh=refresh, **settings)


def assert_same(got, expected):
    assert got.info == expected.info
    assert_array_equal(got.data, expected.data, strict=True)


def code_of(call, *arguments, **keywords):
    with pytest.raises(GemmserveError) as caught:
        call(*arguments, **keywords)
    return caught.value.code


def value(api, name):
    """What a 1 × 1 matrix holds, or the code of the error."""
    try:
        return api.gemm([[1]], name).data.item()
    except GemmserveError as error:
        return error.code
