"""Clients that are slow, odd or broken at the level of HTTP itself."""

import gc
import json
import random
import re
import select
import socket
import ssl
import time
import tracemalloc
import urllib.request
from contextlib import ExitStack, suppress

import pytest
import trustme

from gemmserve.service.http.connection import Connection
from gemmserve.service.http.framing import Framing
from gemmserve.service.http.routes import status as status_routes
from gemmserve.service.http.routes import v2
from tests.serving import connect, dial, post, serving, status, wait_until

BODY = b'{"a": [[1, 2]], "b": [[3], [4]]}'
GEMM = f"POST /gemm HTTP/1.1\r\nContent-Length: {len(BODY)}"
PROBE = b"GET /health/live HTTP/1.1\r\n\r\n"
LAST_PROBE = b"GET /health/live HTTP/1.1\r\nConnection: close\r\n\r\n"
CHUNKED = b"POST /gemm HTTP/1.1\r\nTransfer-Encoding: chunked\r\n"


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


def test_an_idle_connection_does_not_keep_a_refused_body(served):
    request = b"POST /nowhere HTTP/1.1\r\nContent-Length: 30000\r\n\r\n" + bytes(30000)
    with ExitStack() as stack:
        tracemalloc.start()
        stack.callback(tracemalloc.stop)
        for _ in range(50):
            (connection := stack.enter_context(dial(served))).sendall(request)
            assert status(connection) == 404
        assert tracemalloc.get_traced_memory()[0] < 50 * len(request)


def test_a_closed_connection_is_freed_at_once(served):
    def count():
        return sum(type(one) is Connection for one in gc.get_objects())

    gc.collect()
    gc.disable()
    try:
        before = count()
        for _ in range(10):
            (connection := dial(served)).sendall(LAST_PROBE)
            assert statuses(connection) == [200]
            (connection := dial(served)).sendall(PROBE + b"nonsense")
            assert statuses(connection) == [200, 400]
        wait_until(lambda: count() <= before, 5)
    finally:
        gc.enable()


def test_a_length_may_have_any_number_of_leading_zeros(tmp_path):
    with serving(tmp_path, threads=1) as served:
        head = f"POST /gemm HTTP/1.1\r\nContent-Length: {len(BODY):05000}"
        assert status(connect(served, head, BODY)) == 200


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
        b"POST /gemm HTTP/1.1\r\nContent-Length: 1\r\nContent-Length: 2\r\n\r\n",
        b"POST /gemm HTTP/1.1\r\nContent-Length:\r\n 1\r\n\r\n",
        b"POST /gemm HTTP/1.1\r\nContent-Length : 1\r\n\r\n",
        b"POST /gemm HTTP/1.1\r\nContent-Length: 1\r\nTransfer-Encoding:\r\n\r\n",
        b"POST /gemm HTTP/1.1\r\nTransfer-Encoding: gzip, chunked\r\n\r\n",
        b"PRI * HTTP/2.0\r\n\r\n",
        b"GET /health HTTP/1.1\n\n",
        b"GET /health HTTP/1.1\r\nA: b\r\n\n" + PROBE,
        b"POST /gemm HTTP/1.1\r\nA: b\nContent-Length: 1\r\n\r\n",
        b"POST /gemm HTTP/1.1\r\nA: b\rContent-Length: 1\r\n\r\n",
        b"POST /gemm HTTP/1.1\r\nA: b\r\n Content-Length: 1\r\n\r\n",
        b"POST /gemm HTTP/1.1\r\nContent-Length: 1\r\nContent-Length: 1\r\n\r\n",
        b"POST /gemm HTTP/1.1\r\nContent-Length: 1, 1\r\n\r\n",
        b"POST /gemm HTTP/1.1\r\nContent-Length: 99999999999999999999\r\n\r\n",
        b"POST /gemm HTTP/1.1\r\nTransfer-Encoding: gzip\r\nTransfer-Encoding: chunked\r\n\r\n",
        CHUNKED + b"Content-Length: 1\r\n\r\n",
        CHUNKED + b"\r\n0\r\n\n" + PROBE,
        CHUNKED + b"\r\n1;a\n{\r\n0\r\n\r\n" + PROBE,
        CHUNKED + b"\r\n1\r\n{..0\r\n\r\n" + PROBE,
    ],
    ids=range(25),
)
def test_broken_http_gets_the_usual_kind_of_error(served, sent):
    (connection := dial(served)).sendall(sent)
    assert last_words(connection) == (400, "unreadable")


def test_a_request_has_one_host(served):
    assert status(connect(served, "GET /health HTTP/1.1\r\nHost: elsewhere")) == 400


def test_an_offer_of_http_2_is_passed_over(served):
    offer = "Connection: Upgrade, HTTP2-Settings, close\r\nUpgrade: h2c\r\nHTTP2-Settings: AAMAAABk"
    assert until_closed(connect(served, f"{GEMM}\r\n{offer}", BODY)).endswith(b"[[11.0]]}}")


