"""Clients that are slow, odd or broken at the level of HTTP itself."""

import asyncio
import json
import re
import select
import socket
import time
import urllib.request
from contextlib import ExitStack, suppress

import pytest
import uvloop

from gemmserve.service.acceptor import Acceptor
from tests.serving import connect, dial, post, serving, wait_until

BODY = b'{"a": [[1, 2]], "b": [[3], [4]]}'
GEMM = f"POST /gemm HTTP/1.1\r\nContent-Length: {len(BODY)}"
PROBE = b"GET /health/live HTTP/1.1\r\n\r\n"


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    limits = {"stall_timeout": 0.5, "max_header_size": "4KiB", "max_request_size": "1MiB"}
    with serving(tmp_path_factory.mktemp("store"), threads=1, **limits) as served:
        yield served


def until_closed(connection):
    with connection, connection.makefile("rb") as stream:
        return stream.read()


def statuses(connection):
    return [int(code) for code in re.findall(rb"HTTP/1.1 (\d+)", until_closed(connection))]


def last_words(connection):
    head, _, body = until_closed(connection).partition(b"\r\n\r\n")
    assert b"connection: close" in head
    return int(head.split()[1]), json.loads(body)["code"]


def in_flight(served):
    return float(
        re.search(r"\ngemmserve_in_flight_bytes (.*)", served.http.get("/metrics").text)[1]
    )


@pytest.mark.parametrize(
    "sent",
    [
        b"GET /" + b"x" * 5000 + b" HTTP/1.1\r\n\r\n",
        b"GET / HTTP/1.1\r\n" + b"a: b\r\n" * 1000 + b"\r\n",
        b"GET / HTTP/1.1\r\nendless: " + b"x" * 3_000_000,
        b"POST /gemm HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n0\r\nt: " + b"x" * 3_000_000,
    ],
    ids=["url", "many", "endless", "trailer"],
)
def test_a_large_head_is_refused(served, sent):
    (connection := dial(served)).sendall(sent)
    assert last_words(connection) == (431, "header_too_large")


def test_a_body_does_not_count_as_head(served):
    assert served.http.post("/gemm", content=BODY + b" " * 500_000).is_success


@pytest.mark.parametrize(
    "sent",
    [
        b"\x16\x03\x01\x02\x00\x01",
        b"GET /\xff HTTP/1.1\r\n\r\n",
        b"CONNECT localhost:1 HTTP/1.1\r\n\r\n",
        b"POST /gemm HTTP/1.1\r\nContent-Length: -1\r\n\r\n",
        b"POST /gemm HTTP/1.1\r\nContent-Length: 1\r\nTransfer-Encoding: chunked\r\n\r\n",
        b"POST /gemm HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n1\r\n{\r\nnonsense\r\n",
    ],
    ids=range(6),
)
def test_broken_http_gets_the_usual_kind_of_error(served, sent):
    (connection := dial(served)).sendall(sent)
    assert last_words(connection) == (400, "unreadable")


def test_an_offer_of_http_2_is_passed_over(served):
    offer = "Connection: Upgrade, HTTP2-Settings, close\r\nUpgrade: h2c\r\nHTTP2-Settings: AAMAAABk"
    assert until_closed(connect(served, f"{GEMM}\r\n{offer}", BODY)).endswith(b"[[11.0]]}}")


def test_stalled_clients_are_let_go(served):
    silent, half_a_head, trickle = dial(served), dial(served), dial(served)
    half_a_head.sendall(b"GET /health HTTP/1.1\r\n")
    trickle.sendall(b"POST /gemm HTTP/1.1\r\nContent-Length: 10000\r\n\r\n")
    endless = connect(served, "POST /nowhere HTTP/1.1\r\nContent-Length: 999999999")
    idle = dial(served)
    idle.sendall(PROBE)
    reader = post(served, {"a": [[1]] * 2000, "b": [[1] * 2000]})
    assert reader.recv(12) == b"HTTP/1.1 200"
    while not select.select([trickle], [], [], 0.05)[0]:
        trickle.send(b" ")
    assert last_words(half_a_head) == last_words(trickle) == (408, "timeout")
    assert (statuses(silent), statuses(endless)) == ([], [404])
    wait_until(lambda: in_flight(served) == 0)
    with suppress(ConnectionResetError):
        assert len(until_closed(reader)) < 2000 * 2000 * 4
    idle.sendall(PROBE.replace(b"\r\n\r\n", b"\r\nConnection: close\r\n\r\n"))
    assert statuses(idle) == [200, 200]


