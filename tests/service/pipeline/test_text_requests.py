"""Text requests under limits, keys, overload and replicas, and what is reported of them."""

import json
import logging
import threading
from dataclasses import replace

import pytest
from numpy.testing import assert_array_equal

from gemmserve import GemmserveError
from gemmserve.engine.text.requests import MOST_TEXTS
from gemmserve.engine.text.tokens import Tokenizer
from gemmserve.kernels.cpu import CpuBackend
from gemmserve.service.logs import JsonFormatter
from gemmserve.service.pipeline.threads import THREADS, Work
from tests.engine.faults import ScriptedDevice
from tests.service.text_serving import LONG, TEXTS, copy_models
from tests.serving import RATES, connect, serving, status, wait_until

# The path, its body for a list of texts, and the field that holds those.
ROUTES = [
    ("/v1/embeddings", lambda texts: {"input": texts}, "input"),
    ("/", lambda texts: {"inputs": texts}, "inputs"),
    ("/embed", lambda texts: {"inputs": texts}, "inputs"),
    ("/v1/rerank", lambda texts: {"query": "a", "documents": texts}, "documents"),
    ("/v2/rerank", lambda texts: {"query": "a", "documents": texts}, "documents"),
    ("/rerank", lambda texts: {"query": "a", "texts": texts}, "texts"),
    ("/predict", lambda texts: {"inputs": [[text] for text in texts]}, "inputs"),
    ("/tokenize?model=embedder", lambda texts: {"inputs": texts}, "inputs"),
    (
        "/similarity",
        lambda texts: {"inputs": {"source_sentence": "a", "sentences": texts}},
        "inputs.sentences",
    ),
]


def refusal(answer):
    error = answer.json()["error"]
    fields = error if isinstance(error, dict) else answer.json()
    return answer.status_code, fields["code"], fields.get("param", fields.get("field"))


def send(served, texts):
    body = json.dumps({"inputs": texts}).encode()
    return connect(served, f"POST /embed HTTP/1.1\r\nContent-Length: {len(body)}", body)


@pytest.mark.parametrize(("path", "body", "field"), ROUTES, ids=[route[0] for route in ROUTES])
def test_each_route_names_what_it_refuses(texts_server, path, body, field):
    def ask(texts):
        return texts_server.http.post(path, content=json.dumps(body(texts)))

    assert ask(["", "😀", "a\0b", "שלום"]).is_success
    assert refusal(ask(["a", "b\ud83d"])) == (422, "invalid", f"{field}.1")
    assert refusal(ask(["a", None])) == (422, "invalid", f"{field}.1")
    assert refusal(ask([])) == (422, "invalid", field)
    assert refusal(ask(["a"] * (MOST_TEXTS + 1))) == (413, "too_large", field)
    assert "/tokenize" in path or refusal(ask(["a", LONG])) == (413, "too_large", f"{field}.1")


def test_a_huge_request_is_not_tokenized_first(texts_server, monkeypatch):
    monkeypatch.setattr(Tokenizer, "_encodings", None)  # so that reaching it is a 500
    post = texts_server.http.post
    fields = {"input": "a " * 15_000_000, "truncate": True}
    assert refusal(post("/v1/embeddings", json=fields)) == (413, "too_large", "input.0")
    empty_lists = b'{"input": [%b[]]}' % (b"[]," * 1_000_000)
    assert refusal(post("/v1/embeddings", content=empty_lists)) == (413, "too_large", None)


def test_bodies_and_urls_that_cannot_be_read(texts_server):
    post = texts_server.http.post
    for body in b"", b'{"inputs": "a', b'{"inputs": "\xe9"}', b"[" * 100_000:
        assert refusal(post("/embed", content=body)) == (400, "unreadable", None)
    fields = {"inputs": "a", "model": "embedder"}
    assert refusal(post("/embed?truncate=true", json=fields)) == (422, "unknown_field", "truncate")
    assert refusal(post("/embed?model=other", json=fields)) == (422, "invalid", "model")


def test_every_route_needs_a_key(local, tmp_path):
    (keys := tmp_path / "keys").write_text("runner run\nkeeper store")
    with serving(tmp_path / "store", api_key_file=keys) as served:
        copy_models(local, served.core)
        for path, body, _ in ROUTES:
            answers = [
                served.http.post(path, json=body(["a"]), headers={"Authorization": f"Bearer {key}"})
                for key in ("wrong", "keeper", "runner")
            ]
            assert [answer.status_code for answer in answers] == [401, 403, 200], path
        for path in "/info", "/v1/models", "/v1/models/embedder":
            assert refusal(served.http.get(path)) == (401, "unauthorized", None)


