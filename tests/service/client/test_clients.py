"""`Client` and `AsyncClient`, which must behave alike."""

import asyncio
import gc
import inspect
import logging
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace

import httpx2
import numpy as np
import pytest
import trustme
from numpy.testing import assert_array_equal
from onnx import parser

from gemmserve import AsyncClient, Client, GemmserveError, Tensor, TensorInfo
from gemmserve.kernels.cpu import CpuBackend
from gemmserve.service.client import retries
from gemmserve.service.client.endpoint import Answer, Endpoint
from tests.engine.faults import ScriptedDevice
from tests.serving import RATES, serving, wait_until

RELU = parser.parse_model(
    '<ir_version: 9, opset_import: ["": 13]> g (float[N, 2] x) => (float[N, 2] y) { y = Relu(x) }'
).SerializeToString()


class Awaiting:
    """Lets a test call an `AsyncClient` as it would a `Client`."""

    def __init__(self, target, runner):
        self._target, self._runner = target, runner

    def __getattr__(self, name):
        member = getattr(self._target, name)
        if not callable(member):
            return Awaiting(member, self._runner)
        return lambda *args, **fields: self._runner.run(member(*args, **fields))


@pytest.fixture(params=[Client, AsyncClient])
def connect(request):
    with asyncio.Runner() as runner:
        made = []

        def connect(url, **options):
            client = request.param(url, **options)
            made.append(client if request.param is Client else Awaiting(client, runner))
            return made[-1]

        yield connect
        for client in made:
            client.close()


def written(status, body, headers=b""):
    return b"HTTP/1.1 %d X\r\n%sContent-Length: %d\r\n\r\n%s" % (status, headers, len(body), body)


def refusal(status, code, headers=b""):
    return status, b'{"error": "no", "code": "%s", "field": null}' % code.encode(), headers


@contextmanager
def scripted(*connections, heard=None):
    """A server that gives each connection's requests these answers. None hangs up instead."""
    heard = [] if heard is None else heard

    def serve():
        for answers in connections:
            with suppress(OSError), listener.accept()[0] as connection:
                for answer in answers:
                    heard.append(connection.recv(4096))
                    if answer is not None:
                        connection.sendall(answer if type(answer) is bytes else written(*answer))

    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(30)
        thread = threading.Thread(target=serve, daemon=True)
        thread.start()
        yield f"127.0.0.1:{listener.getsockname()[1]}"
        listener.shutdown(socket.SHUT_RDWR)
        thread.join()


def failure(call):
    with pytest.raises(GemmserveError) as raised:
        call()
    return raised.value


def methods(target):
    names = (name for name in dir(target) if not name.startswith("_"))
    return {name: getattr(target, name) for name in names if callable(getattr(target, name))}


def parameters(method):
    return [
        (one.name, one.kind, one.default) for one in inspect.signature(method).parameters.values()
    ]


def test_the_twins_have_the_same_methods(engine):
    ours, twin = Client(), AsyncClient()
    assert inspect.signature(Client) == inspect.signature(AsyncClient)
    for part in (lambda api: api, lambda api: api.weights, lambda api: api.models):
        blocking, asynchronous = methods(part(ours)), methods(part(twin))
        assert blocking.keys() == asynchronous.keys()
        assert methods(part(engine)).keys() - {"configure"} == blocking.keys()
        for name, method in asynchronous.items():
            assert inspect.iscoroutinefunction(method)
            assert inspect.signature(method) == inspect.signature(blocking[name])
            if name != "close":
                assert parameters(method) == parameters(getattr(part(engine), name))


def test_every_operator(server, connect, engine):
    client, x = connect(server.url), Tensor(np.int8([[[[1, -2], [3, 4]]]]), 0.5)
    for call in (
        lambda api: api.gemm(x, x),
        lambda api: api.gemm(x, x, top_k=1)["indices"],
        lambda api: api.conv(x, x, pads=1),
        lambda api: api.concat([x, x], axis=3),
        lambda api: api.reduce(x.data[0, 0], 1),
        lambda api: api.requantize(x, output="float32"),
    ):
        assert_array_equal(call(client).data, call(engine).data, strict=True)
    assert client.validate("gemm", a=x.info, b=x.info).shape == (1, 1, 2, 2)
    assert client.devices()["devices"][0]["id"] == "cpu"
    with pytest.raises(GemmserveError, match="stored group"):
        client.qlstm(x.data[0])


def test_weights_and_models(server, connect):
    client, large = connect(server.url), np.arange(3_000_000, dtype=np.float32)
    digest = client.weights.put("large", large)
    assert_array_equal(client.weights.get(f"large@{digest}").data, large)
    assert client.weights.describe("large").contents == TensorInfo(large.shape)
    assert client.models.put("relu", RELU) == client.models.describe("relu").digest
    assert client.models.get("relu") == RELU
    assert client.infer("relu", {"x": [[-1, 2]]})["y"].data.tolist() == [[0, 2]]
    for store, name in ((client.weights, "large"), (client.models, "relu")):
        assert name in store.list()
        store.delete(name)
        assert name not in store.list()


