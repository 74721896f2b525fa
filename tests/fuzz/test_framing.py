"""Damaged HTTP, sent to a real socket in odd pieces."""

import logging
import random
import re
import socket
from contextlib import suppress

from tests.kernels.cases.draw import SCALE
from tests.serving import dial, serving, wait_until

BODY = b'{"a": [[1]], "b": [[1]]}'
REQUESTS = [
    b"GET /health/live?a=%20 HTTP/1.1\r\nHost: localhost\r\nX-Request-Id: a\r\n\r\n",
    b"GET /weights/w%2Fk HTTP/1.0\r\nAccept: application/json;q=0.5\r\n\r\n",
    b"POST /gemm HTTP/1.1\r\nGemmserve-Deadline: 10\r\nContent-Length: 24\r\n\r\n" + BODY,
    b"POST /gemm HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n18\r\n%s\r\n0\r\nA: b\r\n\r\n"
    % BODY,
    b"PUT /weights/w HTTP/1.1\r\nExpect: 100-continue\r\nContent-Length: 3\r\n\r\n[1]",
    b"POST /gemm HTTP/1.1\r\nConnection: upgrade\r\nUpgrade: h2c\r\nContent-Length: 24\r\n\r\n"
    + BODY,
]
WORDS = [
    b"",
    b"\r\n",
    b"\n",
    b" ",
    b":",
    b"%",
    b"/",
    b"*",
    b"\0",
    b"\xff",
    b"%ff",
    b"-1",
    b"9" * 30,
]


def test_no_damage_gets_a_500_or_keeps_anything(tmp_path, caplog):
    rng, statuses = random.Random(0), set()
    with serving(tmp_path, threads=1) as served:
        for _ in range(round(300 * SCALE)):
            data = b"".join(rng.choices(REQUESTS, k=rng.randint(1, 3)))
            at, new = rng.randrange(len(data)), rng.choice([*WORDS, rng.randbytes(1)])
            data = data[:at] + new + data[at + rng.choice([0, 1, 5]) :]
            cut, received = rng.randrange(len(data)), b""
            with dial(served) as connection, suppress(ConnectionError):
                connection.sendall(data[:cut])
                connection.sendall(data[cut:])
                connection.settimeout(0.01)
                with suppress(TimeoutError):
                    received = connection.recv(1 << 16)
                connection.settimeout(30)
                with suppress(OSError):  # the server may have reset it already
                    connection.shutdown(socket.SHUT_WR)
                while more := connection.recv(1 << 16):
                    received += more
            statuses.update(map(int, re.findall(rb"HTTP/1.1 (\d+)", received)))
        wait_until(lambda: not served.app.pipeline.budget.reserved)
        assert served.http.post("/gemm", content=BODY).is_success
    assert {200, 400, 404} <= statuses and 500 not in statuses
    assert not [record for record in caplog.records if record.levelno >= logging.ERROR]
