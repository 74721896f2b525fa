"""A real server process: signals, a full disk, TLS and its log."""

import json
import os
import resource
import signal
import ssl
import threading
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx2
import numpy as np
import pytest
import trustme

from gemmserve import Client, GemmserveError
from tests.serving import connect, dial, server_process, serving, status, wait_until

BODY = b'{"a": [[1]], "b": [[1]]}'
CPU = ("--devices=cpu", "--threads=1")


def log_of(store):
    return [json.loads(line) for line in store.with_suffix(".log").read_text().splitlines()]


def held_files(served, folder):
    paths = []
    for link in Path(f"/proc/{served.process.pid}/fd").iterdir():
        with suppress(FileNotFoundError):  # it has just been closed
            paths.append(link.readlink())
    return [path for path in paths if folder in path.parents]


def begin(served):
    """A request that the server has accepted, and whose body it awaits."""
    head = f"POST /gemm HTTP/1.1\r\nContent-Length: {len(BODY)}\r\nExpect: 100-continue"
    connection = connect(served, head)
    assert b"100 Continue" in connection.recv(100)
    return connection


def test_sigterm_turns_readiness_off_and_finishes_what_was_accepted(tmp_path):
    flags = ("--shutdown-delay=2", "--shutdown-timeout=1")
    with server_process(tmp_path / "store", *CPU, *flags) as served:
        prompt, tardy = begin(served), begin(served)
        served.process.terminate()
        wait_until(lambda: served.http.get("/health/ready").status_code == 503)
        assert served.http.post("/gemm", content=BODY).is_success
        with pytest.raises(httpx2.TransportError):
            wait_until(lambda: not served.http.get("/health/live").is_success)
        prompt.sendall(BODY)
        assert (status(prompt), status(tardy), served.process.wait(30)) == (200, 503, 0)


def test_all_that_outlast_the_grace_period_are_told(tmp_path):
    with serving(tmp_path, threads=1, shutdown_timeout=0) as served:
        connections = [begin(served) for _ in range(100)]
    assert [status(connection) for connection in connections] == [503] * 100


def test_a_running_job_stops_for_a_departure_a_deadline_and_sigterm(tmp_path):
    body = b'{"input": [[[[1]]]], "weights": "w", "pads": 1000}'  # minutes of work
    head = f"POST /conv HTTP/1.1\r\nContent-Length: {len(body)}"
    flags = ("--shutdown-timeout=0", "--cpu-isa=portable")
    with server_process(tmp_path / "store", *CPU, *flags) as served:

        def is_busy():
            return "in_flight_bytes 0.0" not in served.http.get("/metrics").text

        served.client.weights.put("w", np.ones((1, 1, 700, 700), np.float32))
        with connect(served, head, body):
            wait_until(lambda: served.client.devices()["devices"][0]["pool"]["functions"])
        wait_until(lambda: not is_busy(), 10)
        assert status(connect(served, f"{head}\r\nGemmserve-Deadline: 0.2", body)) == 504
        wait_until(lambda: not is_busy())
        running = connect(served, head, body)
        wait_until(is_busy)
        served.process.terminate()
        assert (status(running), served.process.wait(20)) == (503, 0)


def test_jobs_give_way_to_the_event_loop(tmp_path):
    with server_process(tmp_path / "store", *CPU) as served:
        served.client.gemm(*np.ones((2, 512, 512), np.float32))
        pid = served.process.pid
        with open(f"/proc/{pid}/maps") as libraries:
            assert "cygrpc" not in libraries.read()  # which only --grpc-port loads
        threads = map(int, os.listdir(f"/proc/{pid}/task"))
        nicest = max(os.getpriority(os.PRIO_PROCESS, thread) for thread in threads)
        usual = os.getpriority(os.PRIO_PROCESS, 0)
        assert (os.getpriority(os.PRIO_PROCESS, pid), nicest) == (usual, min(usual + 7, 19))


def test_sighup_reads_the_keys_again(tmp_path):
    (keys := tmp_path / "keys").write_text("old")
    with server_process(store := tmp_path / "store", *CPU, f"--api-key-file={keys}") as served:
        for text, logged in (("new", "were read again"), ("", "were not read again")):
            keys.write_text(text)
            served.process.send_signal(signal.SIGHUP)
            wait_until(lambda logged=logged: logged in log_of(store)[-1]["message"])
            headers = [{"authorization": f"Bearer {key}"} for key in ("old", "new")]
            statuses = [served.http.get("/weights", headers=one).status_code for one in headers]
            assert statuses == [401, 200]