def test_a_large_body_is_refused_with_the_reason_over_tls_too(tmp_path, connect, monkeypatch):
    authority, ours, trusted = trustme.CA(), tmp_path / "ours.pem", tmp_path / "trusted.pem"
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(ours)
    authority.cert_pem.write_to_path(trusted)
    for scheme, tls in (("http", {}), ("https", {"ssl_certfile": ours})):
        with serving(tmp_path / "store", max_request_size="1MiB", **tls) as served:
            url = served.url.replace("http", scheme)
            other = served.url.replace("http", "http" if tls else "https")
            with pytest.raises(GemmserveError, match=f"use {scheme}://"):
                connect(other, retries=0).devices()
            if tls:
                with pytest.raises(GemmserveError, match="SSL_CERT_FILE"):
                    connect(url).devices()
                monkeypatch.setenv("SSL_CERT_FILE", str(trusted))
            client = connect(url)
            with pytest.raises(GemmserveError, match="max-request-size"):
                client.gemm(np.ones((1, 30_000_000), np.int8), "w")
            assert client.gemm([[2]], [[3]]).data == 6
            client.close()


def test_a_proxys_refusal_is_retried_as_often_as_asked(connect, monkeypatch):
    monkeypatch.setattr(retries, "_FIRST_PAUSE", 0)
    with scripted([(502, b"Bad Gateway")] * 3 + [(200, b"{}")]) as url:
        client = connect(url, retries=1)
        with pytest.raises(GemmserveError, match="502: Bad Gateway"):
            client.devices()
        assert client.devices() == {}


def test_only_a_passing_refusal_is_retried(connect, monkeypatch):
    monkeypatch.setattr(retries, "_FIRST_PAUSE", 0)
    answers = [refusal(503, "overloaded")] * 4 + [refusal(404, "not_found"), (200, b"{}")]
    with scripted(answers, heard=(heard := [])) as url:
        client = connect(url, retries=3)
        assert (failure(client.devices).code, len(heard)) == ("overloaded", 4)
        assert (failure(client.devices).code, len(heard)) == ("not_found", 5)
        client.close()


def test_a_lost_answer_costs_no_retry_and_fails_no_deletion(connect):
    absent = (404, b'{"error": "gone", "code": "not_found", "field": null}')
    with scripted([(200, b"{}"), None], [absent, absent]) as url:
        client = connect(url, retries=0)
        client.devices()
        client.weights.delete("w")
        with pytest.raises(GemmserveError, match="gone"):
            client.weights.delete("w")


def test_a_condition_is_not_said_to_fail_when_an_earlier_try_may_have_met_it(connect):
    failed = refusal(412, "precondition_failed")
    with scripted([failed, None], [failed], heard=(heard := [])) as url:
        delete = connect(url).weights.delete
        assert failure(lambda: delete("w", if_match="*")).code == "precondition_failed"
        assert failure(lambda: delete("w", if_match="*")).code == "unavailable"
        assert failure(lambda: delete("w", if_match="*\r\nX: y")).field == "if_match"
    assert b"If-Match: *\r\n" in heard[0]


@pytest.mark.parametrize("lost", [None, (502, b"bad gateway"), refusal(503, "draining")])
def test_rows_are_not_sent_again_when_they_may_have_been_appended(connect, lost):
    with scripted([lost], heard=(heard := [])) as url:
        error = failure(lambda: connect(url).weights.append("w", [[1.0]]))
    assert (error.code, len(heard)) == ("unavailable", 1) and "read the name again" in str(error)


def test_a_missing_key_is_named_as_a_client_gives_it(connect):
    with scripted([refusal(401, "unauthorized")]) as url:
        assert "GEMMSERVE_API_KEY" in str(failure(connect(url).devices))


def test_the_key_the_deadline_and_a_prefix_are_sent(connect):
    with scripted([(200, b"{}")], heard=(heard := [])) as url:
        connect(f"{url}/a b/", api_key="clé", timeout=7).devices()
    lines = heard[0].decode().splitlines()
    assert lines[0] == "GET /a%20b/devices HTTP/1.1"
    assert {"Authorization: Bearer clé", "Gemmserve-Deadline: 7", f"Host: {url}"} <= {*lines}


@pytest.mark.parametrize("url", ["ftp://host", "http://", "host:port", "host:65536", "http://[::1"])
def test_a_wrong_url_is_named(connect, url):
    assert failure(lambda: connect(url)).field == "url"


