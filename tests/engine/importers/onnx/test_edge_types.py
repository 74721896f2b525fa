"""int64, bool, uint16 and floats of 16 bits, which devices hold as other types."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from onnx import TensorProto, helper

from gemmserve import GemmserveError, TensorInfo
from tests.engine.importers.networks import Net, onnx_runtime, refusal, run

IDS = np.int64([[5, 0, -(2**31)], [256, 2**31 - 1, 0]])
MASK = np.array([[True, False, True], [False, False, True]])


def masked():
    net = Net(("batch", 3), np.int64)
    mask = net.Not(net.input("mask", ("batch", 3), bool))
    net.Concat(
        net.Pad("x", [0, 1, 0, -1], np.int64(9)), net.Cast(mask, to=TensorProto.INT64), axis=1
    )
    return net.bytes(dtype=np.int64)


def test_they_go_in_and_come_out_in_their_own_types(api):
    api.models.put("model", masked())
    info = api.models.describe("model")
    types = [spec.dtype for spec in (*info.inputs.values(), *info.outputs.values())]
    assert types == [np.int64, bool, np.int64] and info.batched
    [expected] = onnx_runtime(masked(), {"x": IDS, "mask": MASK})
    for inputs in ({"x": IDS, "mask": MASK}, {"x": IDS.tolist(), "mask": MASK.tolist()}):
        results = api.infer("model", inputs, outputs=["y", "not0"])
        assert_array_equal(results["y"].data, expected, strict=True)
        assert_array_equal(results["not0"].data, ~MASK, strict=True)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("x", IDS + 1),
        ("x", (IDS - 1).tolist()),
        ("x", IDS.astype(np.float32)),
        ("mask", MASK.astype(np.uint8) * 2),
        ("mask", (MASK * 2).tolist()),
    ],
)
def test_values_that_do_not_fit_are_refused(api, name, value):
    api.models.put("model", masked())
    with pytest.raises(GemmserveError) as caught:
        api.infer("model", {"x": IDS, "mask": MASK, name: value})
    assert caught.value.code == "invalid" and caught.value.field.startswith(f"inputs.{name}")


def test_a_configured_model_and_every_batch_size_keep_the_types(engine):
    engine.models.put("model", masked())
    [expected] = onnx_runtime(masked(), {"x": IDS, "mask": MASK})
    for copies in range(1, 7):
        inputs = {"x": np.tile(IDS, (copies, 1)), "mask": np.tile(MASK, (copies, 1))}
        result = engine.infer("model", inputs)["y"]
        assert_array_equal(result.data, np.tile(expected, (copies, 1)), strict=True)
        assert result.dtype == np.int64
    described = {"x": TensorInfo(IDS.shape, "int64"), "mask": TensorInfo(MASK.shape, "bool")}
    function = engine.configure("infer", model="model", inputs=described)
    assert_array_equal(function.run(inputs={"x": IDS, "mask": MASK}).data, expected, strict=True)
    with pytest.raises(GemmserveError, match="bool") as caught:
        function.run(inputs={"x": IDS, "mask": MASK.astype(np.uint8) * 2})
    assert caught.value.field == "inputs.mask"


def test_the_open_inference_protocol_names_them(server):
    server.client.models.put("model", masked())
    inputs = server.http.get("/v2/models/model").json()["inputs"]
    assert [one["datatype"] for one in inputs] == ["INT64", "BOOL"]
    for one, array in zip(inputs, (IDS, MASK), strict=True):
        one.update(shape=array.shape, data=array.ravel().tolist())
    request = {"inputs": inputs, "outputs": [{"name": "not0"}]}
    [output] = server.http.post("/v2/models/model/infer", json=request).json()["outputs"]
    assert (output["datatype"], output["data"]) == ("BOOL", (~MASK).ravel().tolist())


@pytest.mark.parametrize("source", [np.int64, np.int32, np.int16, np.int8, np.uint8, bool])
@pytest.mark.parametrize("target", ["FLOAT", "INT32", "INT64", "BOOL"])
def test_casts(each_engine, source, target):
    net, x = Net(("batch", 3), source), IDS.astype(source)
    net.Cast("x", to=getattr(TensorProto, target))
    dtype = np.float32 if target == "FLOAT" else np.dtype(target.lower())
    assert_array_equal(run(each_engine, net.bytes(dtype=dtype), x), x.astype(dtype), strict=True)


def test_shapes_and_their_masks_can_be_computed_and_asked_for(engine):
    net = Net(("batch", 3))
    shape = net.Shape("x")
    chosen = net.Where(mask := net.Equal(shape, [2, 1]), [-1, -1], shape)
    net.Reshape("x", chosen)
    engine.models.put("model", net.bytes())
    results = engine.infer("model", {"x": net.normal(2, 3)}, outputs=[mask, chosen])
    assert_array_equal(results[mask].data, np.array([True, False]), strict=True)
    assert_array_equal(results[chosen].data, np.int64([-1, 3]), strict=True)


@pytest.mark.parametrize(
    "build",
    [
        lambda net: net.Concat("x", [2**31], axis=0),
        lambda net: net.Pad("x", [1, 1], np.int64(2**40)),
        lambda net: net.Add("x", [2**31]),
    ],
)
def test_a_model_whose_numbers_could_pass_int32_is_refused(engine, build):
    build(net := Net((3,), np.int64))
    assert "int64" in refusal(engine, net, "unsupported")


@pytest.mark.parametrize("value", [-1, 65536])
def test_uint16_must_fit(api, value):
    net = Net(("batch", 2), np.uint16, opset=21)
    net.DequantizeLinear("x", np.float32(0.5), np.uint16(40000))
    assert run(api, net.bytes(), [[0, 65535]]).tolist() == [[-20000, 12767.5]]
    with pytest.raises(GemmserveError, match="uint16") as caught:
        run(api, net.bytes(), [[0, value]])
    assert caught.value.field == "inputs.x"


@pytest.mark.parametrize("kind", ["FLOAT16", "BFLOAT16"])
def test_floats_of_16_bits_are_computed_in_float32(api, kind):
    dtype = helper.tensor_dtype_to_np_dtype(getattr(TensorProto, kind))
    net, x = Net(("batch", 3), dtype), np.array([[1, 0.3, 16384]], dtype)
    large = np.array(60000, dtype)  # a sum with it would round in 16 bits, or overflow
    net.Mul(net.Sub(net.Add("x", large), large), np.array(4, dtype))
    expected = (x.astype(np.float32) + np.float32(large) - np.float32(large)) * 4
    with np.errstate(over="ignore"):
        expected = expected.astype(np.float16 if kind == "FLOAT16" else np.float32)
    assert_array_equal(run(api, net.bytes(dtype=dtype), x), expected, strict=True)
    assert api.models.describe("model").outputs["y"].dtype == expected.dtype


def test_operators_give_no_uint16(engine):
    with pytest.raises(GemmserveError, match="int16") as caught:
        engine.requantize(np.float32([1]), output={"dtype": "uint16", "scale": 1})
    assert caught.value.field == "output.dtype"
