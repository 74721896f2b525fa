"""The CPU serves while a GPU starts."""

import threading
import time

import numpy as np
import pytest

from gemmserve import GemmserveError, TensorInfo
from gemmserve.kernels.backend import StoppedError
from gemmserve.kernels.cpu import CpuBackend
from tests.engine.faults import ScriptedDevice
from tests.engine.jobs import job_for, output, submit
from tests.serving import engine_with, wait_until

CPU = CpuBackend(threads=1)
LARGE = dict.fromkeys("ab", np.ones((400, 400), np.int8))


class LateDevice(ScriptedDevice):
    starts_later = True

    def __init__(self):
        super().__init__(CPU, "opencl:0")
        self.may_open = threading.Event()

    def open(self):
        wait_until(lambda: self.may_open.is_set() or not self.is_wanted())
        if not self.may_open.is_set():
            raise StoppedError
        return super().open()


@pytest.fixture
def gpu():
    return LateDevice()


@pytest.fixture
def engine(gpu):
    with engine_with(ScriptedDevice(CPU), gpu, max_queue=2) as engine:
        yield engine
        engine._core.close(timeout=0)


def test_auto_takes_the_cpu_meanwhile_and_a_job_that_names_the_gpu_waits(engine, gpu):
    named, free = submit(engine, **LARGE, device="opencl"), submit(engine, **LARGE)
    assert (output(free)[0, 0], free.device) == (400, "cpu")
    assert (named.done, gpu.state, engine._core.why_unready()) == (False, "starting", None)
    gpu.may_open.set()
    assert engine.gemm(**LARGE, device="opencl").data[0, 0] == 400
    assert (output(named)[0, 0], named.device) == (400, "opencl:0")
    assert engine.devices()["devices"][1]["up"]


def test_waiting_jobs_are_limited_and_keep_their_deadlines(engine):
    manager, late = engine._core.manager, job_for(engine, **LARGE, device="opencl")
    left = submit(engine, **LARGE, device="opencl")
    late.deadline = time.perf_counter() + 0.2
    assert not manager.is_brief(late)
    manager.submit(late)
    with pytest.raises(GemmserveError, match="auto") as caught:
        submit(engine, **LARGE, device="opencl")
    assert caught.value.code == "overloaded"
    manager.abandon(left)
    wait_until(lambda: late.done)
    assert left.error.code == late.error.code == "deadline"


def test_a_start_that_fails_answers_those_that_waited(engine, gpu):
    job, gpu.script.wrong = submit(engine, **LARGE, device="opencl"), True
    gpu.may_open.set()
    wait_until(lambda: job.done)
    assert (job.error.code, gpu.state) == ("device_down", "down")


def test_closing_finishes_the_jobs_that_wait_for_a_start(engine, gpu):
    job, closer = submit(engine, **LARGE, device="opencl"), threading.Thread(target=engine.close)
    closer.start()
    wait_until(lambda: engine._core.manager._closing)
    gpu.may_open.set()
    closer.join()
    assert (output(job)[0, 0], job.device) == (400, "opencl:0")


@pytest.mark.parametrize("is_awaited", [False, True])
def test_closing_gives_up_a_start_that_no_job_waits_for(engine, gpu, caplog, is_awaited):
    jobs = [submit(engine, **LARGE, device="opencl")] if is_awaited else []
    engine._core.close(timeout=0 if is_awaited else None)
    assert (gpu.problem, caplog.text) == ("StoppedError", "")
    assert all(job.error.code == "draining" for job in jobs)


def test_a_function_for_the_cpu_need_not_wait(engine, gpu):
    function = engine.configure("gemm", a=TensorInfo((1, 1)), b=[[3]], device="cpu")
    assert (function.run(a=[[2]]).data, gpu.state) == (6, "starting")