def test_a_slow_but_steady_body_gets_through(served):
    connection = connect(served, f"POST /gemm HTTP/1.0\r\nContent-Length: {(8 << 16) + len(BODY)}")
    for _ in range(8):
        connection.sendall(b" " * (1 << 16))
        time.sleep(0.2)
    connection.sendall(BODY)
    assert statuses(connection) == [200]


def test_a_refused_body_leaves_the_connection_usable(served):
    connection = connect(served, "POST /gemm HTTP/1.1\r\nContent-Length: 2000000", b" " * 2_000_000)
    connection.sendall(f"{GEMM}\r\nConnection: close\r\n\r\n".encode() + BODY)
    assert statuses(connection) == [413, 200]


@pytest.mark.parametrize("early", [0, 1000])
@pytest.mark.parametrize("size", [1_100_000, 9_000_000])
def test_what_follows_its_answer_is_skipped_to_the_byte(served, size, early):
    body = (PROBE * (size // len(PROBE) + 1))[:size]
    connection = connect(served, f"POST /gemm HTTP/1.1\r\nContent-Length: {size}", body[:early])
    assert connection.recv(1, socket.MSG_PEEK)
    connection.sendall(body[early:] + f"{GEMM}\r\nConnection: close\r\n\r\n".encode() + BODY)
    assert statuses(connection) == [413, 200]


def test_a_client_that_sends_all_before_it_reads_learns_why(served):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with pytest.raises(urllib.error.HTTPError) as caught:
        direct.open(f"{served.url}/gemm", b" " * 20_000_000)
    with caught.value as answer:
        assert json.load(answer)["code"] == "too_large"


def test_a_body_that_was_never_sent_is_not_awaited(served):
    head = "POST /gemm HTTP/1.1\r\nContent-Length: 2000000\r\nExpect: 100-continue"
    assert last_words(connect(served, head)) == (413, "too_large")


def test_pipelining_is_answered_in_order_and_bounded(served):
    (connection := dial(served)).sendall(f"{GEMM}\r\n\r\n".encode() + BODY + PROBE + b"nonsense")
    assert statuses(connection) == [200, 200]
    (connection := dial(served)).sendall(PROBE * 1000)
    assert statuses(connection) == [200] * 257


def test_nothing_is_answered_behind_a_connections_last_answer(served, caplog):
    with connect(
        served, f"{GEMM}\r\nExpect: 100-continue", BODY + PROBE + b"broken\0"
    ) as connection:
        received = b"".join(iter(lambda: connection.recv(4096), b""))
    assert served.http.get("/health/live").is_success
    assert (received.count(b"HTTP/1.1 200"), caplog.text) == (1, "")


def test_waiting_connections_are_accepted_together_and_a_probe_first():
    made = []

    class Noted(asyncio.Protocol):
        def connection_made(self, transport):
            made.append(transport)

    async def turns_to_accept(listener):
        acceptor, turns = Acceptor(listener, Noted, None, 1, lambda: None), 0
        while len(made) < 100:
            await asyncio.sleep(0)
            turns += 1
        assert made[0].get_extra_info("socket").getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)
        assert made[0].get_extra_info("peername") == probe.getsockname()
        acceptor.close()
        for transport in made:
            transport.close()
        await acceptor.wait_closed()
        return turns

    with socket.create_server(("127.0.0.1", 0), backlog=128) as listener, ExitStack() as clients:
        for start in [b"POST", b""] * 49 + [b"PUT", b"GET"]:
            probe = clients.enter_context(socket.create_connection(listener.getsockname()))
            probe.sendall(start)
        assert uvloop.run(turns_to_accept(listener)) < 20