@pytest.mark.parametrize(("status", "code"), [(413, "too_large"), (503, "overloaded")])
def test_a_refusal_is_read_though_the_server_hangs_up_on_the_upload(connect, status, code):
    with scripted(*[[refusal(status, code)]] * 2) as url:
        put = connect(url, retries=0).weights.put
        assert failure(lambda: put("w", np.zeros(1 << 25, np.int8))).code == code


@pytest.mark.parametrize("status", [429, 503])
def test_retry_after_is_honoured_and_spread(status):
    answer = Answer(httpx2.Response(status, headers={"Retry-After": "3"}))
    endpoint = Endpoint("localhost", None, None, retries=1)
    pauses = [retries.Attempts(endpoint, "POST").after_refusal(answer) for _ in range(200)]
    assert 3 <= min(pauses) < 4 and 5 < max(pauses) < 6.1


def test_no_proxy_is_taken_no_redirect_followed_and_nothing_logged(connect, monkeypatch, caplog):
    caplog.set_level(logging.INFO)
    moved = (307, b"", b"Location: /elsewhere\r\n")
    with scripted([(200, b"{}"), moved]) as url, socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{closed.getsockname()[1]}")
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        client = connect(url, retries=0)
        assert client.devices() == {}
        error = failure(client.devices)
    assert error.code == "unexpected_answer" and "/elsewhere" in str(error)
    assert not caplog.records


def test_an_answer_without_a_length_is_read_whole(connect):
    chunks = b"".join(b"%x\r\n%s\r\n" % (n, bytes([n]) * n) for n in (1, 2, 200, 3, 0))
    with scripted([b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n" + chunks]) as url:
        assert connect(url).models.get("m") == b"".join(bytes([n]) * n for n in (1, 2, 200, 3))


def test_results_can_be_changed_in_place(server, connect):
    assert connect(server.url).gemm([[1]], [[2]]).data.flags.writeable


def test_many_threads_each_get_their_own_answer(server):
    with ThreadPoolExecutor(16) as threads:
        results = threads.map(lambda n: server.client.gemm([[n]], [[2]]).data.item(), range(200))
        assert list(results) == [2 * n for n in range(200)]


def test_a_server_that_is_absent_or_silent_is_named(connect):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        url = f"127.0.0.1:{reserved.getsockname()[1]}"
        with pytest.raises(GemmserveError, match="is `gemmserve serve` running"):
            connect(url, retries=1).devices()
        reserved.listen()
        with pytest.raises(GemmserveError, match="raise timeout"):
            connect(url, timeout=0.05).devices()


def test_many_tasks_each_get_their_own_answer(server):
    async def main():
        async with AsyncClient(server.url) as client:
            return await asyncio.gather(*(client.gemm([[n]], [[2]]) for n in range(400)))

    assert [y.data.item() for y in asyncio.run(main())] == [2 * n for n in range(400)]


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_a_client_outlives_its_event_loop(server):
    client = AsyncClient(server.url)
    assert [asyncio.run(client.gemm([[n]], [[2]])).data.item() for n in (1, 2)] == [2, 4]
    asyncio.run(client.close())
    gc.collect()


def test_forked_workers_do_not_share_a_connection(server):
    script = f"""
import multiprocessing, gemmserve
client = gemmserve.Client({server.url!r}, timeout=10)
def work(n):
    return all(client.gemm([[n]], [[i]]).data == n * i for i in range(30))
assert work(1)
with multiprocessing.get_context("fork").Pool(3) as workers:
    assert all(workers.map(work, [2, 3, 5], 1)) and work(7)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_cancelled_call_is_dropped_by_the_server(tmp_path):
    device = ScriptedDevice(CpuBackend(threads=1), slots=1, rates=replace(RATES, overhead=0.005))

    async def main(queue):
        async with AsyncClient(served.url) as client:
            running = asyncio.create_task(client.gemm([[1]], [[2]]))
            await asyncio.to_thread(wait_until, lambda: device.script.runs)
            waiting = asyncio.create_task(client.gemm([[1]], [[3]]))
            await asyncio.to_thread(wait_until, lambda: len(queue))
            waiting.cancel()
            await asyncio.to_thread(wait_until, lambda: not len(queue))
            device.script.gate.set()
            return await running

    with serving(tmp_path, [device]) as served:
        device.script.gate.clear()
        assert asyncio.run(main(served.core.manager.queues[0])).data == 2
    assert len(device.script.runs) == 1


def test_a_guarded_change_needs_the_digest(server, connect):
    weights = connect(server.url).weights
    first = weights.put("guarded", [[1]], if_none_match="*")
    second = weights.put("guarded", [[2]], if_match=first)
    for stale in (
        lambda: weights.put("guarded", [[3]], if_none_match="*"),
        lambda: weights.put("guarded", [[3]], if_match=first),
        lambda: weights.delete("guarded", if_match=first),
    ):
        assert failure(stale).code == "precondition_failed"
    weights.delete("guarded", if_match=second)
