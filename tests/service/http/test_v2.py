"""The Open Inference Protocol, through Triton's own client and by hand."""

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import tritonclient.http as triton
from numpy.testing import assert_array_equal
from onnx import TensorProto, helper, numpy_helper
from tritonclient.utils import InferenceServerException

from gemmserve import GemmserveError
from gemmserve.kernels.cpu import CpuBackend
from tests.engine.faults import ScriptedDevice
from tests.engine.importers.networks import Net
from tests.serving import RATES, serving, wait_until

W = np.float32([[1, -1], [2, -2], [3, 5]])
X = np.float32([[1, 2, 3], [1, 1, -1]])
BYTES = np.uint8([[7], [9]])


@pytest.fixture(scope="module")
def client(server):
    graph = helper.make_graph(
        [
            helper.make_node("MatMul", ["x.0", "w"], ["product"]),
            helper.make_node("Relu", ["product"], ["y"]),
            helper.make_node("Identity", ["bytes"], ["same"]),
        ],
        "two",
        [
            helper.make_tensor_value_info("bytes", TensorProto.UINT8, ["n", 1]),
            helper.make_tensor_value_info("x.0", TensorProto.FLOAT, ["n", 3]),
        ],
        [
            helper.make_tensor_value_info("same", TensorProto.UINT8, ["n", 1]),
            helper.make_tensor_value_info("y", TensorProto.FLOAT, ["n", 2]),
        ],
        [numpy_helper.from_array(W, "w")],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)])
    server.client.models.put("two", model.SerializeToString())
    with triton.InferenceServerClient(server.url.removeprefix("http://")) as client:
        yield client


def inputs(binary=(True, True), x=X):
    tensors = [
        triton.InferInput("bytes", [2, 1], "UINT8"),
        triton.InferInput("x.0", x.shape, "FP32"),
    ]
    for tensor, data, is_binary in zip(tensors, (BYTES, x), binary, strict=True):
        tensor.set_data_from_numpy(data, is_binary)
    return tensors


@pytest.mark.parametrize("version", ["", "1"])
def test_metadata(client, version):
    assert client.is_server_live() and client.is_server_ready()
    assert "binary_tensor_data" in client.get_server_metadata()["extensions"]
    assert {"name": "two", "version": "1", "state": "READY"} in client.get_model_repository_index()
    assert client.is_model_ready("two", version)
    assert not client.is_model_ready("absent", version)
    assert not client.is_model_ready("two", "2")
    metadata = client.get_model_metadata("two", version)
    assert metadata["inputs"][1] == {"name": "x.0", "datatype": "FP32", "shape": [-1, 3]}
    config = client.get_model_config("two", version)
    assert config["max_batch_size"] > 0
    assert config["output"][1] == {"name": "y", "data_type": "TYPE_FP32", "dims": [2]}


@pytest.mark.parametrize("version", ["", "1"])
@pytest.mark.parametrize("binary", [(True, True), (False, True), (True, False), (False, False)])
def test_inference(client, version, binary):
    asked = [triton.InferRequestedOutput(*each) for each in zip(("y", "same"), binary, strict=True)]
    for outputs in (None, asked):
        result = client.infer("two", inputs(binary), version, outputs, request_id="<id>")
        assert_array_equal(result.as_numpy("y"), np.maximum(X @ W, 0), strict=True)
        assert_array_equal(result.as_numpy("same"), BYTES, strict=True)
        assert result.get_response()["id"] == "<id>"


def test_intermediate_tensors_and_statistics(client):
    def counts():
        [statistics] = client.get_inference_statistics("two")["model_stats"]
        return np.array(
            [statistics["inference_count"], statistics["inference_stats"]["success"]["count"]]
        )

    before = counts()
    result = client.infer("two", inputs(), outputs=[triton.InferRequestedOutput("product")])
    assert_array_equal(result.as_numpy("product"), X @ W)
    assert result.as_numpy("y") is None
    assert (counts() - before).tolist() == [2, 1]


@pytest.mark.parametrize("binary", [True, False])
def test_classification(client, binary):
    asked = [triton.InferRequestedOutput("product", binary, class_count=5)]
    classes = client.infer("two", inputs(), outputs=asked).as_numpy("product")
    assert classes.astype(str).tolist() == [["14.0:0", "10.0:1"], ["0.0:0", "-8.0:1"]]
    asked = [triton.InferRequestedOutput("x.0", binary, class_count=1)]
    classes = client.infer("two", inputs(x=X / 10), outputs=asked).as_numpy("x.0")
    assert classes.astype(str).tolist() == [["0.3:2"], ["0.1:0"]]


def test_errors_reach_the_client(client):
    with pytest.raises(InferenceServerException, match=r"the model takes \[-1, 3\]"):
        client.infer("two", inputs(x=np.ones((2, 4), np.float32)))
    with pytest.raises(InferenceServerException, match="no stored models named absent"):
        client.infer("absent", inputs())
    with pytest.raises(InferenceServerException, match="no stored models"):
        client.get_model_metadata("absent")


