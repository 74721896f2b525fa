"""Health probes, as an orchestrator sends them: each on a new connection."""

from __future__ import annotations

import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing import Pipe, Process
from multiprocessing.connection import Connection

from benchmarks.harness.server import HOST, Server
from benchmarks.serving.raw_http import http_request

_PERIOD = 0.05  # seconds


@contextmanager
def probing(server: Server) -> Iterator[list[float]]:
    """Afterwards, the milliseconds that each probe took. They come from a process of their own."""
    probes: list[float] = []
    ours, theirs = Pipe()
    prober = Process(target=_keep_probing, args=[server.port, theirs], daemon=True)
    prober.start()
    theirs.close()  # so that its failure ends our wait
    ours.recv()
    try:
        yield probes
    finally:
        ours.send("stop")
        probes += ours.recv()
        prober.join()


def _keep_probing(port: int, pipe: Connection) -> None:
    pipe.send(_probe(port))
    probes = [_probe(port)]
    while not pipe.poll(_PERIOD):
        probes.append(_probe(port))
    pipe.send(probes)


def _probe(port: int) -> float:
    start = time.perf_counter()
    with socket.create_connection((HOST, port), timeout=60) as connection:
        connection.sendall(http_request("GET /health/ready"))
        assert connection.recv(4096).startswith(b"HTTP/1.1 200")
    return (time.perf_counter() - start) * 1000
