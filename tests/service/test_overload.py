"""More work than the server can take, and what `Client` does about it."""

import asyncio
import json
import threading
import time
from dataclasses import replace
from http.client import HTTPResponse
from unittest import mock

import numpy as np
import pytest
import uvloop

from gemmserve import Client, GemmserveError
from gemmserve.engine.compile.operator import tensor_fields
from gemmserve.engine.ops import OPERATORS
from gemmserve.kernels.cpu import CpuBackend
from gemmserve.service import admission, pacing
from gemmserve.service.admission import Lane
from gemmserve.service.client import blocking
from gemmserve.service.http import lobby
from gemmserve.service.http.acceptor import Acceptor
from gemmserve.service.http.connection import Connection
from gemmserve.service.http.doorman import Doorman
from gemmserve.service.reply import json_reply
from gemmserve.service.settings import ServerSettings
from gemmserve.service.wire import json as wire_json
from gemmserve.service.wire import safetensors
from tests.engine.faults import ScriptedDevice
from tests.serving import RATES, connect, post, serving, status, wait_until

REQUEST = {"a": [[1]], "b": [[1]]}


@pytest.fixture
def device():
    return ScriptedDevice(CpuBackend(threads=1), slots=1, rates=replace(RATES, overhead=0.005))


@pytest.fixture
def served(device, tmp_path):
    with serving(tmp_path, [device], max_queue=2, max_in_flight_size="64MiB") as served:
        yield served
        device.script.gate.set()


def fill_the_queue(served, device):
    device.script.gate.clear()
    accepted = [post(served, REQUEST)]
    wait_until(lambda: device.script.runs)
    accepted += [post(served, REQUEST) for _ in range(2)]
    wait_until(lambda: len(served.core.manager.queues[0]) == 2)
    return accepted


def test_the_excess_is_refused_and_then_without_reading_it(served, device):
    accepted, body = fill_the_queue(served, device), json.dumps(REQUEST)
    refused = served.http.post("/gemm", content=body)
    assert (refused.status_code, refused.headers["retry-after"]) == (503, "1")
    assert status(connect(served, f"POST /gemm HTTP/1.1\r\nContent-Length: {len(body)}")) == 503
    assert served.http.get("/health/ready").is_success
    device.script.gate.set()
    assert [status(connection) for connection in accepted] == [200] * 3
    assert served.http.post("/gemm", content=body).is_success


def answer_on(connection):
    (answer := HTTPResponse(connection)).begin()
    return answer.status, answer.headers, json.loads(answer.read())


