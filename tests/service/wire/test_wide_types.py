"""A model's int64, bool, uint16 and float16 tensors keep their types in every encoding."""

import io

import numpy as np
import pytest
import tritonclient.http as triton
from numpy.testing import assert_array_equal
from onnx.parser import parse_model
from tritonclient.utils import np_to_triton_dtype

from tests.service.wire.test_encodings import npy

MODEL = """<ir_version: 9, opset_import: ["": 13]>
g (int64[N, 2] ids, bool[N, 2] mask, uint16[N, 2] levels, float16[N, 2] halves)
=> (int64[N, 2] same, bool[N, 2] kept, uint16[N, 2] also, float16[N, 2] doubled) {
    also = Identity(levels)
    doubled = Add(halves, halves)
    same = Identity(ids)
    kept = Identity(mask)
}"""
INPUTS = {"ids": np.int64([[20000001, -3]]), "mask": np.array([[True, False]])}
INPUTS |= {"levels": np.uint16([[65535, 1]]), "halves": np.float16([[0.1, -30000]])}
EXPECTED = {"same": INPUTS["ids"], "kept": INPUTS["mask"], "also": INPUTS["levels"]}
EXPECTED["doubled"] = INPUTS["halves"] * 2


def by_client(server):
    described = server.client.validate("infer", model="wide", inputs=INPUTS)
    results = server.client.infer("wide", INPUTS)
    assert described == {name: tensor.info for name, tensor in results.items()}
    assert all(tensor.dtype == tensor.data.dtype for tensor in results.values())
    return {name: tensor.data for name, tensor in results.items()}


def by_json(server):
    inputs = {name: array.tolist() for name, array in INPUTS.items()}
    outputs = server.http.post("/models/wide/infer", json={"inputs": inputs}).json()["outputs"]
    assert outputs["kept"]["data"][0][0] is True
    return {name: np.array(one["data"], one["dtype"]) for name, one in outputs.items()}


def by_json_objects(server):
    inputs = {name: {"dtype": x.dtype.name, "data": x.tolist()} for name, x in INPUTS.items()}
    outputs = server.http.post("/models/wide/infer", json={"inputs": inputs}).json()["outputs"]
    return {name: np.array(one["data"], one["dtype"]) for name, one in outputs.items()}


def by_form(server):
    files = {f"inputs.{name}": npy(array) for name, array in INPUTS.items()}
    return np.load(io.BytesIO(server.http.post("/models/wide/infer", files=files).content))


def by_triton_text(server, binary=False):
    inputs = [
        triton.InferInput(name, data.shape, np_to_triton_dtype(data.dtype))
        for name, data in INPUTS.items()
    ]
    for tensor in inputs:
        tensor.set_data_from_numpy(INPUTS[tensor.name()], binary)
    outputs = [triton.InferRequestedOutput(name, binary) for name in EXPECTED]
    with triton.InferenceServerClient(server.url.removeprefix("http://")) as client:
        stated = client.get_model_metadata("wide")["inputs"]
        answer = client.infer("wide", inputs, outputs=outputs)
    assert [one["datatype"] for one in stated] == ["INT64", "BOOL", "UINT16", "FP16"]
    return {name: answer.as_numpy(name) for name in EXPECTED}


def by_triton_binary(server):
    return by_triton_text(server, binary=True)


@pytest.mark.parametrize(
    "infer", [by_client, by_json, by_json_objects, by_form, by_triton_text, by_triton_binary]
)
def test_they_come_back_as_they_went(server, infer):
    server.client.models.put("wide", parse_model(MODEL).SerializeToString())
    results = infer(server)
    for name, expected in EXPECTED.items():
        assert_array_equal(results[name], expected, strict=True)
