"""Requests and answers in gzip and deflate."""

import gzip
import io
import json
import tracemalloc
import zlib

import numpy as np
import pytest
import tritonclient.http as triton
from numpy.testing import assert_array_equal
from onnx import parser

from tests.serving import serving

RELU = '<ir_version: 9, opset_import: ["": 13]> g (float[N, 2] x) => (float[N, 2] y) {y = Relu(x)}'
BODY = b'{"a": [[1, 2]], "b": [[3], [4]]}'
INFER = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 2], "data": [-1, 2]}]}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    limits = {"max_request_size": "4MiB", "max_upload_size": "8MiB"}
    with serving(tmp_path_factory.mktemp("store"), threads=1, **limits) as served:
        served.client.models.put("relu", parser.parse_model(RELU).SerializeToString())
        yield served


def send(served, body, coding="gzip", method="POST", path="/gemm"):
    return served.http.request(method, path, content=body, headers={"Content-Encoding": coding})


@pytest.mark.parametrize("rows", [1, 10_000])
@pytest.mark.parametrize(
    ("sent", "asked"), [("gzip", "deflate"), ("deflate", None), (None, "gzip")]
)
def test_tritons_client_compresses_either_way(served, sent, asked, rows):
    x = np.random.default_rng(0).integers(-9, 9, (rows, 2)).astype(np.float32)
    (tensor := triton.InferInput("x", x.shape, "FP32")).set_data_from_numpy(x)
    with triton.InferenceServerClient(served.url.removeprefix("http://")) as client:
        result = client.infer(
            "relu",
            [tensor],
            request_compression_algorithm=sent,
            response_compression_algorithm=asked,
        )
    assert_array_equal(result.as_numpy("y"), np.maximum(x, 0))


@pytest.mark.parametrize(
    ("headers", "coding"),
    [
        ({"Accept-Encoding": "gzip"}, "gzip"),
        ({"Accept-Encoding": "deflate", "X-Forwarded-For": "10.0.0.1"}, "deflate"),
        ({"Accept-Encoding": "gzip, deflate"}, None),
        ({"Accept-Encoding": "gzip", "User-Agent": "Go-http-client/1.1"}, None),
        ({"Accept-Encoding": "gzip", "X-Forwarded-For": "10.0.0.1"}, None),
    ],
)
def test_only_a_deliberate_request_gets_a_compressed_answer(served, headers, coding):
    answer = served.http.post("/v2/models/relu/infer", json=INFER, headers=headers)
    assert answer.headers.get("content-encoding") == coding
    assert answer.json()["outputs"][0]["data"] == [0, 2]
    assert (
        "content-encoding" not in served.http.post("/gemm", content=BODY, headers=headers).headers
    )


def test_joined_files_in_chunks_of_any_size(served):
    joined = gzip.compress(BODY[:9]) + gzip.compress(BODY[9:] + b" " * 3_000_000)
    for body in joined, (joined[at : at + 100] for at in range(0, len(joined), 100)):
        assert send(served, body, "GZIP").json()["output"]["data"] == [[11]]


def test_an_upload_may_be_compressed(served):
    np.save(file := io.BytesIO(), weights := np.arange(1_200_000, dtype=np.float32) % 7)
    assert send(
        served, zlib.compress(file.getvalue(), 1), "deflate", "PUT", "/weights/w"
    ).is_success
    assert_array_equal(served.client.weights.get("w").data, weights)


@pytest.mark.parametrize(
    ("method", "path", "flag"),
    [("POST", "/gemm", "max-request-size"), ("PUT", "/weights/w", "max-upload-size")],
)
def test_a_bomb_is_refused_while_it_inflates(served, method, path, flag):
    bomb = gzip.compress(bytes(1 << 24), 1) * 16
    tracemalloc.start()
    try:
        answer = send(served, bomb, "gzip", method, path)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert answer.status_code == 413 and flag in answer.json()["error"]
    assert peak < 1 << 24


@pytest.mark.parametrize(
    "body", [BODY, b"", gzip.compress(BODY)[:-1], gzip.compress(BODY) + b"more"], ids=range(4)
)
def test_a_damaged_body_is_named(served, body):
    error = json.loads(send(served, body).content)
    assert error["code"] == "unreadable" and "gzip" in error["error"]