class TestLobby:
    BODY = json.dumps(REQUEST).encode().ljust(200_000)
    HEAD = f"POST /gemm HTTP/1.1\r\nContent-Length: {len(BODY)}"
    WHOLE = f"{HEAD}\r\n\r\n".encode() + BODY

    @pytest.fixture
    def drain(self, served, device, monkeypatch):
        """The queue is full until this is called, and is known to have no room for BODY."""
        monkeypatch.setattr(lobby, "BEAT", 0.002)
        accepted = fill_the_queue(served, device)
        assert status(connect(served, self.HEAD, self.BODY)) == 503

        def drain():
            device.script.gate.set()
            assert [status(connection) for connection in accepted] == [200] * 3

        yield drain
        for connection in accepted:
            connection.close()

    def test_refusals_need_no_connection_but_are_as_any_other(self, served, drain, monkeypatch):
        with monkeypatch.context() as patch:
            patch.setattr(Acceptor, "_let_in", None)
            connection = connect(served, f"{self.HEAD}\r\nX-Request-Id: mine", self.BODY[:9])
            code, headers, error = answer_on(connection)
            assert (code, error["code"]) == (503, "overloaded")
            assert (headers["retry-after"], headers["x-request-id"]) == ("1", "mine")
            connection.sendall(self.BODY[9:] + self.WHOLE)
            assert answer_on(connection)[0] == 503
            assert status(connect(served, f"{self.HEAD}\r\nOrigin: http://elsewhere")) == 403
        assert '"503",device="none",operator="gemm"} 2.0' in served.http.get("/metrics").text
        drain()
        connection.sendall(self.WHOLE)
        assert status(connection) == 200

    def test_a_connection_goes_there_and_comes_back(self, served, drain, monkeypatch):
        with connect(served, "GET /devices HTTP/1.1") as connection:
            assert answer_on(connection)[0] == 200
            with monkeypatch.context() as patch:
                patch.setattr(served.app, "_guard", None)
                patch.setattr(served.app, "turn_away", lambda _: (json_reply("lobby", 503), None))
                connection.sendall(self.WHOLE)
                assert answer_on(connection)[2] == "lobby"
            connection.sendall(b"GET /devices HTTP/1.1\r\n\r\n")
            assert answer_on(connection)[0] == 200

    def test_repeated_refusals_are_counted_and_differ_only_in_their_ids(self, served, drain):
        with connect(served, self.HEAD, self.BODY) as connection:
            answers = [answer_on(connection)]
            with mock.patch.object(Doorman, "forget"):  # as if they all fell in one beat
                for _ in range(3):
                    connection.sendall(self.WHOLE)
                    answers.append(answer_on(connection))
        assert len({headers["x-request-id"] for _, headers, _ in answers}) == 4
        assert {(code, error["code"]) for code, _, error in answers} == {(503, "overloaded")}
        assert '"503",device="none",operator="gemm"} 4.0' in served.http.get("/metrics").text

    def test_those_who_wait_there_are_answered_at_a_shutdown(self, served, drain, monkeypatch):
        with (
            mock.patch.object(lobby.Lobby, "_beat") as beat,
            connect(served, self.HEAD, self.BODY[:9]) as waiting,
        ):
            wait_until(lambda: beat.called)
            served.server.should_exit = True
            code, headers, _ = answer_on(waiting)
            assert (code, headers["connection"], waiting.recv(1)) == (503, "close", b"")
        drain()

    @pytest.mark.parametrize("stalled", ["_accept", "_start_some"])
    def test_so_are_those_who_have_yet_to_start(self, served, stalled):
        with mock.patch.object(Acceptor, stalled) as step:
            (acceptor,) = served.server.servers
            resumed = threading.Event()  # with the stalled step
            acceptor._loop.call_soon_threadsafe(lambda: (acceptor._resume(), resumed.set()))
            assert resumed.wait(30)
            with post(served, REQUEST) as waiting:
                wait_until(lambda: step.called)
                served.server.should_exit = True
                code, headers, _ = answer_on(waiting)
        assert (code, headers["retry-after"], headers["connection"]) == (503, "1", "close")

    def test_who_leaves_while_waiting_is_not_let_in(self, served, drain, monkeypatch):
        let_in, paused = [], threading.Event()
        beat, start = lobby.Lobby._beat, Acceptor._start

        def beat_later(self):
            if paused.is_set():
                asyncio.get_running_loop().call_later(0.002, self._beat)
            else:
                beat(self)

        paused.set()
        monkeypatch.setattr(lobby.Lobby, "_beat", beat_later)
        monkeypatch.setattr(Acceptor, "_start", lambda *both: let_in.append(1) or start(*both))
        gone, waiting = (connect(served, self.HEAD, self.BODY[:9]) for _ in range(2))
        assert status(connect(served, "GET /health/ready HTTP/1.1\r\nConnection: close")) == 200
        gone.close()
        drain()
        paused.clear()
        waiting.sendall(self.BODY[9:])
        assert (status(waiting), len(let_in)) == (200, 1)

    def test_a_sweep_leaves_alone_a_socket_that_has_gone_there(self, served, drain, monkeypatch):
        leave = Connection._leave_to_lobby

        def leave_and_sweep(self, head):
            asyncio.get_running_loop().call_soon(self.sweep, 0.5)
            return leave(self, head)

        monkeypatch.setattr(Connection, "_leave_to_lobby", leave_and_sweep)
        with connect(served, "GET /devices HTTP/1.1") as connection:
            assert answer_on(connection)[0] == 200
            connection.sendall(self.WHOLE)
            assert answer_on(connection)[0] == 503
            drain()
            connection.sendall(self.WHOLE)
            assert answer_on(connection)[0] == 200

    def test_room_is_open_to_a_refused_connection_at_once(self, served, drain, monkeypatch):
        with connect(served, self.HEAD, self.BODY) as connection:
            assert answer_on(connection)[0] == 503
            monkeypatch.setattr(served.app.admission, "fullness", lambda *_: 0.9)
            drain()
            connection.sendall(self.WHOLE)
            assert answer_on(connection)[0] == 200

    def test_it_outlives_an_error(self, served, drain):
        with mock.patch.object(lobby.Lobby, "_see_out_quiet", side_effect=RuntimeError) as broken:
            connection = connect(served, self.HEAD, self.BODY)
            wait_until(lambda: broken.called)
        assert status(connection) == 503

    def test_a_slow_body_is_awaited(self, served, drain, monkeypatch):
        monkeypatch.setattr(lobby, "LINGER", 0.01)
        with connect(served, self.HEAD) as slow:
            assert answer_on(slow)[0] == 503
            for start in range(0, len(self.BODY), 50_000):
                time.sleep(0.05)
                slow.sendall(self.BODY[start : start + 50_000])
            slow.sendall(self.WHOLE)
            assert answer_on(slow)[0] == 503

    def test_it_keeps_no_socket_for_long(self, served, drain, monkeypatch):
        monkeypatch.setattr(lobby, "LINGER", 0.05)
        with (
            connect(served, f"{self.HEAD}\r\nConnection: close", self.BODY) as last,
            connect(served, self.HEAD, self.BODY) as idle,
            connect(served, self.HEAD) as stalled,
        ):
            assert [answer_on(one)[0] for one in (last, idle, stalled)] == [503] * 3
            assert last.recv(1) == b""
            with mock.patch.dict(vars(served.app._settings), stall_timeout=0.1):
                assert stalled.recv(1) == b""
            drain()
            idle.sendall(self.WHOLE)
            assert answer_on(idle)[0] == 200


