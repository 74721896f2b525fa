"""Injected device faults, as a client and an operator see them."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from gemmserve.engine.runtime import recovery
from gemmserve.kernels.backend import DeviceFaultError, DeviceMemoryError
from gemmserve.kernels.cpu import CpuBackend
from tests.engine.faults import ScriptedDevice
from tests.kernels.opencl.devices import default_backend, first_device
from tests.serving import RATES, server_process, serving, wait_until

REQUEST = {"a": [[1, 2]], "b": [[3], [4]]}


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.setattr(recovery, "_FIRST_PROBE", 0.01)
    monkeypatch.setattr(recovery, "_LONGEST_PROBE", 0.05)
    return ScriptedDevice(default_backend(), "opencl:0", slots=1)


@pytest.fixture
def served(gpu, tmp_path):
    cpu = ScriptedDevice(CpuBackend(threads=1), rates=replace(RATES, overhead=0.05))
    with serving(tmp_path, [cpu, gpu]) as served:
        yield served


def ask(served, **fields):
    response = served.http.post("/gemm", json=REQUEST | fields)
    if response.is_success:
        assert response.json()["output"]["data"] == [[11]]
        return response.headers["gemmserve-device"]
    assert (response.status_code, response.headers["retry-after"]) == (503, "1")
    return response.json()["code"]


def state(served):
    health = served.http.get("/health").json()
    up = 'gemmserve_device_up{device="opencl:0"} 1.0' in served.http.get("/metrics").text
    return health["status"], health["devices"]["opencl:0"], up


def test_a_failed_device_is_avoided_until_it_recovers(served, gpu):
    assert (ask(served), state(served)) == ("opencl:0", ("ok", "up", True))
    gpu.script.broken = True
    assert (ask(served), state(served)) == ("cpu", ("degraded", "down", False))
    assert ask(served, device="opencl:0") == ask(served, device="opencl") == "device_down"
    assert served.client.devices()["devices"][1]["problem"] == "an injected fault"
    assert served.http.get("/health/ready").is_success
    gpu.script.broken = False
    wait_until(lambda: gpu.up)
    assert (ask(served), state(served)) == ("opencl:0", ("ok", "up", True))


def test_probing_outlasts_any_error(served, gpu):
    gpu.script.failures += [DeviceFaultError("an injected fault"), ValueError("in the probe")]
    assert ask(served) == "cpu"
    wait_until(lambda: gpu.up)
    assert (gpu.script.failures, ask(served)) == ([], "opencl:0")


def test_jobs_waiting_for_a_device_that_fails(served, gpu):
    gpu.script.gate.clear()
    with ThreadPoolExecutor(6) as threads:
        answers = [threads.submit(ask, served, device=name) for name in ["auto", "opencl:0"] * 3]
        wait_until(lambda: len(served.core.manager.queues[1].accepted()) == 6)
        gpu.script.broken = True
        gpu.script.gate.set()
    assert [answer.result() for answer in answers] == ["cpu", "device_down"] * 3


def test_out_of_memory_evicts_and_retries_and_then_falls_back(served, gpu):
    served.client.gemm([[1]], [[1]], device="opencl")
    gpu.script.failures = [DeviceMemoryError()]
    assert (ask(served), gpu.pool.evictions, len(gpu.pool)) == ("opencl:0", 2, 1)
    gpu.script.failures = [DeviceMemoryError()] * 4
    assert (ask(served), ask(served, device="opencl")) == ("cpu", "out_of_memory")
    assert (ask(served), state(served)) == ("opencl:0", ("ok", "up", True))


def test_a_device_that_computes_wrongly_never_serves(gpu, tmp_path):
    gpu.script.wrong = True
    with serving(tmp_path, [ScriptedDevice(CpuBackend(threads=1)), gpu]) as served:
        assert ask(served, device="opencl") == "device_down"
        assert "self-test" in served.client.devices()["devices"][1]["problem"]


def test_without_a_driver_the_cpu_serves_and_says_why(tmp_path):
    empty = {"OCL_ICD_VENDORS": str(tmp_path)}
    with server_process(tmp_path / "store", "--devices=cpu,opencl", env=empty) as served:
        assert ask(served) == "cpu"
        found = served.client.devices()
        assert [device["id"] for device in found["devices"]] == ["cpu"]
        assert "--gpus all" in found["no_gpu"] or "Install your vendor's" in found["no_gpu"]
        assert served.http.get("/health/live").is_success
        ready = served.http.get("/health/ready")
        assert (ready.status_code, found["no_gpu"] in ready.json()["error"]) == (503, True)


def test_a_real_opencl_device_is_found_tested_and_used(tmp_path):
    name = first_device().name
    with server_process(tmp_path / "store", "--devices=cpu,opencl") as served:
        assert served.http.get("/health/ready").is_success
        device = served.client.devices()["devices"][1]
        assert (device["id"], device["name"], device["up"]) == ("opencl:0", name, True)
        assert (ask(served), ask(served, device="opencl:0")) == ("cpu", "opencl:0")
