"""Small requests that ask for much, and memory that no budget would see."""

import gc
import json
import mmap
import tempfile
import threading
import tracemalloc
import weakref
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import onnx.parser
import pytest

from gemmserve.engine.compile.form import split
from gemmserve.engine.ops import OPERATORS
from gemmserve.service.http import uploads
from gemmserve.service.wire import media, npy
from tests.fuzz.seeds import UPLOADS
from tests.fuzz.subject import Request, subject
from tests.serving import connect, serving, status, wait_until

MANY = 10**8


@pytest.fixture(scope="module")
def app():
    with subject(UPLOADS, threads=1) as app:
        yield app


@contextmanager
def allocating_little():
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < 32 << 20
    finally:
        tracemalloc.stop()


def int8(*shape):
    return {"dtype": "int8", "shape": shape, "scale": 0.01}


def lstm(cells):
    fields = {"input": int8(1, 1), "output_state_in": {"scale": 2**-7}}
    fields |= {"cell_state_in": {"scale": 2**-12}, "projection_weights": int8(1, cells)}
    for gate in ("forget", "cell", "output"):
        fields |= {f"{part}_to_{gate}_weights": int8(cells, 1) for part in ("input", "recurrent")}
        fields[f"{gate}_gate_bias"] = {"dtype": "int32", "shape": [cells]}
    return fields | {"hidden_state_scale": 0.01}