def test_a_request_of_the_same_size_but_another_form_is_not_refused_unread():
    gate = admission.Admission(ServerSettings())
    full = mock.MagicMock(**{"__len__.return_value": 2, "fullness.return_value": 1.0})

    def body(weights):
        fields = {"a": np.int8([[1]]), "b": weights}
        return b"".join(safetensors.encode_request(fields, tensor_fields(OPERATORS["gemm"])))

    gate.remember("kind", body("large"), full, cost=1.0)
    assert gate.fullness("kind", body("large")) == gate.fullness("kind", b"") == 1
    assert gate.fullness("kind", body("small")) == gate.fullness("other", body("large")) == 0
    for number in range(16):  # with so many forms, the next is unlikely to be any shorter
        gate.remember("kind", body(f"w{number:04}"), full, cost=1.0)
    assert gate.fullness("kind", body("small")) == 1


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
    running = [send() for _ in range(admission.THREADS[Lane.CODEC])]
    wait_until(lambda: len(parsed) == len(running))
    gone, late = send(), send("Gemmserve-Deadline: 0.001")
    wait_until(lambda: served.app.admission._waiting[Lane.CODEC] == 2)
    assert status(send()) == 503
    gone.close()
    # The other lanes are free.
    assert served.http.put("/weights/w", json=[[2]]).is_success
    assert served.http.post("/gemm", json={"a": [[1]], "b": "w"}).is_success
    gate.set()
    assert [status(connection) for connection in [*running, late]] == [200, 200, 504]
    wait_until(lambda: "in_flight_bytes 0.0" in served.http.get("/metrics").text)
    assert len(parsed) == len(running)


def test_a_flood_of_small_requests_leaves_turns_to_others():
    turns, events = pacing.Turns(), []

    async def request(number):
        await turns.take()
        time.sleep(pacing.LOOP_TURN / 2)
        events.append(number)

    async def flood():
        requests = asyncio.gather(*map(request, range(20)))
        await asyncio.sleep(0)
        events.append("probe")
        await requests

    uvloop.run(flood())
    assert events.index("probe") <= 2
    assert [event for event in events if event != "probe"] == list(range(20))


def test_refusals_are_spaced_out_but_never_held_for_long(monkeypatch):
    refusals, holds = pacing.Refusals(), []

    async def sleep(seconds):
        holds.append(seconds)

    async def refuse():
        for _ in range(1000):
            await refusals.hold()

    monkeypatch.setattr(pacing, "time", type("Frozen", (), {"perf_counter": lambda: 5.0}))
    # Not asyncio.sleep itself, which the servers of other tests are calling too.
    monkeypatch.setattr(pacing, "asyncio", type("Instant", (), {"sleep": sleep}))
    asyncio.run(refuse())
    assert (holds[:2], len(holds)) == (pytest.approx([0.005, 0.01]), 999)
    assert 1.5 <= min(holds[500:]) < max(holds) <= 2


def test_memory_is_given_back_once_after_a_surge_and_not_between_large_requests():
    budget, verdicts = admission.Budget(1 << 30), []
    for mebibytes in (1, 0, 500, 100, 500, 1, 0):
        budget.peak = mebibytes << 20
        verdicts.append(budget.has_ebbed())
    assert verdicts == [False] * 5 + [True, False]


class TestClient:
    @pytest.fixture
    def pauses(self, monkeypatch):
        pauses = []
        monkeypatch.setattr(blocking, "time", type("Quick", (), {"sleep": pauses.append}))
        return pauses

    def test_it_backs_off_and_then_gives_up(self, served, device, pauses):
        accepted = fill_the_queue(served, device)
        with Client(served.url, retries=3) as client, pytest.raises(GemmserveError) as caught:
            client.gemm([[1]], [[1]])
        assert (caught.value.code, len(pauses), min(pauses) >= 1) == ("overloaded", 3, True)
        device.script.gate.set()
        assert [status(connection) for connection in accepted] == [200] * 3

    def test_it_does_not_repeat_its_own_mistakes(self, served, pauses):
        with pytest.raises(GemmserveError, match="no stored weights"):
            served.client.weights.delete("absent")
        assert pauses == []

    def test_the_server_learns_its_timeout(self, served, monkeypatch):
        submit, jobs = served.core.manager.submit, []
        monkeypatch.setattr(served.core.manager, "submit", lambda j: jobs.append(j) or submit(j))
        with Client(served.url, timeout=40) as client:
            client.gemm([[1]], [[1]])
        assert 0 < jobs[0].deadline - time.perf_counter() < 40