def test_stalled_clients_are_let_go(served):
    half_a_head, trickle = dial(served), dial(served)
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
    assert statuses(endless) == [404]
    wait_until(lambda: in_flight(served) == 0)
    with suppress(ConnectionResetError):
        assert len(until_closed(reader)) < 2000 * 2000 * 4
    idle.sendall(LAST_PROBE)
    assert statuses(idle) == [200, 200]


def test_a_stalled_client_does_not_hold_up_a_shutdown(tmp_path):
    with serving(tmp_path, threads=1, stall_timeout=0.1) as served:
        connection = connect(served, f"{GEMM}\r\nExpect: 100-continue")
        assert connection.recv(100).startswith(b"HTTP/1.1 100")
    assert last_words(connection) == (408, "timeout")


def test_an_idle_connection_is_closed_in_the_end(tmp_path):
    with serving(tmp_path, threads=1, idle_timeout=1) as served:
        silent, used = dial(served), connect(served, GEMM, BODY)
        padded = connect(served, GEMM, BODY)
        assert padded.recv(1, socket.MSG_PEEK)
        padded.sendall(b"\r\n")
        assert [statuses(one) for one in (silent, used, padded)] == [[], [200], [200]]


def test_a_slow_but_steady_body_gets_through(served):
    connection = connect(served, f"POST /gemm HTTP/1.0\r\nContent-Length: {(8 << 16) + len(BODY)}")
    for _ in range(8):
        connection.sendall(b" " * (1 << 16))
        time.sleep(0.2)
    connection.sendall(BODY)
    assert statuses(connection) == [200]


def test_a_large_body_that_stalls_is_let_go(served):
    connection = connect(served, "POST /gemm HTTP/1.1\r\nContent-Length: 900000", b" " * 600_000)
    assert last_words(connection) == (408, "timeout")


def test_large_bodies_that_follow_each_other_are_kept_apart(served):
    def request(number, last=""):
        body = b'{"a": [[%d]],%s"b": [[1]]}' % (number, b" " * 700_000)
        return f"POST /gemm HTTP/1.1\r\n{last}Content-Length: {len(body)}\r\n\r\n".encode() + body

    sent = request(1) + request(2) + request(3, "Connection: close\r\n")
    (connection := dial(served)).sendall(sent)
    assert re.findall(rb"\[\[(\d)", until_closed(connection)) == [b"1", b"2", b"3"]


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


def test_a_refused_body_may_be_slow_but_not_pause_for_long(tmp_path, monkeypatch):
    monkeypatch.setattr("gemmserve.service.http.connection._LONGEST_PAUSE", 0.5)
    with serving(tmp_path, threads=1, max_json_size=10, stall_timeout=100) as served:
        slow, paused = connect(served, GEMM), connect(served, GEMM)
        for byte in BODY:
            time.sleep(0.01)
            slow.sendall(bytes([byte]))
        slow.sendall(LAST_PROBE)
        assert (statuses(slow), statuses(paused)) == ([413, 200], [413])


def test_a_body_that_breaks_after_its_answer_gets_no_second(served):
    connection = connect(served, "POST /nowhere HTTP/1.1\r\nTransfer-Encoding: chunked")
    assert connection.recv(1, socket.MSG_PEEK)
    connection.sendall(b"nonsense\r\n\r\n" + PROBE)
    assert statuses(connection) == [404]


@pytest.mark.parametrize("line", ["POST /nowhere", "GET /health/live"])
def test_a_body_that_is_never_read_is_not_taken_for_a_request(served, line):
    chunks = b"%x\r\n%s\r\n0\r\n\r\n" % (len(PROBE), PROBE)
    for field, body in (
        (f"Content-Length: {len(PROBE)}", PROBE),
        ("Transfer-Encoding: chunked", chunks),
    ):
        connection = connect(served, f"{line} HTTP/1.1\r\n{field}", body + LAST_PROBE)
        assert statuses(connection)[1:] == [200]


def test_http_1_0_is_not_told_to_continue(served):
    connection = connect(served, GEMM.replace("1.1", "1.0") + "\r\nExpect: 100-continue", BODY)
    assert statuses(connection) == [200]


def test_a_body_that_was_never_sent_is_not_awaited(served):
    head = "POST /gemm HTTP/1.1\r\nContent-Length: 2000000\r\nExpect: 100-continue"
    assert last_words(connect(served, head)) == (413, "too_large")


def test_pipelining_is_answered_in_order(served):
    (connection := dial(served)).sendall(f"{GEMM}\r\n\r\n".encode() + BODY + PROBE + b"nonsense")
    assert statuses(connection) == [200, 200, 400]
    (connection := dial(served)).sendall(PROBE * 50 + LAST_PROBE)
    assert statuses(connection) == [200] * 51


