"""Metrics, request ids, keys and the checks against other sites' pages."""

import pytest
from prometheus_client.parser import text_string_to_metric_families

from gemmserve import Client, GemmserveError
from tests.serving import serving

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


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"host": "localhost:9"}, 200),
        ({"host": "[::1]:9", "origin": "http://[::1]:9"}, 200),
        ({"host": "pages.example"}, 403),
        ({"host": "localhost.pages.example"}, 403),
        ({"host": "[oops"}, 403),
        ({"origin": "https://pages.example"}, 403),
        ({"origin": "null"}, 403),
        ({"host": "localhost:9", "origin": "http://localhost:10"}, 403),
    ],
)
def test_other_sites_are_refused(server, headers, status):
    assert server.http.post("/gemm", json=REQUEST, headers=headers).status_code == status
    assert server.http.get("/weights", headers=headers).status_code == status


def test_keys_and_their_rights(tmp_path):
    keys = tmp_path / "keys"
    keys.write_text("\ufeff# ours\r\nowner\r\n\r\ncaller RUN\r\nuploader store\r\n")
    with serving(tmp_path / "store", api_key_file=keys) as served:

        def outcomes(key):
            codes = []
            with Client(served.url, api_key=key) as client:
                for call in (
                    lambda: client.weights.put("w", [[1]]),
                    lambda: client.gemm([[1]], "w"),
                ):
                    try:
                        codes.append(call() and "ok")
                    except GemmserveError as error:
                        codes.append(error.code)
            return codes

        assert outcomes("owner") == ["ok", "ok"]
        assert outcomes("caller") == ["forbidden", "ok"]
        assert outcomes("uploader") == ["ok", "forbidden"]
        assert outcomes("own") == outcomes(None) == ["unauthorized", "unauthorized"]
        assert served.http.get("/metrics").headers["www-authenticate"] == "Bearer"
        assert served.http.get("/health/ready", headers={"host": "any.example"}).is_success