def test_nan_is_quantized_only_where_the_request_allows_it(server, client):
    graph = helper.make_graph(
        [helper.make_node("QuantizeLinear", ["x", "scale", "zero"], ["y"])],
        "quantize",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, [2])],
        [helper.make_tensor_value_info("y", TensorProto.INT8, [2])],
        [
            numpy_helper.from_array(np.float32(1), "scale"),
            numpy_helper.from_array(np.int8(3), "zero"),
        ],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)])
    server.client.models.put("quantize", model.SerializeToString())
    x, tensor = np.float32([np.nan, 1]), triton.InferInput("x", [2], "FP32")
    tensor.set_data_from_numpy(x)
    with pytest.raises(InferenceServerException, match="holds NaN"):
        client.infer("quantize", [tensor])
    allowed = client.infer("quantize", [tensor], parameters={"allow_nan": True})
    assert allowed.as_numpy("y").tolist() == [-128, 4]
    assert server.client.infer("quantize", {"x": x}, allow_nan=True)["y"].data.tolist() == [-128, 4]
    with pytest.raises(GemmserveError, match="holds NaN"):
        server.client.infer("quantize", {"x": x})


def described(**changes):
    x = {"name": "x.0", "datatype": "FP32", "shape": [1, 3], "data": [[1, 2, 3]], **changes}
    return {"inputs": [x, {"name": "bytes", "datatype": "UINT8", "shape": [1, 1], "data": [7]}]}


def test_plain_json_as_kserve_sends_it(server, client):
    answer = server.http.post("/v2/models/two/infer", json=described(datatype="FP64")).json()
    assert answer["outputs"][1] == {
        "name": "y",
        "datatype": "FP32",
        "shape": [1, 2],
        "data": [14, 10],
    }


def test_a_batch_counts_as_one_execution(server, client, tmp_path):
    device = ScriptedDevice(CpuBackend(threads=1), slots=1, rates=replace(RATES, overhead=0.005))
    with serving(tmp_path, [device]) as served, ThreadPoolExecutor(4) as threads:

        def send():
            return threads.submit(served.http.post, "/v2/models/two/infer", json=described())

        served.client.models.put("two", server.client.models.get("two"))
        assert send().result().is_success
        device.script.gate.clear()
        answers = [send()]
        wait_until(lambda: len(device.script.runs) == 2)
        answers += [send() for _ in range(3)]
        wait_until(lambda: served.client.devices()["devices"][0]["waiting"] == 3)
        device.script.gate.set()
        assert all(answer.result().is_success for answer in answers)
        [counts] = served.http.get("/v2/models/two/stats").json()["model_stats"]
    assert (counts["inference_count"], counts["execution_count"]) == (5, 3)


@pytest.mark.parametrize(
    ("request_", "raw", "status", "field"),
    [
        ([], None, 422, "body"),
        ({}, None, 422, "inputs"),
        ({"inputs": [1]}, None, 422, "inputs.0"),
        (described(name="bytes"), None, 422, "inputs.bytes"),
        (described(datatype="TEXT"), None, 422, "inputs.x.0.datatype"),
        (described(datatype="BYTES"), None, 422, "inputs.x.0.data"),
        (described(datatype="BYTES", data=[*"abc"]), None, 422, "inputs.x.0.datatype"),
        (described(shape=[-1, 3]), None, 422, "inputs.x.0.shape"),
        (described(shape=[2, 3]), None, 422, "inputs.x.0.shape"),
        (described(data=None), None, 422, "inputs.x.0.data"),
        (described(parameters={"shared_memory_region": "a"}), None, 422, "inputs.x.0.parameters"),
        (described(parameters={"binary_data_size": 12}), bytes(11), 400, None),
        (described(parameters={"binary_data_size": 12}), bytes(13), 400, None),
        (
            described(parameters={"binary_data_size": 8}),
            bytes(8),
            422,
            "inputs.x.0.parameters.binary_data_size",
        ),
        (described() | {"outputs": [{"name": "z"}]}, None, 422, "outputs"),
        (described() | {"parameters": {"device": "tpu"}}, None, 422, "device"),
    ],
)
def test_bad_requests(server, client, request_, raw, status, field):
    text = json.dumps(request_).encode()
    headers = {"inference-header-content-length": str(len(text))} if raw else {}
    response = server.http.post(
        "/v2/models/two/infer", content=text + (raw or b""), headers=headers
    )
    assert (response.status_code, response.json()["field"]) == (status, field), response.text


@pytest.mark.parametrize("length", ["-1", "3", "many"])
def test_a_bad_header_length(server, length):
    headers = {"inference-header-content-length": length}
    assert (
        server.http.post("/v2/models/two/infer", content=b"{}", headers=headers).status_code == 400
    )


@pytest.fixture(scope="module")
def unbatched(server):
    net = Net((1, 3))
    net.Relu("x")
    server.client.models.put("unbatched", net.bytes())
    return "/v2/models/unbatched/infer"


def test_a_raw_binary_request_is_the_only_input(server, unbatched):
    headers = {"inference-header-content-length": "0"}
    answer = server.http.post(unbatched, content=X[1].tobytes(), headers=headers)
    raw = answer.content[int(answer.headers["inference-header-content-length"]) :]
    assert np.frombuffer(raw, np.float32).tolist() == [1, 1, 0]


def test_classes_of_an_unbatched_model_are_ranked_over_the_whole_tensor(server, unbatched):
    tensor = {"name": "x", "datatype": "FP32", "shape": [1, 3], "data": [1, 3, 2]}
    name = server.http.get("/v2/models/unbatched").json()["outputs"][0]["name"]
    wanted = {"name": name, "parameters": {"classification": 2}}
    answer = server.http.post(unbatched, json={"inputs": [tensor], "outputs": [wanted]})
    [output] = answer.json()["outputs"]
    assert (output["shape"], output["data"]) == ([2], ["3.0:1", "2.0:2"])
