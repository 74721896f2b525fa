"""Which device gets a job, and what forecasts learn. Speeds are stated rather than timed."""

import sys
import threading
from contextlib import contextmanager
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest

from gemmserve import GemmserveError
from gemmserve.engine.compile.form import split
from gemmserve.engine.ops import OPERATORS
from gemmserve.engine.runtime.forecast import Forecast
from gemmserve.kernels.cpu import CpuBackend
from tests.engine.faults import ScriptedDevice
from tests.engine.jobs import job_for, occupy, output, submit
from tests.serving import RATES, BorrowedDevice, engine_with, wait_until

CPU = CpuBackend(threads=1)
SLOW = replace(RATES, overhead=1e-3, integer=1e6, floating=1e6)


def placed(engine, size, **fields):
    a = np.ones((size, size), np.int8)
    job = submit(engine, a=a, b=a, **fields)
    assert output(job)[0, 0] == size
    return job.device


def test_tiny_jobs_stay_on_the_cpu_and_large_ones_leave():
    cpu = ScriptedDevice(CPU, rates=replace(RATES, integer=1e9))
    with engine_with(cpu, gpu := ScriptedDevice(CPU, "opencl:0")) as engine:
        assert (placed(engine, 8), placed(engine, 200)) == ("cpu", "opencl:0")
        assert placed(engine, 8, device="opencl") == "opencl:0"
        assert placed(engine, 200, device="cpu") == "cpu"
        gpu.script.refuses = "it has no denormals"
        assert placed(engine, 201) == "cpu"
        with pytest.raises(GemmserveError, match=r"denormals.*cpu"):
            placed(engine, 201, device="opencl:0")


def test_weights_move_to_a_gpu_once_their_use_repays_it():
    cpu = ScriptedDevice(CPU, rates=replace(RATES, integer=4e8))
    with engine_with(cpu, ScriptedDevice(CPU, "opencl:0")) as engine:
        engine.weights.put("w", np.ones((2048, 2048), np.int8))
        fields = {"a": np.ones((1, 2048), np.int8), "b": "w"}
        engine.gemm(**fields, device="cpu")
        cpu.rates = replace(RATES, integer=2e9)  # 4.2 ms, against 1.3 and 4.2 more to prepare
        devices = []
        for _ in range(4):
            output(job := submit(engine, **fields))
            devices.append(job.device)
        assert (devices[0], devices[-1]) == ("cpu", "opencl:0")


def test_several_gpus_share_the_load():
    gpus = [ScriptedDevice(CPU, f"opencl:{index}", slots=1) for index in range(3)]
    with engine_with(ScriptedDevice(CPU, rates=SLOW), *gpus) as engine:
        for gpu in gpus:
            gpu.script.gate.clear()
        jobs = [submit(engine, a=np.ones((50, 50)), b=np.ones((50, 50))) for _ in range(9)]
        for gpu in gpus:
            gpu.script.gate.set()
        assert all(output(job)[0, 0] == 50 for job in jobs)
        assert [[job.device for job in jobs].count(gpu.id) for gpu in gpus] == [3, 3, 3]


def test_a_job_leaves_a_quicker_gpu_only_for_a_long_wait():
    cpu = ScriptedDevice(CPU, rates=replace(RATES, integer=4e9))  # 4 ms, against 1
    with engine_with(cpu, gpu := ScriptedDevice(CPU, "opencl:0"), max_queue=999) as engine:
        gpu.script.gate.clear()
        square = np.ones((200, 200), np.int8)
        devices = [submit(engine, a=square, b=square).device for _ in range(120)]
        gpu.script.gate.set()
        assert set(devices[:30]) == {"opencl:0"} and "cpu" in devices


