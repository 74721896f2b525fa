import numpy as np
import pytest
from numpy.testing import assert_array_equal

from gemmserve import GemmserveError, Tensor

torch = pytest.importorskip("torch")

A, B = np.float32([[1, 2, 3]]), np.float32([[1, 2], [3, 4], [5, 6]])


@pytest.mark.parametrize(
    "make",
    [
        torch.tensor,
        lambda array: torch.nn.Parameter(torch.tensor(array)),
        lambda array: torch.tensor(array, requires_grad=True) * 1,
        lambda array: torch.tensor(array.T.copy()).T,
        lambda array: torch.tensor(array).bfloat16(),
        lambda array: torch.tensor(array).half(),
        lambda array: torch.tensor(array).double(),
    ],
)
def test_floats_as_they_are(api, make):
    assert_array_equal(api.gemm(make(A), make(B)).data, A @ B, strict=True)


def test_a_state_dict_is_a_group(api):
    layer = torch.nn.Linear(3, 2)
    api.weights.put("layer", dict(layer.named_parameters()))
    y = api.gemm(A, "layer/weight", transpose_b=True, bias="layer/bias")
    torch.testing.assert_close(torch.from_numpy(y.data), layer(torch.tensor(A)))


@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_quantized_tensors_bring_their_scales(api):
    a = torch.quantize_per_tensor(torch.tensor(A), 0.5, 3, torch.quint8)
    scales, zeros = torch.tensor([0.25, 2]), torch.tensor([0, -1])
    b = torch.quantize_per_channel(torch.tensor(B), scales, zeros, 1, torch.qint8)
    assert_array_equal(api.gemm(a, b, output="float32").data, A @ B)
    by_hand = Tensor(b.int_repr(), scales.requires_grad_(), zeros, axis=1)
    assert_array_equal(api.gemm(a, by_hand, output="float32").data, A @ B)
    with pytest.raises(GemmserveError, match="already quantized"):
        Tensor(a, scale=2)
    assert_array_equal(Tensor(b).dequantize(), B)
    assert_array_equal(Tensor(b, dtype="float32").data, B)
    with pytest.raises(GemmserveError, match="dequantize"):
        api.gemm([a, a], b)


def test_a_tensor_elsewhere_names_the_cure(api):
    with pytest.raises(GemmserveError, match=r"meta.*\.cpu"):
        api.gemm(torch.ones(1, 3, device="meta"), B)


def test_types_as_they_are(api):
    a = Tensor([[2]], 0.5, dtype=torch.int8)
    assert api.gemm(a, a, output=torch.float32).data == 1
    y = api.gemm(a, a, output={"dtype": torch.uint8, "scale": 0.125})
    assert_array_equal(y.data, np.uint8([[8]]), strict=True)


def test_a_list_of_parameters_is_not_called_ragged(engine):
    with pytest.raises(GemmserveError, match=r"torch\.stack"):
        engine.gemm([torch.ones(3, requires_grad=True)] * 2, torch.ones(3, 1))


def test_subnormals_survive_while_pytorch_flushes_them():
    doubles = np.array([1e-40, -3e-45, 1e-50, -0.0, 2.0**-126 * (1 - 2.0**-30), 1.5, np.nan])
    expected = doubles.astype(np.float32).tobytes()
    try:
        torch.set_flush_denormal(True)
        got = Tensor(doubles).data.tobytes()
    finally:
        torch.set_flush_denormal(False)
    assert got == expected
