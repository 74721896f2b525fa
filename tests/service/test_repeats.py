"""Requests like the last on their connection take a shorter way, which must change nothing."""

import threading
import time
from contextlib import ExitStack
from http.client import HTTPResponse
from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from gemmserve.engine.compile.operator import tensor_fields
from gemmserve.engine.ops.gemm import Gemm
from gemmserve.engine.runtime import manager
from gemmserve.engine.runtime.job import joined_inputs
from gemmserve.service.compute import Compute
from gemmserve.service.front import Front
from gemmserve.service.pacing import Turns
from gemmserve.service.wire import media, safetensors
from tests.serving import dial, serving

W = np.arange(12, dtype=np.float32).reshape(4, 3)
ROW = np.float32([[1, 2, 3, 4]])


@pytest.fixture
def served(tmp_path, monkeypatch):
    # On a slow or busy machine, no job would be brief, and no two would share a turn.
    monkeypatch.setattr("gemmserve.service.pacing.LOOP_TURN", 100.0)
    monkeypatch.setattr("gemmserve.engine.runtime.manager._LONGEST_IN_PLACE", 100.0)
    monkeypatch.setattr("gemmserve.service.compute._BATCH_IN_PLACE", 100.0)
    with serving(tmp_path, threads=1) as served:
        served.client.weights.put("w", W)
        served.client.weights.put("x", -W)
        served.client.gemm(ROW, "w")
        yield served


@pytest.fixture
def through_asgi():
    with mock.patch.object(Front, "_begin", autospec=True, side_effect=Front._begin) as begin:
        yield begin


def request(a, b="w", headers=""):
    body = b"".join(safetensors.encode_request({"a": a, "b": b}, tensor_fields(Gemm)))
    head = f"POST /gemm HTTP/1.1\r\nContent-Type: {media.SAFETENSORS}\r\n{headers}"
    return f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body


def answer_on(connection):
    (answer := HTTPResponse(connection)).begin()
    answer.body = answer.read()
    return answer


def ask(connection, *args, **options):
    connection.sendall(request(*args, **options))
    return answer_on(connection)


def product(answer):
    return safetensors.decode_results(answer.body)["output"].data


def settled(served, headers=""):
    connection = dial(served)
    for _ in range(3):
        assert ask(connection, ROW, headers=headers).status == 200
    return connection


def test_a_repeat_is_answered_and_counted_like_any_other(served, through_asgi):
    with dial(served) as connection:
        first, *repeats = [ask(connection, ROW * n) for n in range(5)]
    assert through_asgi.call_count == 1
    for n, answer in enumerate(repeats, 1):
        assert_array_equal(product(answer), n * ROW @ W)
        assert answer.headers.keys() == first.headers.keys()
        assert answer.headers["gemmserve-kernel"] == first.headers["gemmserve-kernel"]
    assert len({answer.headers["x-request-id"] for answer in [first, *repeats]}) == 5
    metrics = served.http.get("/metrics").text
    assert 'requests_total{code="200",device="cpu",operator="gemm"} 6.0' in metrics
    assert 'seconds_count{operator="gemm",stage="total"} 6.0' in metrics


def test_client_takes_the_short_way(served, through_asgi):
    for n in range(5):
        assert_array_equal(served.client.gemm(ROW * n, "w").data, n * ROW @ W)
    assert through_asgi.call_count == 1


def test_another_header_under_the_same_head_is_read(served):
    with settled(served) as connection:
        assert_array_equal(product(ask(connection, ROW, "x")), ROW @ -W)
        assert_array_equal(product(ask(connection, ROW, "w")), ROW @ W)
        assert ask(connection, ROW, "y").status == 404


def test_another_head_is_checked(served):
    with settled(served) as connection:
        assert ask(connection, ROW, headers="Origin: http://elsewhere\r\n").status == 403


def test_replacing_and_deleting_are_seen_at_once(served):
    with settled(served) as connection:
        served.client.weights.put("w", 2 * W)
        for _ in range(3):
            assert_array_equal(product(ask(connection, ROW)), ROW @ W * 2)
        served.client.weights.delete("w")
        assert ask(connection, ROW).status == 404


def test_an_id_of_its_own_comes_back_every_time(served):
    with settled(served, own := "X-Request-Id: mine\r\n") as connection:
        assert ask(connection, ROW, headers=own).headers["x-request-id"] == "mine"


def test_a_body_may_come_late_and_the_next_request_early(served):
    with settled(served) as connection, connection.makefile("rb") as stream:
        connection.sendall(request(ROW)[:-5])
        time.sleep(0.05)
        last = request(3 * ROW, headers="Connection: close\r\n")
        connection.sendall(request(ROW)[-5:] + request(2 * ROW) + last)
        received = stream.read().split(b"HTTP/1.1 200")[1:]
    assert [text[-12:] for text in received] == [(n * ROW @ W).tobytes() for n in (1, 2, 3)]


@pytest.mark.parametrize("size", [2, 5])
def test_a_crowd_runs_as_one_batch_and_each_gets_its_own_rows(served, size, through_asgi):
    loop = served.server.servers[0]._loop
    with ExitStack() as stack:
        crowd = [stack.enter_context(settled(served)) for _ in range(size)]
        for turn in range(6):
            if turn == 3:  # by now the batch has been prepared
                through_asgi.reset_mock()
                joined = stack.enter_context(
                    mock.patch.object(manager, "joined_inputs", wraps=joined_inputs)
                )
            held = threading.Barrier(2)  # so that all arrive in one turn
            loop.call_soon_threadsafe(lambda held=held: (held.wait(), held.wait()))
            held.wait()
            for n, connection in enumerate(crowd):
                connection.sendall(request(ROW * n + turn))
            held.wait()
            for n, connection in enumerate(crowd):
                assert_array_equal(product(answer_on(connection)), (ROW * n + turn) @ W)
    assert [len(call.args[0]) for call in joined.call_args_list] == [size] * 3
    assert not through_asgi.called


@pytest.mark.parametrize(("weights", "wait"), [("w", 0.6), ("x", 0.3)])
def test_a_deadline_holds_and_does_not_start_again_on_the_long_way(served, weights, wait):
    async def wait_long(*_, ahead=False):
        time.sleep(0 if ahead else wait)

    with settled(served, deadline := "Gemmserve-Deadline: 0.5\r\n") as connection:
        with mock.patch.object(Turns, "take", wait_long):
            assert ask(connection, ROW, weights, deadline).status == 504
        assert ask(connection, ROW, weights, deadline).status == 200


def test_a_full_budget_holds(served):
    with settled(served) as connection:
        budget = served.app.admission.budget
        budget.reserved += budget.limit
        assert ask(connection, ROW).status == 503


def test_an_error_is_worded_as_ever(served):
    with settled(served) as connection:
        with mock.patch.object(Compute, "_report", side_effect=MemoryError):
            refusal = ask(connection, ROW)
        assert (refusal.status, refusal.headers["retry-after"]) == (503, "1")
        assert_array_equal(product(ask(connection, ROW)), ROW @ W)


def test_a_lame_duck_closes_the_connection(served):
    with settled(served) as connection:
        served.server.server_state.lame_duck = True
        answer = ask(connection, ROW)
    assert (answer.status, answer.headers["connection"]) == (200, "close")