def test_experience_overrules_the_rates():
    forecast = Forecast(full=1.0, prepare=0, fixed=0)
    for seconds in (9.0, 5.0):  # cold runs
        forecast.observe(seconds, 1)
        assert forecast.seconds(1) == 1
    forecast.observe(3.0, 1)
    assert forecast.seconds(1) == 3
    forecast.observe(300.0, 1)  # a hiccup
    assert forecast.seconds(1) < 5
    forecast.observe(2.0, 1)
    assert forecast.seconds(1) == 2


def test_a_forecast_follows_the_live_size():
    forecast = Forecast(full=1.0, prepare=0, fixed=0.2, runs=2)
    assert forecast.seconds(0.5) == pytest.approx(0.6)
    forecast.observe(1.2, fill=0.5)
    assert (forecast.seconds(1), forecast.seconds(0.25)) == pytest.approx((2, 0.8))


def test_a_close_call_is_settled_by_trying_both():
    devices = [BorrowedDevice(CPU, id, rates=SLOW) for id in ("cpu", "opencl:0")]
    with engine_with(*devices) as engine:
        form, _ = split(OPERATORS["gemm"], {"a": [[1]], "b": [[1]]})
        plan = engine._core.plans.get(form)
        devices[0].forecasts[plan.program] = Forecast(1.0, 0, 0, runs=5)
        for forecast, expected in [
            ((1.5, 0, 0), "opencl:0"),
            ((1.5, 0, 0, 5), "cpu"),
            ((3, 0, 0), "cpu"),
        ]:
            devices[1].forecasts[plan.program] = Forecast(*forecast)
            assert engine._core.manager.prepare(plan)[0].id == expected


@pytest.mark.parametrize("trials", [0, 1], ids=["the best has work", "the other has the trial"])
def test_a_close_call_is_not_tried_while_either_device_has_work(trials):
    cpu = ScriptedDevice(CPU, slots=16)
    with engine_with(cpu, gpu := ScriptedDevice(CPU, "opencl:0")) as engine:
        fields = {"a": [[1]], "b": [[1]]}
        program = job_for(engine, **fields).plan.program
        cpu.forecasts[program] = Forecast(0.003, 0, 0)  # which has never run
        gpu.forecasts[program] = Forecast(0.002, 0, 0, runs=5)
        if not trials:
            occupy(engine, gpu)
        for device in cpu, gpu:
            device.script.gate.clear()
        devices = [submit(engine, **fields).device for _ in range(8)]
        for device in cpu, gpu:
            device.script.gate.set()
        assert devices == ["cpu"] * trials + ["opencl:0"] * (8 - trials)


@contextmanager
def busy_interpreter():
    """Another thread computes in Python, and gives up the lock only after 0.1 s."""
    stop, usual = threading.Event(), sys.getswitchinterval()

    def compute():
        while not stop.is_set():
            pass

    sys.setswitchinterval(0.1)
    (thread := threading.Thread(target=compute)).start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
        sys.setswitchinterval(usual)


def test_a_forecast_is_told_of_the_wait_for_the_interpreter(backend):
    id = "cpu" if isinstance(backend, CpuBackend) else "opencl:0"
    with engine_with(device := BorrowedDevice(backend, id)) as engine:
        square = np.ones((256, 256), np.float32)
        engine.gemm(square, square)
        forecast = device.forecasts[job_for(engine, a=square, b=square).plan.program] = Mock(
            refusal=None, **{"seconds.return_value": 1e-3}
        )

        def tells_of_a_wait():
            engine.gemm(square, square)
            seconds, _, waited = forecast.observe.call_args.args
            assert 0 <= waited < seconds
            return waited > 0.05

        with busy_interpreter():
            wait_until(tells_of_a_wait)


@pytest.mark.parametrize(("seconds", "learned"), [(1, 1), (3, 2), (7, 2), (9, 4)])
def test_a_forecast_does_not_learn_that_wait(seconds, learned):
    forecast = Forecast(full=2.0, prepare=0, fixed=0, runs=2)
    forecast.observe(seconds, 1, waited=min(seconds - 0.5, 5))
    assert forecast.trusted and forecast.seconds(1) == learned
