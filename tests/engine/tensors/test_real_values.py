"""Numbers keep their meaning wherever they are read, or are refused."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from gemmserve import Tensor, TensorInfo
from gemmserve.engine.tensors import safetensors
from tests.engine.expected import refused

Q = Tensor(np.int8([[2, 4], [6, 8]]), [0.5, 0.25], [1, 0], axis=1)
REALS = np.float32([[0.5, 1], [2.5, 2]])


def test_a_tensor_made_from_a_quantized_one_has_its_real_values():
    assert Tensor(Q).info == Q.info
    assert_array_equal(Tensor(Q, dtype="float32").data, REALS, strict=True)
    wider = Tensor(Q, dtype="int16")
    assert wider.dtype == np.int16 and (wider.dequantize() == REALS).all()
    with refused("data", "requantize"):
        Tensor(Q, scale=2)


def test_as_the_data_of_a_tensor_object(api):
    assert_array_equal(api.requantize({"data": Q}, output="float32").data, REALS)
    assert_array_equal(api.requantize({"data": Q, "dtype": "float32"}).data, REALS)


@pytest.mark.parametrize("data", [[Q, Q], [[Q]], (REALS, Q), [[[1, 2], [3, 4]], Q]])
def test_a_list_of_quantized_tensors_is_refused(api, data):
    with refused("data", "concat"):
        Tensor(data)
    with refused("input.data", "dequantize"):
        api.requantize(data, output="float32")


def test_a_list_of_tensors_without_scales_is_stacked():
    assert Tensor([Tensor(REALS)] * 3).shape == (3, 2, 2)


def test_numpy_sees_the_stored_integers():
    assert_array_equal(np.asarray(Q), Q.data, strict=True)


def test_a_function_takes_levels_or_a_tensor_of_its_quantization(engine):
    function = engine.configure("requantize", input=Q.info, output="float32")
    for given in (Q, Q.data, Q.data.tolist()):
        assert_array_equal(function.run(input=given).data, REALS)
    for floats in (np.float32(Q.data), np.float32(Q.data).tolist()):
        with refused("input", "requantize"):
            function.run(input=floats)
    with refused("input", "quantization"):
        function.run(input=Tensor(Q.data, 3))
    with refused("input", "quantization"):
        engine.configure("requantize", input=TensorInfo((2, 2))).run(input=Q)


def test_whole_numbers_are_not_rounded_unasked(api):
    ids = [20000001, 20000003]
    with refused("weights", "dtype"):
        api.weights.put("ids", ids)
    with refused("data", "dtype"):
        Tensor(ids)
    api.weights.put("ids", {"dtype": "int32", "data": ids})
    assert api.weights.get("ids").data.tolist() == ids
    assert Tensor([2**30]).data == 2**30


def test_nor_are_they_in_a_request(api):
    assert api.gemm([[2**30]], [[1]]).data == 2**30
    for odd in (20000001, -20000001, 2**53 + 1):
        with refused("a", "dtype"):
            api.gemm([[odd]], [[1]])
    with refused("inputs.1", "dtype"):
        api.concat([[1], [20000001]], axis=0)
    with refused("a.data", "dtype"):
        api.gemm({"data": [[20000001]], "zero_point": 0}, [[1]])
    for asked in ([[20000001.0]], {"dtype": "float32", "data": [[20000001]]}):
        assert api.gemm(asked, [[1]]).data == 20000000


def test_nor_as_the_constant_of_a_function(engine):
    with refused("b", "dtype"):
        engine.configure("gemm", a=TensorInfo((1, 1)), b=[[20000001]])
    sums = TensorInfo((1, 1), "int8")
    function = engine.configure("gemm", a=sums, b=np.int8([[1]]), bias=[20000001])
    assert function.run(a=[[2]]).data == 20000003


def test_booleans_are_bytes_of_0_and_1(api):
    mask = np.array([True, False])
    file = b"".join(safetensors.write({"mask": mask}, {}))
    entry = safetensors.read_header(file, len(file)).entries["mask"]
    api.weights.put("masked", {"mask": entry.view(file)})
    assert_array_equal(api.weights.get("masked/mask").data, np.uint8([1, 0]), strict=True)
    with refused("scale", "number"):
        Tensor(np.int8([1]), scale=True)


def test_a_type_of_safetensors_that_we_lack_is_named():
    header = b'{"w": {"dtype": "F8_E4M3", "shape": [1], "data_offsets": [0, 1]}}'
    file = len(header).to_bytes(8, "little") + header + b"\0"
    with refused("w", "F8_E4M3.*convert", "invalid"):
        safetensors.read_header(file, len(file))
