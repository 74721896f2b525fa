"""More work than the server can take."""

import json
import socket
import threading
from dataclasses import replace

import pytest

from gemmserve.kernels.cpu import CpuBackend
from gemmserve.service.pipeline.threads import THREADS, Work
from gemmserve.service.wire import json as wire_json
from tests.engine.faults import ScriptedDevice
from tests.serving import RATES, connect, post, serving, status, wait_until

REQUEST = {"a": [[1]], "b": [[1]]}
on_any_server = pytest.mark.parametrize("served", ["ours", "any ASGI server"], indirect=True)


@pytest.fixture
def device():
    return ScriptedDevice(CpuBackend(threads=1), slots=1, rates=replace(RATES, overhead=0.005))


@pytest.fixture
def served(device, tmp_path, request):
    plain = getattr(request, "param", "") == "any ASGI server"
    with serving(tmp_path, [device], plain, max_queue=2, max_in_flight_size="64MiB") as served:
        yield served
        device.script.gate.set()


def fill_the_queue(served, device):
    device.script.gate.clear()
    accepted = [post(served, REQUEST)]
    wait_until(lambda: device.script.runs)
    accepted += [post(served, REQUEST) for _ in range(2)]
    wait_until(lambda: len(served.core.manager.queues[0]) == 2)
    return accepted


@on_any_server
def test_the_excess_is_refused_without_reading_it(served, device):
    accepted, body = fill_the_queue(served, device), json.dumps(REQUEST)
    refused = served.http.post("/gemm", content=body)
    assert (refused.status_code, refused.headers["retry-after"]) == (503, "1")
    assert status(connect(served, f"POST /gemm HTTP/1.1\r\nContent-Length: {len(body)}")) == 503
    assert served.http.get("/health/ready").is_success
    device.script.gate.set()
    assert [status(connection) for connection in accepted] == [200] * 3
    assert served.http.post("/gemm", content=body).is_success


@pytest.mark.parametrize(("backlog", "asked"), [(3.9, ["4", "6"]), (25, ["10", "10"])])
def test_a_refused_client_is_asked_to_outwait_the_backlog_and_those_before_it(
    served, device, backlog, asked
):
    accepted = fill_the_queue(served, device)
    served.core.manager.queues[0].backlog = backlog
    assert [served.http.post("/gemm", json=REQUEST).headers["retry-after"] for _ in asked] == asked
    device.script.gate.set()
    assert [status(connection) for connection in accepted] == [200] * 3


def test_a_body_is_not_invited_while_the_queue_is_full(served, device):
    accepted = fill_the_queue(served, device)
    for path in ("/conv", "/models/m/infer", "/v2/models/m/infer"):
        head = f"POST {path} HTTP/1.1\r\nContent-Length: 999\r\nExpect: 100-continue"
        assert status(connect(served, head)) == 503
    assert served.http.put("/weights/w", json=[[1]]).is_success
    assert '"503",device="none",operator="infer"} 2.0' in served.http.get("/metrics").text
    device.script.gate.set()
    assert [status(connection) for connection in accepted] == [200] * 3


@on_any_server
def test_work_is_dropped_when_its_client_has_gone_or_its_deadline_has_passed(served, device):
    running, gone, waiting = fill_the_queue(served, device)
    gone.close()
    wait_until(lambda: len(served.core.manager.queues[0]) == 1)
    late = served.http.post("/gemm", json=REQUEST, headers={"Gemmserve-Deadline": "0.05"})
    assert (late.status_code, late.json()["code"]) == (504, "deadline")
    device.script.gate.set()
    assert (status(running), status(waiting), len(device.script.runs)) == (200, 200, 2)


def test_a_brief_job_is_dropped_too_once_it_is_late(tmp_path):
    with serving(tmp_path) as served:
        for _ in range(5):
            assert served.http.post("/gemm", json=REQUEST).is_success
        late = served.http.post("/gemm", json=REQUEST, headers={"Gemmserve-Deadline": "0"})
        assert late.status_code == 504


def test_memory_is_claimed_before_a_body_is_read(served):
    head = "POST /gemm HTTP/1.1\r\nContent-Type: application/x-safetensors\r\nContent-Length: "
    with connect(served, f"{head}{40 << 20}"):
        wait_until(lambda: "in_flight_bytes 4.19" in served.http.get("/metrics").text)
        assert status(connect(served, f"{head}{40 << 20}")) == 503
        assert status(connect(served, f"{head}{65 << 20}")) == 413
        assert served.http.post("/gemm", json=REQUEST).is_success
        text = json.dumps([0] * 500_000)  # 1.5 MB, which takes far more once it is parsed
        assert served.http.post("/gemm", content=text).status_code == 503
        assert served.http.put("/weights/w", content=text).status_code == 503
    wait_until(lambda: "in_flight_bytes 0.0" in served.http.get("/metrics").text)


@on_any_server
def test_bodies_that_wait_to_be_decoded_are_bounded_and_dropped(served, monkeypatch):
    decode, gate, parsed = wire_json.decode, threading.Event(), []

    def slow(body, *arguments):
        if len(body) > 1000:
            parsed.append(len(body))
            assert gate.wait(30)
        return decode(body, *arguments)

    def send(*headers):
        body = json.dumps(REQUEST).encode().ljust(300_000)
        head = ["POST /gemm HTTP/1.1", f"Content-Length: {len(body)}", *headers]
        return connect(served, "\r\n".join(head), body)

    monkeypatch.setattr(wire_json, "decode", slow)
    running = [send() for _ in range(THREADS[Work.CODEC])]
    wait_until(lambda: len(parsed) == len(running))
    gone, late = send(), send("Gemmserve-Deadline: 0.001")
    wait_until(lambda: served.app.pipeline.threads[Work.CODEC].is_full)
    assert status(send()) == 503
    gone.shutdown(socket.SHUT_WR)
    with gone:
        assert gone.recv(1) == b""
    # The threads for other work are free.
    assert served.http.put("/weights/w", json=[[2]]).is_success
    assert served.http.post("/gemm", json={"a": [[1]], "b": "w"}).is_success
    gate.set()
    assert [status(connection) for connection in [*running, late]] == [200, 200, 504]
    wait_until(lambda: "in_flight_bytes 0.0" in served.http.get("/metrics").text)
    assert len(parsed) == len(running)
