"""What `Engine.configure` returns."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from gemmserve import GemmserveError, Tensor, TensorInfo
from tests.engine.importers.networks import Net


@pytest.fixture
def function(engine):
    engine.weights.put("configured", Tensor(np.int8([[1, 2], [3, 4]]), 0.5))
    a = TensorInfo((1, 2), "uint8", scale=0.5, zero_point=1)
    return engine.configure("gemm", a=a, b="configured", bias=[2**24 + 1, 0], device="cpu")


def test_it_keeps_its_weights(engine, function):
    engine.weights.delete("configured")
    result = function.run(a=np.uint8([[2, 3]]))
    assert (result.data.tolist(), result.scale) == ([[2**24 + 8, 10]], 0.25)
    assert function.device == "cpu"


@pytest.mark.parametrize(
    "a", [[[2, 3]], np.uint8([[2, 0, 3, 0]])[:, ::2], Tensor(np.uint8([[2, 3]]), 0.5, 1)]
)
def test_it_converts_what_fits(function, a):
    assert function.run(a=a).data[0, 1] == 10


@pytest.mark.parametrize(
    ("inputs", "words"),
    [
        ({}, "a is missing"),
        ({"a": np.uint8([[1], [2]])}, "configured as"),
        ({"a": [[1, 300]]}, "outside uint8"),
        ({"a": Tensor(np.uint8([[2, 3]]), 0.7)}, "another type or quantization"),
        ({"a": np.uint8([[1, 2]]), "b": [[1]]}, "not a known field"),
    ],
)
def test_it_refuses_the_rest(function, inputs, words):
    with pytest.raises(GemmserveError, match=words):
        function.run(**inputs)


def test_lists_of_inputs_and_fixed_arrays(engine):
    fixed = np.float32([7])
    join = engine.configure("concat", inputs=[TensorInfo([1]), TensorInfo([2])], axis=0)
    scale = engine.configure("gemm", a=TensorInfo([1, 1]), b=fixed[None])
    fixed[0] = 0
    assert_array_equal(join.run(inputs=[[1], [2, 3]]).data, [1, 2, 3])
    assert scale.run(a=[[2]]).data == 14


def test_a_models_masks_are_checked_and_keep_their_type(engine):
    net = Net((2,), bool)
    net.Not("x")
    engine.models.put("not", net.bytes(dtype=bool))
    function = engine.configure("infer", model="not", inputs={"x": TensorInfo([2], "uint8")})
    result = function.run(inputs={"x": np.array([True, False])})
    assert_array_equal(result.data, np.array([False, True]), strict=True)
    with pytest.raises(GemmserveError) as caught:
        function.run(inputs={"x": np.uint8([0, 2])})
    assert caught.value.field == "inputs.x"