@pytest.mark.parametrize(
    ("operator", "fields"),
    [
        ("gemm", {"a": {"shape": [1, 1]}, "b": {"shape": [1, MANY]}, "alpha": 2}),
        ("gemm", {"a": int8(1, 1), "b": int8(1, MANY), "output": {"dtype": "int8", "scale": 1}}),
        ("conv", {"input": int8(1, 1, 1, 1), "weights": int8(MANY, 1, 1, 1) | {"zero_point": 1}}),
        ("qlstm", lstm(MANY // 10)),
    ],
)
def test_a_description_cannot_ask_for_a_scale_for_each_of_many_channels(app, operator, fields):
    with allocating_little():
        status, body = app.ask(
            Request(f"POST /{operator}/validate", {}, json.dumps(fields).encode())
        )
    assert (status, b"max-scratch-size" in body) == (413, True)


@pytest.mark.parametrize(
    "nodes",
    [
        "y = AveragePool <kernel_shape = [1, 1]> (x)",
        "n = Constant <value_ints = [8000000]> () i = ConstantOfShape <value = int64[1] {0}> (n) "
        "y = Gather (x, i)",
    ],
)
def test_nor_can_a_model(app, nodes):
    head = '<ir_version: 10, opset_import: ["": 21]> g (float[1, 1, 4000, 4000] x) => (y)'
    model = onnx.parser.parse_model(f"{head} {{ {nodes} }}").SerializeToString()
    with allocating_little():
        assert app.ask(Request("PUT /models/x", {}, model))[0] in (413, 422)


@pytest.mark.parametrize("padded", [{"device": "cpu" + " " * 10**6}, {"b": "w" + " " * 10**6}])
def test_a_plan_counts_the_text_that_it_keeps(server, padded):
    server.client.weights.put("w", [[1]])
    form, _ = split(OPERATORS["gemm"], {"a": [[1]], "b": [[1]], **padded})
    assert server.core.plans.get(form).nbytes > 10**6


@pytest.mark.parametrize("b", [[[1], [2]], {"dtype": "int8", "data": [[1]], "scale": 1}])
def test_a_refused_request_is_freed_at_once(app, monkeypatch, b):
    """One fails as it is planned, and the other as it runs."""
    held = []

    def spy(*arguments):
        form, arrays = split(*arguments)
        held.extend(map(weakref.ref, arrays))
        return form, arrays

    monkeypatch.setattr("gemmserve.service.pipeline.pipeline.split", spy)
    body = json.dumps({"a": {"dtype": "float32", "data": [["NaN"]]}, "b": b}).encode()
    gc.disable()
    try:
        assert app.ask(Request("POST /gemm", {}, body))[0] == 422
        wait_until(lambda: held and not any(array() is not None for array in held), 5)
    finally:
        gc.enable()


def test_conversions_count_against_the_budget(tmp_path):
    def file(dtype):
        return b"".join(npy.encode(np.ones((1 << 20, 1), dtype)))

    with serving(tmp_path, max_in_flight_size="12MiB") as served:
        head = f"POST /gemm HTTP/1.1\r\nContent-Type: {media.SAFETENSORS}\r\nContent-Length: "
        with connect(served, f"{head}{7 << 20}"):
            wait_until(lambda: served.app.pipeline.budget.reserved)
            assert served.http.put("/weights/w", content=file("i1")).is_success
            assert served.http.put("/weights/w", content=file("f2")).status_code == 503
            fields = {"input": file("f2")}
            assert served.http.post("/requantize", files=fields).status_code == 503


def test_what_is_larger_than_the_budget_still_passes_on_a_busy_server(tmp_path):
    file = b"".join(npy.encode(np.ones(1 << 22, "f8")))
    with serving(tmp_path, max_in_flight_size="12MiB") as served:
        assert served.http.put("/weights/w", content=file).is_success
        with connect(served, "POST /gemm HTTP/1.1\r\nContent-Length: 1000"):
            wait_until(lambda: served.app.pipeline.budget.reserved)
            assert served.http.put("/weights/w", content=file).is_success
            assert served.http.get("/weights/w", headers={"accept": media.NPY}).is_success


@pytest.mark.parametrize(
    ("path", "start", "code"),
    [("/weights/w", b"[", 413), ("/weights/w", b"PK\x03\x04", 415), ("/models/m", b"\x08", 413)],
)
def test_a_hopeless_upload_is_refused_by_its_start(server, path, start, code):
    head = f"PUT {path} HTTP/1.1\r\nContent-Length: {3 << 30}"
    assert status(connect(server, head, start.ljust(4 << 20))) == code


@pytest.mark.parametrize(
    ("line", "size", "header", "code"),
    [
        ("PUT /models/m", 3 << 30, "", 413),
        ("PUT /models/m", 5 << 30, f"Content-Type: {media.SAFETENSORS}", 413),
        ("PUT /models/m", 9, "If-Match: junk", 422),
        ("PUT /weights/w", 5 << 30, "", 413),
        ("PUT /weights/w", 40 << 20, f"Content-Type: {media.JSON}", 413),
        ("PUT /weights/w", 9, "Content-Type: text/csv", 415),
        ("POST /gemm", 40 << 20, "", 413),
        ("POST /gemm", 300 << 20, f"Content-Type: {media.SAFETENSORS}", 413),
        ("POST /gemm", 9, "Gemmserve-Deadline: soon", 422),
        ("POST /v2/models/m/infer", 50 << 20, f"Inference-Header-Content-Length: {40 << 20}", 413),
    ],
)
def test_a_body_is_not_invited_past_a_limit(server, line, size, header, code):
    head = f"{line} HTTP/1.1\r\nContent-Length: {size}\r\nExpect: 100-continue\r\n{header}"
    assert status(connect(server, head.strip())) == code


def test_an_uploads_file_is_not_opened_or_freed_on_the_event_loop(tmp_path, monkeypatch):
    threads = []

    def note():
        threads.append(threading.current_thread().name)

    def opening(**options):
        note()
        return tempfile.TemporaryFile(**options)

    def mapping(*arguments, **options):
        weakref.finalize(mapped := mmap.mmap(*arguments, **options), note)
        return mapped

    monkeypatch.setattr(uploads, "tempfile", SimpleNamespace(TemporaryFile=opening))
    monkeypatch.setattr(uploads, "mmap", SimpleNamespace(mmap=mapping, PROT_READ=mmap.PROT_READ))
    with serving(tmp_path, threads=1) as served:
        served.client.weights.put("w", np.ones(5 << 20, np.int8))
        wait_until(lambda: len(threads) == 3)
    assert all(name.startswith("offload") for name in threads)