@pytest.mark.parametrize("seed", range(20))
def test_repeated_heads_frame_their_bodies_however_they_arrive(seed):
    line, pick = b"POST /gemm HTTP/1.1\r\n", random.Random(seed)
    kinds = [  # as sent, and then the head and the body as taken
        (line + b"Content-Length: 2\r\n\r\nab", line + b"\r\n", b"ab"),
        (line + b"Content-Length: 2\r\nA: b\r\n\r\ncd", line + b"A: b\r\n\r\n", b"cd"),
        (line + b"Content-Length: 29\r\n\r\n" + PROBE, line + b"\r\n", PROBE),
        (CHUNKED + b"\r\n1\r\ne\r\n0\r\n\r\n", line + b"\r\n", b"e"),
        (PROBE, PROBE, b""),
    ]
    requests = [kind for kind in pick.choices(kinds, k=30) for _ in range(pick.randint(1, 3))]
    unsent, framing, taken = b"".join(sent for sent, *_ in requests), Framing(4096), []
    while unsent:
        size = pick.choice([1, 7, 40, 200])
        framing.held += unsent[:size]
        unsent = unsent[size:]
        while True:
            if framing.has_body:
                taken[-1][1] += framing.take_body()
            if framing.has_body or not (head := framing.take_head()):
                break
            taken.append([head, b""])
    assert taken == [parts for _, *parts in requests]


def test_pipelined_requests_are_not_read_far_ahead(served, monkeypatch):
    take_head, held = Framing.take_head, []
    monkeypatch.setattr(
        Framing, "take_head", lambda self: held.append(len(self.held)) or take_head(self)
    )
    with dial(served) as connection:
        connection.setblocking(False)
        unsent = memoryview(PROBE * 300_000)
        while len(held) < 200:
            with suppress(BlockingIOError):
                unsent = unsent[connection.send(unsent) :]
            time.sleep(0.001)
    assert max(held) < 1 << 20


def test_nothing_is_answered_behind_a_connections_last_answer(served, caplog):
    connection = connect(served, f"{GEMM}\r\nConnection: close", BODY + PROBE + b"broken\0")
    assert (statuses(connection), caplog.text) == ([200], "")


def test_a_body_that_was_invited_leaves_the_connection_usable(served):
    connection = connect(served, f"{GEMM}\r\nExpect: 100-continue")
    assert connection.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
    connection.sendall(BODY + LAST_PROBE)
    assert statuses(connection) == [200, 200]


def test_a_chunked_body_may_be_cut_anywhere(served):
    head = "POST /gemm HTTP/1.1\r\nTransfer-Encoding: chunked"
    chunks = b"".join(b"1\r\n%c\r\n" % byte for byte in BODY) + b"0\r\nA: b\r\n\r\n"
    connection = connect(served, head)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    for byte in chunks:
        connection.send(bytes([byte]))
    assert connection.recv(4096).endswith(b"[[11.0]]}}")
    connection.sendall(f"{head}\r\nHost: localhost\r\n\r\n".encode() + chunks + LAST_PROBE)
    assert statuses(connection) == [200, 200]


def test_a_slow_reader_gets_all_of_a_last_answer_over_tls(tmp_path):
    ours = tmp_path / "ours.pem"
    (authority := trustme.CA()).issue_cert("::1").private_key_and_cert_chain_pem.write_to_path(ours)
    authority.configure_trust(context := ssl.create_default_context())
    body = json.dumps({"a": [[1]] * 1500, "b": [[1] * 1000]}).encode().ljust(600_000)
    head = b"POST /gemm HTTP/1.1\r\nContent-Length: %d\r\n\r\n" % len(body)
    with serving(tmp_path / "store", threads=1, ssl_certfile=ours, idle_timeout=1) as served:
        with context.wrap_socket(dial(served), server_hostname="::1") as connection:
            connection.sendall(head + body + head.replace(b"1.1", b"1.0") + body)
            received = bytearray()
            while piece := connection.recv(1 << 14):
                received += piece
                time.sleep(0.001)
        assert received.count(b"HTTP/1.1 200") == received.count(b"]]}}") == 2


def test_a_head_that_only_uvicorn_refuses_ends_its_connection(served):
    with connect(served, "POST http://localhost HTTP/1.1\r\nContent-Length: 9999") as connection:
        assert connection.recv(12) == b"HTTP/1.1 400"
        with pytest.raises(ConnectionError):
            wait_until(lambda: not connection.send(b" "), 10)


def test_an_answer_to_head_has_no_body(served):
    (connection := dial(served)).sendall(b"HEAD /openapi.json HTTP/1.1\r\n\r\n" + LAST_PROBE)
    assert until_closed(connection).split(b"\r\n\r\n")[1].startswith(b"HTTP/1.1 200")


def test_probes_take_head(served):
    paths = (*status_routes.PROBES, *v2.PROBES)
    assert {served.http.head(path).status_code for path in paths} == {200}
