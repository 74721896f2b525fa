"""What the server tells of its work: metrics, headers, the access log and health."""

import errno
import os
import tempfile

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.engine.importers.networks import Net
from tests.serving import serving, wait_until

REQUEST = {"a": [[1, 2]], "b": [[3], [4]]}


def test_metrics(tmp_path):
    with serving(tmp_path) as served:
        for request in (REQUEST, REQUEST, {"a": "secret-name"}):
            served.http.post("/gemm", json=request)
        served.http.get("/secret-path")
        text = served.http.get("/metrics").text
    values = {
        (sample.name.removeprefix("gemmserve_"), *sorted(sample.labels.values())): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }
    expected = {
        ("requests_total", "200", "cpu", "gemm"): 2,
        ("requests_total", "404", "gemm", "none"): 1,
        ("request_seconds_count", "gemm", "run"): 2,
        ("operations_total", "cpu"): 8,
        ("queue_depth", "cpu"): 0,
        ("device_up", "cpu"): 1,
        ("pool_lookups_total", "hit"): 1,
        ("pool_lookups_total", "miss"): 1,
        ("pool_evictions_total",): 0,
    }
    assert {key: values.get(key) for key in expected} == expected
    assert values["pool_bytes", "cpu"] > 0
    assert "secret" not in text


def test_request_ids(server):
    ids = [
        server.http.get("/health", headers=headers).headers["x-request-id"]
        for headers in ({}, {}, {"x-request-id": "ours-1"}, {"x-request-id": "<b> x"})
    ]
    assert (len(set(ids)), ids[2]) == (4, "ours-1")
    assert "<" not in ids[3]


def test_an_answer_names_the_digests_that_ran(server):
    net = Net((1, 2))
    net.Relu("x")
    model = server.client.models.put("named", net.bytes())
    weights = server.client.weights.put("named", REQUEST["b"])
    tensor = {"name": "x", "datatype": "FP32", "shape": [1, 2], "data": [1, 2]}
    for path, body, digest in (
        ("/models/named/infer", {"inputs": {"x": [[1, 2]]}}, model),
        ("/v2/models/named/infer", {"inputs": [tensor]}, model),
        ("/gemm", REQUEST | {"b": "named"}, weights),
        ("/gemm", REQUEST, None),
    ):
        answer = server.http.post(path, json=body)
        assert (answer.status_code, answer.headers.get("gemmserve-digest")) == (200, digest)


def test_the_access_log_has_the_digest_and_an_errors_code(tmp_path, caplog):
    with caplog.at_level("INFO", "gemmserve"), serving(tmp_path, access_log=True) as served:
        digest = served.client.weights.put("w", REQUEST["b"])
        for name in ("w", "absent"):
            served.http.post("/gemm", json=REQUEST | {"b": name})
    lines = [(one.status, one.code, one.digest) for one in caplog.records if one.msg == "request"]
    assert lines[1:] == [(200, None, digest), (404, "not_found", None)]


@pytest.mark.parametrize(
    ("method", "path", "allowed"),
    [
        ("GET", "/v2/models/m/infer", "POST"),
        ("POST", "/v2/models/m/versions/1/config", "GET"),
        ("GET", "/v2/repository/index", "POST"),
        ("PUT", "/v2/health/live", "GET, HEAD"),
    ],
)
def test_a_wrong_method_is_refused_and_counted(server, method, path, allowed):
    def counted():
        labels = {"operator": "other", "device": "none", "code": "405"}
        registry = server.app.pipeline.metrics.registry
        return registry.get_sample_value("gemmserve_requests_total", labels) or 0

    before, answer = counted(), server.http.request(method, path)
    assert (answer.status_code, answer.headers["allow"], counted()) == (405, allowed, before + 1)


def test_every_accept_line_counts(server):
    lines = [("accept", "application/x-npy"), ("accept", "text/csv")]
    answer = server.http.post("/gemm", json=REQUEST, headers=lines)
    assert (answer.headers["content-type"], answer.headers["vary"]) == (lines[0][1], "Accept")


def test_health_tells_of_a_store_that_takes_no_uploads(tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.EROFS, "Read-only file system")

    with serving(tmp_path, threads=1) as served:
        assert served.http.get("/health").json()["store"] == "up"
        monkeypatch.setattr(os, "fsync", refuse)
        monkeypatch.setattr(tempfile, "TemporaryFile", refuse)
        assert not served.http.put("/weights/w", json=[[1]]).is_success
        wait_until(lambda: served.http.get("/health").json()["store"] == "read_only", 10)
        assert served.http.get("/health").json()["status"] == "degraded"
        assert "gemmserve_store_writable 0.0" in served.http.get("/metrics").text
        assert served.http.get("/health/ready").is_success