def test_metrics_count_tokens_by_model_and_the_log_holds_no_text(local, tmp_path, caplog):
    caplog.set_level(logging.INFO, "gemmserve")
    with serving(tmp_path, access_log=True) as served:
        copy_models(local, served.client, "embedder")
        for fields in (
            {},
            {},
            {"model": "secret"},
            {"input": "secret " * 99},
            {"input": "secret\ud800"},
        ):
            served.http.post("/v1/embeddings", content=json.dumps({"input": "a secret"} | fields))
        read, metrics = (
            served.app.pipeline.metrics.registry.get_sample_value,
            served.http.get("/metrics").text,
        )
        labels = {"operator": "embed", "model": "embedder"}
        assert read("gemmserve_tokens_total", {"model": "embedder"}) == 2 * 9
        assert read("gemmserve_requests_total", labels | {"device": "cpu", "code": "200"}) == 2
        assert read("gemmserve_requests_total", labels | {"device": "none", "code": "413"}) == 1
        assert read("gemmserve_request_seconds_count", labels | {"stage": "run"}) == 2
        wait_until(lambda: served.app.pipeline.budget.reserved == 0)
    log = "".join(map(JsonFormatter().format, caplog.records))
    assert log.count("/v1/embeddings") == 5 and "secret" not in log + metrics


@pytest.fixture
def held(local, tmp_path):
    """A server whose device runs only while its gate is set."""
    device = ScriptedDevice(CpuBackend(threads=1), slots=1, rates=replace(RATES, overhead=0.005))
    with serving(tmp_path, [device], max_queue=3) as served:
        copy_models(local, served.client, "embedder")
        device.script.gate.clear()
        yield served, device.script
        device.script.gate.set()


def test_waiting_requests_share_a_run_and_unwanted_ones_are_dropped(held):
    served, script = held
    queue, running = served.core.manager.queues[0], send(served, "a")
    wait_until(lambda: script.runs)
    gone, *waiting = (send(served, text) for text in ("a a a a a", "a cat", "a cat sat"))
    wait_until(lambda: len(queue) == 3)
    refused = served.http.post("/v1/embeddings", json={"input": "a"})
    assert (refusal(refused), refused.headers["retry-after"]) == ((503, "overloaded", None), "1")
    gone.close()
    wait_until(lambda: len(queue) == 2)
    late = served.http.post("/embed", json={"inputs": "a"}, headers={"Gemmserve-Deadline": "0.05"})
    assert refusal(late) == (504, "deadline", None)
    script.gate.set()
    assert [status(connection) for connection in (running, *waiting)] == [200] * 3
    assert script.runs == [(3,), (4 + 5,)]


def test_a_shutdown_finishes_the_slices_and_the_waiting_texts(held):
    served, script = held
    sliced = send(served, ["a cat " * 60] * 140)  # over the device's budget of tokens
    wait_until(lambda: script.runs)
    waiting = send(served, "a")
    wait_until(lambda: len(served.core.manager.queues[0].accepted()) == 2)
    served.server.should_exit = True
    wait_until(lambda: not served.server.servers[0].is_serving())
    script.gate.set()
    assert (status(sliced), status(waiting)) == (200, 200)
    assert len(script.runs) > 2 and sum(tokens for (tokens,) in script.runs) == 140 * 122 + 3


def test_a_query_does_not_wait_for_long_texts_to_be_tokenized(texts_server, monkeypatch):
    encode, gate, stuck = Tokenizer.encode, threading.Event(), []

    def slow(tokenizer, texts, *arguments, **options):
        if len(texts) > 1:
            stuck.append(texts)
            assert gate.wait(30)
        return encode(tokenizer, texts, *arguments, **options)

    monkeypatch.setattr(Tokenizer, "encode", slow)
    assert status(send(texts_server, "a")) == 200  # which loads it
    long = [send(texts_server, ["a"] * 1000) for _ in range(THREADS[Work.TEXTS] + 1)]
    wait_until(lambda: len(stuck) == THREADS[Work.TEXTS])
    assert status(send(texts_server, "a")) == 200
    gate.set()
    assert {status(connection) for connection in long} == {200}


def test_a_query_does_not_wait_for_another_model_to_be_loaded(local, tmp_path, monkeypatch):
    load, gate, stuck = Tokenizer.__init__, threading.Event(), []

    def slow(*arguments):
        stuck.append(gate)
        assert gate.wait(30)
        load(*arguments)

    with serving(tmp_path) as served:
        copy_models(local, served.core)
        assert status(send(served, "a")) == 200
        monkeypatch.setattr(Tokenizer, "__init__", slow)
        body = b'{"query": "a", "texts": ["a"]}'
        head = f"POST /rerank HTTP/1.1\r\nContent-Length: {len(body)}"
        first = [connect(served, head, body) for _ in range(3)]
        wait_until(lambda: stuck)
        assert [status(send(served, text)) for text in ("a", ["a"] * 100)] == [200, 200]
        gate.set()
        assert {status(connection) for connection in first} == {200}


def test_replicas_share_a_model_and_outlast_their_store(local, shared):
    with (
        serving(shared.location, store_refresh=0.05) as first,
        serving(shared.location, store_refresh=0.05) as second,
    ):
        copy_models(local, first.client, "embedder")
        expected = local.embed(None, TEXTS)
        assert_array_equal(second.client.embed(None, TEXTS), expected)
        with shared.outage():
            wait_until(lambda: second.core.store.problem)
            assert_array_equal(second.client.embed(None, TEXTS), expected)
        wait_until(lambda: not first.core.store.problem and not second.core.store.problem)
        first.client.models.delete("embedder")
        for body in {"inputs": "a"}, {"inputs": "a", "model": "embedder"}:
            wait_until(lambda body=body: second.http.post("/embed", json=body).status_code == 404)
        with pytest.raises(GemmserveError, match="gemmserve push"):
            second.client.embed("embedder", "a")