def test_an_upload_is_whole_or_absent_after_a_kill(tmp_path):
    store, acknowledged = tmp_path / "store", []

    def upload(url):
        with Client(url, retries=0) as client, suppress(GemmserveError):
            for version in range(1, 1000):
                client.weights.put("w", np.full(1_200_000, version, np.int32))
                acknowledged.append(version)

    with server_process(store, *CPU) as served:
        (uploader := threading.Thread(target=upload, args=[served.url])).start()
        wait_until(lambda: acknowledged and any(store.glob("incoming/*.partial")))
        served.process.send_signal(signal.SIGKILL)
        uploader.join()
    with serving(store) as served:
        [found] = np.unique(served.client.weights.get("w").data)
    assert found - acknowledged[-1] in (0, 1)
    assert not any(path.stat().st_size for path in store.glob("incoming/*"))


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux")
def test_a_full_disk_loses_nothing_and_space_comes_back(tmp_path):
    with server_process(store := tmp_path / "store", *CPU) as served:
        client, pid = served.client, served.process.pid
        for value in (1, 2):
            client.weights.put("w", [[value]])
            assert client.gemm([[1]], "w").data == value
        resource.prlimit(pid, resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
        for size in (2 << 20, 20 << 20):  # held in memory, and spooled
            with pytest.raises(GemmserveError, match="store is full"):
                client.weights.put("w", np.zeros(size, np.int8))
        assert client.weights.get("w").data == 2
        client.weights.delete("w")
        assert not list(store.glob("*/*"))
        assert not held_files(served, store)


@pytest.mark.skipif(not Path("/proc/self/fd").exists(), reason="needs Linux")
def test_the_space_of_large_weights_comes_back(tmp_path):
    with server_process(store := tmp_path / "store", *CPU) as served:
        served.client.weights.put("w", np.ones((4096, 5000), np.int8))
        assert served.client.gemm(np.ones((1, 4096), np.uint8), "w").data[0, -1] == 4096
        assert held_files(served, store / "weights")
        served.client.weights.delete("w")
        wait_until(lambda: not held_files(served, store))


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux")
def test_it_outlives_more_connections_than_it_has_descriptors(tmp_path):
    with server_process(tmp_path / "store", *CPU) as served:
        held = len(os.listdir(descriptors := f"/proc/{served.process.pid}/fd"))
        resource.prlimit(served.process.pid, resource.RLIMIT_NOFILE, (held + 40, held + 40))
        with ExitStack() as connections:
            *_, last = [connections.enter_context(dial(served)) for _ in range(80)]
            assert last.recv(1) == b""
        wait_until(lambda: len(os.listdir(descriptors)) < held + 20)
        assert served.http.post("/gemm", content=BODY).is_success


def test_the_log_has_ids_and_no_secrets(tmp_path):
    (keys := tmp_path / "keys").write_text("open-sesame\n")
    flags = (f"--api-key-file={keys}", "--access-log")
    with server_process(store := tmp_path / "store", *CPU, *flags) as served:
        headers = {"authorization": "Bearer open-sesame", "x-request-id": "mine"}
        served.http.put("/weights/w?scale=0.31337&dtype=int32", json=[271828], headers=headers)
        served.http.post("/gemm", content=b'{"a": [[271828, "x"]]}', headers=headers)
        served.http.post("/gemm", headers={"authorization": "Bearer wrong-sesame"})
        wait_until(lambda: len(log_of(store)) == 5)
    lines = [
        (line["message"], line.get("status"), line["request_id"]) for line in log_of(store)[1:]
    ]
    assert lines[:3] == [
        ("weights were stored", None, "mine"),
        ("request", 200, "mine"),
        ("request", 422, "mine"),
    ]
    assert not any(word in str(log_of(store)) for word in ("sesame", "271828", "0.31337"))


def test_damage_that_a_device_finds_is_logged_with_the_requests_id(tmp_path):
    with server_process(tmp_path / "store", "--devices=cpu") as served:
        served.client.weights.put("w", np.ones((2, 2), np.float32))
        [file] = (tmp_path / "store/weights").iterdir()
        file.write_bytes(file.read_bytes()[:-1] + b"\0")
        fields, headers = {"a": [[1, 2]], "b": "w"}, {"x-request-id": "mine"}
        assert served.http.post("/gemm", json=fields, headers=headers).status_code == 409
    lines = map(json.loads, (tmp_path / "store.log").read_text().splitlines())
    assert {line.get("request_id") for line in lines if line["level"] == "error"} == {"mine"}


def test_an_idle_tls_client_does_not_hold_up_a_shutdown(tmp_path, caplog):
    ours = tmp_path / "ours.pem"
    trustme.CA().issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(ours)
    with (
        httpx2.Client(verify=False, trust_env=False) as idle,
        serving(tmp_path / "store", threads=1, ssl_certfile=ours, shutdown_timeout=5) as served,
    ):
        assert idle.get(f"{served.url.replace('http', 'https')}/health").is_success
    assert "timeout graceful shutdown exceeded" not in caplog.text


def test_tls_with_and_without_client_certificates(tmp_path, monkeypatch):
    authority, ours, trusted = trustme.CA(), tmp_path / "ours.pem", tmp_path / "trusted.pem"
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(ours)
    authority.cert_pem.write_to_path(trusted)
    with serving(tmp_path / "store", ssl_certfile=ours, max_request_size="1MiB") as served:
        url = served.url.replace("http", "https")
        with Client(url) as client, pytest.raises(GemmserveError, match="SSL_CERT_FILE"):
            client.devices()
        monkeypatch.setenv("SSL_CERT_FILE", str(trusted))
        with Client(url) as client:
            assert client.gemm([[2]] * 1000, [[3] * 1000]).data.mean() == 6
            weights = np.random.default_rng(0).integers(-128, 128, (2500, 2001), np.int8)
            client.weights.put("w", weights)
            assert np.array_equal(client.weights.get("w").data, weights)
            with pytest.raises(GemmserveError, match="max-request-size"):
                client.gemm(np.ones((1, 5_000_000), np.int8), "w")
    with serving(tmp_path / "store", ssl_certfile=ours, ssl_ca_certs=trusted) as served:
        url, context = served.url.replace("http", "https"), ssl.create_default_context()
        with pytest.raises(httpx2.TransportError):
            httpx2.get(f"{url}/health", verify=context, trust_env=False)
        context.load_cert_chain(ours)
        assert httpx2.get(f"{url}/health", verify=context, trust_env=False).is_success
    for wrong in ({"ssl_keyfile": ours}, {"ssl_certfile": trusted}):
        with pytest.raises(GemmserveError, match="--ssl"), serving(tmp_path / "store", **wrong):
            pass
