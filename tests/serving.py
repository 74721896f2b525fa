"""Engines and servers for tests: in this process on any backend, or as a real process."""

import json
import os
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from dataclasses import dataclass
from unittest import mock
from urllib.parse import urlsplit

import httpx2
import uvicorn
from uvicorn.protocols.http.auto import AutoHTTPProtocol

from gemmserve import Client, Engine
from gemmserve.engine.api.core import Core
from gemmserve.engine.runtime.device import Device
from gemmserve.engine.runtime.forecast import Rates
from gemmserve.service.app import create_app
from gemmserve.service.http.middleware import Middleware
from gemmserve.service.server import listen, new_server, url_of
from gemmserve.service.settings import ServerSettings

RATES = Rates(overhead=1e-5, integer=1e11, floating=5e10, memory=1e10, transfer=1e12)


class BorrowedDevice(Device):
    """A device on a backend that outlives it, with stated rates in place of measured ones."""

    def __init__(self, backend, id="cpu", slots=2, budget=1 << 30, rates=RATES):
        super().__init__(id, "borrowed", slots, budget)
        self.kind = id.partition(":")[0]
        self.rates = rates
        self._borrowed = backend

    def open(self):
        return self._borrowed

    def start(self):
        self.backend, self.problem = self.open(), None

    def close(self):
        self.pool.discard()

    def details(self):
        return {}


def engine_with(*devices, **settings):
    with mock.patch("gemmserve.engine.api.engine.Core", lambda checked: Core(checked, devices)):
        return Engine(**settings)


@dataclass
class Served:
    url: str
    http: httpx2.Client
    client: Client
    core: Core | None = None
    app: Middleware | None = None
    server: uvicorn.Server | None = None
    process: subprocess.Popen | None = None
    grpc: str | None = None  # its target


@contextmanager
def _connected(url, **more):
    with (
        httpx2.Client(base_url=url, timeout=60, trust_env=False, verify=False) as http,
        Client(url) as client,
    ):
        yield Served(url, http, client, **more)


@contextmanager
def serving(store, devices=None, plain=False, **settings):
    """A server on a thread of this process. A `plain` one offers only ASGI, as Ray does."""
    settings = ServerSettings(**{"port": 0, "store": store, "devices": "cpu", **settings})
    core = Core(settings, devices)
    server = new_server(app := create_app(settings, core), settings)
    if plain:
        server.config.http_protocol_class = AutoHTTPProtocol
    with listen(settings) as listener:
        url = url_of(listener)
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        try:
            wait_until(lambda: server.started)
            target = server.grpc and server.grpc.target
            with _connected(url, core=core, app=app, server=server, grpc=target) as served:
                yield served
        finally:
            server.should_exit = True
            thread.join()


@contextmanager
def server_process(store, *flags, env=None):
    """`gemmserve serve`, as a user starts it. Its log is beside the store."""
    log = store.with_suffix(".log")
    command = [sys.executable, "-m", "gemmserve", "serve", "--port=0", f"--store={store}", *flags]
    with log.open("wb") as file:
        process = subprocess.Popen(command, stderr=file, env={**os.environ, **(env or {})})
    try:
        wait_until(lambda: b'"url"' in log.read_bytes() or process.poll() is not None, 120)
        assert process.poll() is None, log.read_text()
        url = next(json.loads(line) for line in log.read_text().splitlines() if '"url"' in line)
        with _connected(url["url"], process=process, grpc=url.get("grpc")) as served:
            yield served
    finally:
        process.kill()
        process.wait()


def dial(served):
    address = urlsplit(served.url)
    return socket.create_connection((address.hostname, address.port), timeout=30)


def connect(served, head, body=b""):
    connection = dial(served)
    connection.sendall(f"{head}\r\nHost: localhost\r\n\r\n".encode() + body)
    return connection


def post(served, fields):
    body = json.dumps(fields).encode()
    return connect(served, f"POST /gemm HTTP/1.1\r\nContent-Length: {len(body)}", body)


def status(connection):
    with connection:
        return int(connection.recv(4096).split()[1])


def wait_until(condition, seconds=30):
    end = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < end, "the condition never held"
        time.sleep(0.005)
