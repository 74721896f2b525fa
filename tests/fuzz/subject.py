"""The whole application, called without a socket, and what counts as a fault in its answers."""

import json
import math
import time
from contextlib import contextmanager
from typing import NamedTuple
from urllib.parse import unquote

import numpy as np
import uvloop

from gemmserve.engine.api.core import Core
from gemmserve.service.app import create_app
from gemmserve.service.settings import ServerSettings

# So low that any long or large work has slipped past them.
LIMITS = {"max_output_size": "1MiB", "max_scratch_size": "8MiB", "max_operations": 2e7}
_SLOW = 5  # seconds of processor time
_LONGEST_ERROR = 8192


class Request(NamedTuple):
    line: str  # such as "POST /gemm"
    headers: dict[str, str]
    body: bytes

    def dump(self):
        """As the fuzzer keeps it: a line of JSON, and then the body."""
        return json.dumps([self.line, self.headers]).encode() + b"\n" + self.body

    @classmethod
    def load(cls, data):
        head, _, body = data.partition(b"\n")
        return cls(*json.loads(head), body)


class Subject:
    def __init__(self, app, loop):
        self._app, self._loop = app, loop

    def attempt(self, request):
        """The status and the body. A model that was accepted is also run, and weights are read."""
        status, body = self.ask(request)
        method, _, path = request.line.partition("?")[0].partition(" ")
        if (method, status) == ("PUT", 200):
            download = Request(f"GET {path}", {"accept": "application/x-safetensors, */*"}, b"")
            described = self.ask(download)
            if path.startswith("/models"):
                self._infer(path, json.loads(body)["inputs"])
            else:
                assert described[0] == 200, described
        return status, body

    def ask(self, request):
        start = time.process_time()
        status, body = self._loop.run_until_complete(self._call(request))
        assert time.process_time() - start < _SLOW, "it took too long"
        assert status == 200 or 400 <= status < 500, body
        if status != 200:
            error = json.loads(body)
            if request.line.startswith("POST /v1/embeddings"):
                assert error["error"].keys() == {"message", "type", "param", "code"}, body
            else:
                assert error.keys() - {"error_type"} == {"error", "code", "field"}, body
            assert len(body) < _LONGEST_ERROR, body
        return status, body

    def _infer(self, path, specs):
        inputs, total = [], 0
        for name, spec in specs.items():
            shape = [3 if length < 0 else length for length in spec["shape"]]
            size = math.prod(shape) * np.dtype(spec["dtype"]).itemsize
            datatype, total = spec["dtype"].replace("float", "fp").upper(), total + size
            described = {"name": name, "datatype": datatype, "shape": shape}
            inputs.append(described | {"parameters": {"binary_data_size": size}})
        if total < 1 << 20:
            text = json.dumps({"inputs": inputs}).encode()
            data = (b"\x10\x83\xc7\x3f\xff\x00\x91\xbf\x7f" * total)[:total]
            headers = {"inference-header-content-length": str(len(text))}
            self.ask(Request(f"POST /v2{path}/infer", headers, text + data))

    async def _call(self, request):
        method, _, target = request.line.partition(" ")
        path, _, query = target.partition("?")
        headers = {**request.headers, "content-length": str(len(request.body))}
        scope = {
            "type": "http",
            "method": method,
            "path": unquote(path),
            "query_string": query.encode(),
            "headers": [(name.encode(), value.encode()) for name, value in headers.items()],
        }
        unread, sent = [{"type": "http.request", "body": request.body}], []

        async def receive():
            return unread.pop() if unread else await self._loop.create_future()

        async def send(message):
            sent.append(message)

        await self._app(scope, receive, send)
        return sent[0]["status"], b"".join(message["body"] for message in sent[1:])


@contextmanager
def subject(uploads, devices=None, **settings):
    """An application that keeps its store in memory, and has had these uploads."""
    settings = ServerSettings(**{"store": None, "devices": "cpu", **LIMITS, **settings})
    core, loop = Core(settings, devices), uvloop.new_event_loop()
    try:
        started = Subject(create_app(settings, core), loop)
        for upload in uploads:
            status, body = started.ask(upload)
            assert status == 200, body
        yield started
    finally:
        core.close()
        loop.run_until_complete(loop.shutdown_default_executor())
        loop.close()
