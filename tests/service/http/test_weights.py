"""The /weights routes, as curl uses them."""

import io
import json

import numpy as np
import pytest
import safetensors.numpy
from numpy.testing import assert_array_equal

from tests.service.wire.test_encodings import npy
from tests.serving import serving

W = np.int8([[1, 2], [3, 4]])


def test_an_npy_file_with_its_quantization_in_the_query(server):
    url = "/weights/query?scale=[0.5,0.25]&zero_point=1&axis=1"
    stored = server.http.put(url, content=npy(np.asfortranarray(W))).json()
    described = {"dtype": "int8", "shape": [2, 2], "scale": [0.5, 0.25], "zero_point": 1, "axis": 1}
    assert stored == {"name": "query", "digest": stored["digest"], **described}
    assert server.http.get("/weights/query").json() == stored
    as_json = server.http.put("/weights/json", json={**described, "data": W.tolist()}).json()
    assert as_json["digest"] == stored["digest"]
    assert {"name": "query"} in server.http.get("/weights").json()["weights"]
    download = server.http.get("/weights/query", headers={"accept": "application/x-npy"})
    assert_array_equal(np.load(io.BytesIO(download.content)), W, strict=True)
    assert json.loads(download.headers["gemmserve-output"])["scale"] == [0.5, 0.25]


def test_a_query_as_people_type_it(server):
    assert server.http.put("/weights/typed?scale=2.5e+00", content=npy(W)).json()["scale"] == 2.5
    body = {"dtype": "int8", "data": W.tolist(), "scale": [1, 2]}
    assert server.http.put("/weights/typed?axis=1", json=body).json()["axis"] == 1


def test_a_safetensors_file_is_a_group(server):
    metadata = {"format": "pt", "quantization": json.dumps({"fc.w": {"scale": 0.5}})}
    file = safetensors.numpy.save({"fc.w": W, "fc.b": np.int64([1, 2])}, metadata)
    stored = server.http.put("/weights/file", content=file).json()
    assert stored["members"]["fc.b"] == {"dtype": "int32", "shape": [2]}
    assert server.http.get("/weights/file/fc.w").json()["scale"] == 0.5
    download = server.http.get("/weights/file", headers={"accept": "application/x-safetensors"})
    assert_array_equal(safetensors.numpy.load(download.content)["fc.w"], W)
    assert (
        server.http.put("/weights/copy", content=download.content).json()["digest"]
        == stored["digest"]
    )


def test_quantizing_on_upload(server):
    stored = server.http.put(
        "/weights/rows?quantize=int8&axis=0", json=[[127, 0], [0, -254]]
    ).json()
    assert (stored["dtype"], stored["scale"], stored["axis"]) == ("int8", [1, 2], 0)


def test_large_and_chunked_uploads(server):
    array = np.arange(3_000_000, dtype=np.float32).reshape(3000, 1000)
    file = npy(array)
    chunks = (file[start : start + 100_000] for start in range(0, len(file), 100_000))
    digests = {
        server.http.put("/weights/large", content=c).json()["digest"] for c in (file, chunks)
    }
    assert len(digests) == 1
    assert_array_equal(server.client.weights.get("large").data, array)


@pytest.mark.parametrize(
    ("query", "request_", "status"),
    [
        ("", {"content": b""}, 400),
        ("", {"content": npy(W)[:-1]}, 400),
        ("", {"content": b"1,2\n3,4"}, 400),
        ("", {"content": b"[1]", "headers": {"content-type": "application/x-npy"}}, 400),
        ("", {"content": b"PK\x03\x04"}, 415),
        ("", {"files": {"file": npy(W)}}, 415),
        ("", {"json": "another"}, 422),
        ("", {"json": {"shape": [2]}}, 422),
        ("", {"content": safetensors.numpy.save({"w": W}, {"quantization": "[1]"})}, 422),
        ("", {"content": safetensors.numpy.save({"w": W}, {"quantization": '{"v": {}}'})}, 422),
        ("", {"content": safetensors.numpy.save({})}, 422),
        ("?scale=1", {"content": safetensors.numpy.save({"w": W})}, 422),
        ("?scale=nan", {"content": npy(W)}, 422),
        ("?scael=1", {"content": npy(W)}, 422),
        ("?scale=1&scale=2", {"content": npy(W)}, 422),
        ("?scale=[1,2]", {"content": npy(W)}, 422),
        ("?scale=1", {"json": {"dtype": "int8", "data": [1], "scale": 2}}, 422),
        ("?axis=0", {"json": [[1], [2]]}, 422),
        ("?quantize=int4", {"json": [[1]]}, 422),
        ("?quantize=int8", {"content": npy(W)}, 422),
        ("?quantize=int8&axis=2", {"json": [[1]]}, 422),
        ("?quantize=int8", {"json": [["NaN"]]}, 422),
    ],
)
def test_a_bad_upload_leaves_the_stored_weights_alone(server, query, request_, status):
    digest = server.client.weights.put("kept", W)
    response = server.http.put(f"/weights/kept{query}", **request_)
    assert response.status_code == status, response.text
    assert response.json().keys() == {"error", "code", "field"}
    assert server.client.weights.describe("kept").digest == digest


def test_statuses(server):
    server.client.weights.put("pinned", W)
    pinned = {"a": [[1, 1]], "b": "pinned@sha256:" + "0" * 64}
    assert server.http.post("/gemm", json=pinned).status_code == 409
    assert server.http.get("/weights/absent").status_code == 404
    assert server.http.delete("/weights/absent").status_code == 404
    for name in ("..%2Fup", "a%2Fb", "%00", "a b"):
        assert server.http.put(f"/weights/{name}", json=[1]).status_code == 422


@pytest.mark.parametrize("method", ["PUT", "DELETE"])
@pytest.mark.parametrize(("part", "words"), [("/w", "a member"), ("@sha256:00", "a digest")])
def test_only_a_whole_name_can_be_changed(server, method, part, words):
    digest = server.client.weights.put("whole", {"w": W})
    refusal = server.http.request(method, f"/weights/whole{part}", json=[1])
    assert refusal.status_code == 422
    assert words in refusal.text and "such as whole," in refusal.text
    assert server.client.weights.describe("whole").digest == digest


def test_a_new_server_has_the_old_weights(tmp_path):
    with serving(tmp_path) as served:
        served.client.weights.put("w", W)
    with serving(tmp_path) as served:
        assert served.client.gemm(np.uint8([[1, 1]]), "w").data.tolist() == [[4, 6]]


def test_many_scales_are_described_in_short(server):
    rows = np.arange(1, 5001, dtype=np.float32)[:, None] * 127
    short = {"count": 5000, "min": 1, "max": 5000}
    stored = server.http.put("/weights/rows?quantize=int8&axis=0", content=npy(rows))
    described = server.http.get("/weights/rows")
    assert stored.json()["scale"] == described.json()["scale"] == short
    assert len(described.content) < 300
    assert server.http.get("/weights/rows?scales=all").json()["scale"] == [*range(1, 5001)]
    assert server.client.weights.describe("rows").contents.scale[-1] == 5000
    server.client.weights.put("group", {"rows": rows}, quantize="int8", axis=0)
    assert server.http.get("/weights/group").json()["members"]["rows"]["scale"] == short
