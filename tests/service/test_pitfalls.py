"""Faults that similar systems have shipped. Device faults are in test_faults.py."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from gemmserve import Tensor
from gemmserve.kernels.cpu import CpuBackend
from gemmserve.service.wire import json as wire_json
from tests.engine.faults import ScriptedDevice
from tests.serving import connect, post, server_process, serving, status, wait_until

UNIT = {"dtype": "uint8", "scale": 1}


def u8(data, scale=1, zero_point=0):
    return Tensor(np.uint8(data), scale, zero_point)


class TestArithmetic:
    def test_no_16_bit_saturation(self, each_server):
        assert each_server.client.gemm(u8([[255, 255]]), np.int8([[127], [127]])).data == 64770

    def test_zero_points_are_subtracted(self, each_server):
        assert each_server.client.gemm(u8([[130]], 1, 128), u8([[5]], 1, 2)).data == 6

    def test_results_clamp_and_do_not_wrap(self, each_server):
        assert each_server.client.gemm(u8([[200]]), u8([[200]]), output=UNIT).data == 255

    def test_each_rule_has_one_answer_for_a_quarter(self, each_server):
        answers = {
            rule: each_server.client.gemm(
                u8([[1]]), u8([[1]], 0.25), output=UNIT, rounding=rule
            ).data
            for rule in ("double_f32", "double", "single", "float")
        }
        assert answers == {"double_f32": 1, "double": 1, "single": 0, "float": 0}

    def test_padding_holds_the_zero_point(self, each_server):
        image, filters = u8(np.full((1, 3, 4, 4), 128), 1, 128), u8(np.full((2, 3, 3, 3), 9))
        got = each_server.client.conv(image, filters, pads=2, output=UNIT | {"zero_point": 77})
        assert_array_equal(got.data, np.full((1, 2, 6, 6), 77))

    def test_concatenation_requantizes(self, each_server):
        assert each_server.client.concat([u8([10], 2), u8([10])], axis=0).data.tolist() == [10, 5]

    def test_tile_remainders(self, each_server):
        rng = np.random.default_rng(0)
        a, b = rng.integers(0, 256, (17, 65), np.uint8), rng.integers(-128, 128, (65, 500), np.int8)
        assert_array_equal(each_server.client.gemm(a, b).data, a.astype(int) @ b)

    def test_no_pooled_function_goes_stale(self, each_server):
        client = each_server.client
        for weight, weight_scale, scale in [(2, 1, 1), (3, 1, 1), (3, 2, 1), (3, 2, 5)]:
            client.weights.put("w", u8([[weight]], weight_scale))
            for b in ("w", u8([[weight]], weight_scale)):
                assert (
                    client.gemm(u8([[1]], scale), b, output=UNIT).data
                    == weight * weight_scale * scale
                )

    def test_16_clients_get_serial_answers(self, each_server):
        rng = np.random.default_rng(1)
        b = rng.integers(-128, 128, (300, 200), np.int8)
        inputs = rng.integers(0, 256, (64, 9, 300), np.uint8)
        each_server.client.weights.put("shared", b)
        with ThreadPoolExecutor(16) as clients:
            answers = list(clients.map(lambda a: each_server.client.gemm(a, "shared").data, inputs))
        assert_array_equal(answers, inputs.astype(float) @ b)


def test_a_first_request_of_any_shape_waits_for_no_compiler_or_import(tmp_path):
    """With no programs to be found, and Python naming every module as it loads."""
    env = {"PATH": "", "PYTHONPROFILEIMPORTTIME": "1"}
    with server_process(tmp_path / "store", "--devices=cpu", env=env) as served:
        assert served.http.get("/health/ready").is_success
        loaded = (tmp_path / "store.log").read_text().count("import time:")
        for size in (1, 17, 130):
            ones = np.ones((1, size, 5, 5), np.float32)
            assert served.client.gemm(u8(ones[0, :, 0]), u8(ones[0, 0])).data.min() == 5
            assert served.client.conv(ones, ones).data == 25 * size
        assert (tmp_path / "store.log").read_text().count("import time:") == loaded > 0


@pytest.fixture
def device():
    return ScriptedDevice(CpuBackend(threads=1), slots=1)


@pytest.fixture
def served(device, tmp_path):
    limits = {"max_request_size": "2MiB", "max_json_size": "1MiB", "max_upload_size": "5MiB"}
    with serving(tmp_path, [device], stall_timeout=1, **limits) as served:
        yield served
        device.script.gate.set()


def test_health_answers_during_a_long_product(served, device):
    device.script.gate.clear()
    connection = post(served, {"a": [[1]], "b": [[1]]})
    wait_until(lambda: device.script.runs)
    assert served.http.get("/health").json()["status"] == "ok"
    device.script.gate.set()
    assert status(connection) == 200


def test_health_answers_during_a_long_parse(served, device, monkeypatch):
    decode, gate, parsing = wire_json.decode, device.script.gate, []

    def slow(*arguments):
        parsing.append(True)
        assert gate.wait(30)
        return decode(*arguments)

    monkeypatch.setattr(wire_json, "decode", slow)
    gate.clear()
    connection = post(served, {"a": [[0.5] * 100_000], "b": [[1]], "transpose_a": True})
    wait_until(lambda: parsing)
    assert served.http.get("/health", timeout=10).is_success
    gate.set()
    assert status(connection) == 200


def test_work_is_dropped_when_its_client_has_gone(served, device):
    device.script.gate.clear()
    running = post(served, {"a": [[1]], "b": [[1]]})
    wait_until(lambda: device.script.runs)
    queue = served.core.manager.queues[0]
    waiting = [post(served, {"a": [[1, 2]], "b": [[n], [n]]}) for n in range(5)]
    wait_until(lambda: len(queue) == 5)
    for connection in waiting:
        connection.close()
    wait_until(lambda: len(queue) == 0)
    late = served.http.post(
        "/gemm", json={"a": [[3]], "b": [[3, 3]]}, headers={"gemmserve-deadline": "0.05"}
    )
    device.script.gate.set()
    assert (status(running), late.status_code, len(device.script.runs)) == (200, 504, 1)
    wait_until(lambda: "gemmserve_in_flight_bytes 0.0" in served.http.get("/metrics").text)


class TestLimits:
    @pytest.mark.parametrize(
        ("route", "kind", "limit"),
        [
            ("POST /gemm", "application/json", 1 << 20),
            ("POST /gemm", "application/x-safetensors", 2 << 20),
            ("PUT /weights/w", "application/x-npy", 5 << 20),
        ],
    )
    def test_a_body_is_refused_before_its_end(self, served, route, kind, limit):
        head = f"{route} HTTP/1.1\r\nContent-Type: {kind}\r\n"
        assert status(connect(served, f"{head}Content-Length: {limit + 1}")) == 413
        endless = b"%x\r\n" % 2**40 + b"\x93NUMPY".ljust(limit + 1)
        assert status(connect(served, f"{head}Transfer-Encoding: chunked", endless)) == 413

    def test_a_stalled_upload_times_out(self, served):
        assert status(connect(served, "POST /gemm HTTP/1.1\r\nContent-Length: 9", b"{")) == 408

    @pytest.mark.parametrize(
        ("route", "fields", "words"),
        [
            ("/gemm", {"a": [[1]] * 100_000, "b": [[1] * 100_000]}, "2^31"),
            ("/gemm", {"a": [[1]] * 20_000, "b": [[1] * 20_000]}, "--max-output-size"),
            ("/gemm", {"a": [[1]] * 20_000, "b": [[1] * 20_000], "top_k": 20_000}, "--max-output"),
            (
                "/conv",
                {"input": [[[[1]]]], "weights": [[[[1]]]], "pads": 9000},
                "--max-output-size",
            ),
            (
                "/conv",
                {"input": [[[[1]]]], "weights": [[[[1]]]], "pads": 60_000, "strides": 60_000},
                "scratch",
            ),
            (
                "/gemm/validate",
                {"a": {"shape": [9000, 99_000]}, "b": {"shape": [99_000, 9000]}},
                "--max-operations",
            ),
        ],
        ids=range(6),
    )
    def test_a_small_body_cannot_demand_much(self, served, device, route, fields, words):
        response = served.http.post(route, json=fields)
        assert (response.status_code, device.script.runs) == (413, [])
        assert words in response.json()["error"]
