"""The Open Inference Protocol's bodies, apart from its routes."""

import numpy as np
import pytest
from onnx.parser import parse_model

from gemmserve import GemmserveError
from gemmserve.engine.graph.graph import TensorSpec
from gemmserve.service.wire.inference_json import read_raw_request
from gemmserve.service.wire.inference_protocol import best_classes

INT16 = np.dtype(np.int16)


def read_raw(count, shape, batched, names="x"):
    inputs = dict.fromkeys(names, TensorSpec(INT16, shape))
    body = np.arange(count, dtype=INT16).tobytes()
    return read_raw_request(body, inputs, batched).inputs["x"]


@pytest.mark.parametrize(
    ("declared", "batched", "shape"),
    [
        ((2, 3), False, (2, 3)),
        ((-1, 3), False, (2, 3)),
        ((-1, 6), True, (1, 6)),
        ((-1, -1, 2), True, (1, 3, 2)),
    ],
)
def test_a_raw_request_is_one_sample_whose_size_gives_its_shape(declared, batched, shape):
    assert read_raw(6, declared, batched).tolist() == np.arange(6).reshape(shape).tolist()


@pytest.mark.parametrize(
    ("count", "shape", "batched", "names", "field"),
    [
        (6, (-1, 3), True, "x", "inputs.x"),
        (5, (-1, 3), False, "x", "inputs.x"),
        (0, (-1, 3), False, "x", "inputs.x"),
        (6, (-1, -1), False, "x", "Inference-Header-Content-Length"),
        (6, (6,), False, "xy", "Inference-Header-Content-Length"),
    ],
)
def test_a_raw_request_that_needs_a_guess_is_refused(count, shape, batched, names, field):
    with pytest.raises(GemmserveError) as refusal:
        read_raw(count, shape, batched, names)
    assert (refusal.value.code, refusal.value.field) == ("invalid", field)


@pytest.mark.parametrize(
    ("scores", "batched", "shape", "classes"),
    [
        ([[1, 3, 2]], False, [2], ["3.0:1", "2.0:2"]),
        ([[1, 3], [4, 2]], False, [2], ["4.0:2", "3.0:1"]),
        ([[1, 3], [4, 2]], True, [2, 2], ["3.0:1", "1.0:0", "4.0:0", "2.0:1"]),
        ([1, 3], True, [2, 1], ["1.0:0", "3.0:0"]),
    ],
)
def test_classes_are_ranked_within_each_sample(scores, batched, shape, classes):
    best = best_classes(np.float32(scores), 2, batched)
    assert (list(best.shape), best.ravel().tolist()) == (shape, classes)


@pytest.mark.parametrize(
    ("data", "status"),
    [
        ([1, 2, 3, 4], 200),
        ([[1], [2], [3], [4]], 200),
        ([[1, 2, 3, 4]], 422),
        ([[1, 2], [3, 4]], 422),
    ],
)
def test_nested_data_must_have_the_stated_shape(server, data, status):
    text = '<ir_version: 9, opset_import: ["": 13]> g (float[N, M] x) => (float[N, M] y)'
    server.client.models.put("relu", parse_model(text + "{ y = Relu(x) }").SerializeToString())
    x = {"name": "x", "datatype": "FP32", "shape": [4, 1], "data": data}
    answer = server.http.post("/v2/models/relu/infer", json={"inputs": [x]})
    assert answer.status_code == status
    assert status == 200 or answer.json()["field"] == "inputs.x.shape"
