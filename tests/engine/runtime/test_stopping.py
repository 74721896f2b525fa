"""A job that nobody wants stops while it runs, and its device is none the worse."""

import multiprocessing
import signal
import threading
import time
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest

from gemmserve import Engine, TensorInfo
from gemmserve.kernels.cpu import CpuBackend
from tests.engine.faults import ScriptedDevice
from tests.engine.jobs import occupy, output, submit
from tests.serving import RATES, BorrowedDevice, engine_with, wait_until

CPU = CpuBackend(threads=1)
# One row, which no slicing can shorten, and some 10^12 operations.
ENDLESS = {
    "input": np.ones((1, 1, 1, 1), np.float32),
    "weights": np.ones((1, 1, 200, 200), np.float32),
    "pads": 2000,
}


@pytest.fixture
def device():
    return ScriptedDevice(CPU, slots=1)


def start(engine, device, **fields):
    """A job that runs until it is stopped."""
    device.script.gate.clear()
    job = submit(engine, a=[[1]], b=[[1]], **fields)
    wait_until(lambda: device.script.runs)
    return job


def error_code(job):
    wait_until(lambda: job.done, 10)
    return job.error and job.error.code


def test_an_abandoned_job_stops_inside_its_kernel(backend):
    with engine_with(device := BorrowedDevice(backend, slots=1)) as engine:
        job = submit(engine, "conv", **ENDLESS)
        wait_until(lambda: job.on_dropped)
        engine._core.manager.abandon(job)
        assert error_code(job) == "deadline"
        assert device.up and engine.gemm([[2]], [[3]]).data == 6


def test_a_deadline_drops_running_and_waiting_jobs(device):
    with engine_with(device) as engine:
        running = start(engine, device, deadline=time.perf_counter() + 60)
        waiting = submit(engine, deadline=time.perf_counter() + 0.02, a=[[1, 1]], b=[[1], [1]])
        assert (error_code(waiting), running.done) == ("deadline", False)
        running.deadline = 0.0
        assert error_code(running) == "deadline"


def test_a_job_that_is_already_late_never_runs(device):
    with engine_with(device) as engine:
        job = submit(engine, deadline=time.perf_counter(), a=[[1]], b=[[1]])
        assert (error_code(job), device.script.runs) == ("deadline", [])


def test_a_stopped_job_does_not_move_to_another_device(device):
    gpu = ScriptedDevice(CPU, "opencl:0", rates=replace(RATES, overhead=1.0))
    with engine_with(device, gpu) as engine:
        engine._core.manager.abandon(job := start(engine, device))
        assert (error_code(job), gpu.script.runs, device.up) == ("deadline", [], True)


@pytest.mark.parametrize("abandoned", [2, 3])
def test_a_batch_stops_only_when_all_its_jobs_are_unwanted(device, abandoned):
    with engine_with(device) as engine:
        occupy(engine, device)
        jobs, script = [submit(engine, a=[[n]], b=[[2]]) for n in range(3)], device.script
        first_gate, script.gate = script.gate, threading.Event()
        first_gate.set()
        wait_until(lambda: len(script.runs) == 2)
        for job in jobs[:abandoned]:
            engine._core.manager.abandon(job)
        if abandoned == len(jobs):
            assert [error_code(job) for job in jobs] == ["deadline"] * 3
        else:
            time.sleep(0.05)  # for a stop that should not come
            script.gate.set()
            assert output(jobs[2]) == 4
        assert script.runs[1:] == [(3, 1)]


def test_closing_stops_what_outlasts_its_timeout(device):
    engine = engine_with(device)
    jobs = [start(engine, device), submit(engine, a=[[1, 1]], b=[[1], [1]])]
    engine._core.close(timeout=0.01)
    assert [job.error.code for job in jobs] == ["draining"] * 2


@contextmanager
def interrupted(when, wakes):
    """Presses Ctrl-C once a condition holds. A signal need not wake the main thread."""

    def press():
        wait_until(when)
        receiver = threading.main_thread() if wakes else threading.current_thread()
        signal.pthread_kill(receiver.ident, signal.SIGINT)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    presser = threading.Thread(target=press)
    presser.start()
    try:
        with pytest.raises(KeyboardInterrupt):
            yield
    finally:
        presser.join()
        signal.signal(signal.SIGINT, before)


@pytest.mark.parametrize("configured", [False, True])
@pytest.mark.parametrize("wakes", [False, True])
def test_ctrl_c_stops_a_long_run(device, configured, wakes):
    if threading.current_thread() is not threading.main_thread():
        pytest.skip("only the main thread is interrupted")
    with engine_with(device) as engine:
        function = engine.configure("conv", **ENDLESS | {"input": TensorInfo((1, 1, 1, 1))})
        with interrupted(lambda: device.script.runs, wakes):
            function.run(input=ENDLESS["input"]) if configured else engine.conv(**ENDLESS)
        wait_until(lambda: device.script.stops, 10)
        assert engine.gemm([[2]], [[3]]).data == 6


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_long_runs_work_after_a_fork(monkeypatch):
    monkeypatch.setattr("gemmserve.engine.runtime.manager.LONG", 0.0)
    with Engine(devices="cpu", threads=1) as engine:

        def multiply():
            assert engine.gemm([[2]], [[3]]).data == 6

        multiply()
        child = multiprocessing.get_context("fork").Process(target=multiply, daemon=True)
        child.start()
        child.join(20)
        child.kill()
        assert child.exitcode == 0
