"""Batching, slicing and queues, on devices whose speed is stated rather than timed."""

import threading
import time
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from gemmserve import Engine, GemmserveError, Tensor
from gemmserve.engine.runtime.cpu import CpuDevice
from gemmserve.kernels.cpu import CpuBackend
from tests.engine.expected import random_tensor
from tests.engine.faults import ScriptedDevice
from tests.engine.jobs import job_for, occupy, output, submit
from tests.serving import RATES, BorrowedDevice, engine_with, wait_until

CPU = CpuBackend(threads=1)
SLOW = replace(RATES, overhead=1e-3, integer=1e6, floating=1e6)
RNG = np.random.default_rng(0)


def requests_differing_in_rows(kind, rows):
    if kind == "float32":
        return "gemm", {"a": RNG.standard_normal((rows, 40), np.float32), "b": "floats"}
    if kind == "scores":
        return "gemm", {"a": RNG.standard_normal((rows, 40), np.float32), "b": "bytes", "top_k": 3}
    if kind == "conv":
        image = Tensor(RNG.integers(0, 256, (rows, 5, 4, 4), np.uint8), 0.1, 3)
        return "conv", {"input": image, "weights": "filters", "pads": 1}
    a = Tensor(RNG.integers(0, 256, (rows, 40), np.uint8), 0.1, 3)
    return "gemm", {
        "a": a,
        "b": "bytes",
        "bias": list(range(9)),
        "output": {"dtype": "i8", "scale": 1},
    }


def store_weights(engine):
    engine.weights.put("floats", RNG.standard_normal((40, 9), np.float32))
    engine.weights.put("bytes", random_tensor(RNG, (40, 9), axis=1))
    engine.weights.put("filters", random_tensor(RNG, (6, 5, 3, 3), axis=0))


@pytest.mark.parametrize("kind", ["int8", "scores", "conv", "float32"])
def test_waiting_requests_run_as_one_with_unchanged_results(backend, kind):
    id = "cpu" if isinstance(backend, CpuBackend) else "opencl:0"
    with engine_with(device := ScriptedDevice(backend, id, slots=1)) as engine:
        store_weights(engine)
        requests = [requests_differing_in_rows(kind, rows) for rows in (1, 3, 1, 20)]
        occupy(engine, device)
        jobs = [submit(engine, operator, **fields) for operator, fields in requests]
        device.script.gate.set()
        together = [output(job) for job in jobs]
        assert [shape[0] for shape in device.script.runs[1:]] == [25]
        for (operator, fields), got in zip(requests, together, strict=True):
            assert_array_equal(got, engine._run(operator, fields)["output"].data)


def test_requests_that_differ_otherwise_run_apart():
    with engine_with(device := ScriptedDevice(CPU, slots=1), max_batch=2) as engine:
        engine.weights.put("w", [[1]])
        occupy(engine, device)
        variants = [{"bias": [1]}, {"bias": [2]}, {"alpha": 4}, {"b": [[7]]}, {}, {}, {}]
        jobs = [submit(engine, **{"a": [[1]], "b": "w", **variant}) for variant in variants]
        engine.weights.put("w", [[9]])
        jobs.append(submit(engine, a=[[1]], b="w"))
        device.script.gate.set()
        assert [output(job).item() for job in jobs] == [2, 3, 4, 7, 1, 1, 1, 9]
        assert [shape[0] for shape in device.script.runs[1:]] == [1, 1, 1, 1, 2, 1, 1]


def test_a_batch_copies_only_so_many_bytes(monkeypatch):
    monkeypatch.setattr("gemmserve.engine.runtime.device._BATCH_BYTES", 16)
    with engine_with(device := ScriptedDevice(CPU, slots=1)) as engine:
        occupy(engine, device)
        jobs = [submit(engine, a=[[n]], b=[[2]]) for n in range(5)]  # 4 bytes in, and 4 out
        device.script.gate.set()
        assert [output(job).item() for job in jobs] == [0, 2, 4, 6, 8]
        assert [shape[0] for shape in device.script.runs[1:]] == [2, 2, 1]


def test_the_cpu_batches_only_what_saves_more_than_it_copies():
    with engine_with(BorrowedDevice(CPU)) as engine:
        device = CpuDevice(engine._core.settings)
        device.rates = RATES

        def share(m, k, n):
            engine.weights.put("w", np.zeros((k, n), np.float32))
            return device.batch_share(job_for(engine, a=np.zeros((m, k)), b="w").plan)

        assert share(1, 1024, 1024) < share(16, 1024, 1024) < 1 / 64
        assert share(4096, 64, 64) == 1


def test_one_bad_request_does_not_spoil_its_batch():
    with engine_with(device := ScriptedDevice(CPU, slots=1)) as engine:
        engine.weights.put("w", Tensor(np.int8([[1]]), 1.0))
        occupy(engine, device)
        good, bad = (submit(engine, a=[[value]], b="w") for value in (127, np.nan))
        device.script.gate.set()
        assert output(good) == 127
        with pytest.raises(GemmserveError, match="a holds NaN"):
            output(bad)


class TestLongJobs:
    @pytest.fixture
    def device(self):
        return ScriptedDevice(CPU, slots=1, rates=SLOW)

    @pytest.fixture
    def engine(self, device):
        with engine_with(device) as engine:
            store_weights(engine)
            device.script.gate.clear()
            yield engine
            device.script.gate.set()

    def start(self, engine, device):
        fields = requests_differing_in_rows("int8", 1000)[1]  # 0.72 s, by the stated rates
        job = submit(engine, **fields)
        wait_until(lambda: device.script.runs)
        return job, fields

    def test_they_take_turns_with_others(self, engine, device):
        long, fields = self.start(engine, device)
        other = submit(engine, **requests_differing_in_rows("float32", 50)[1])
        device.script.gate.set()
        sliced, _ = output(long), output(other)
        assert [shape[0] for shape in device.script.runs] == [125, 50, *[125] * 7]
        assert_array_equal(sliced, engine.gemm(**fields).data)

    def test_one_is_finished_before_its_equal_is_begun(self, engine, device):
        self.start(engine, device)
        second = submit(engine, **requests_differing_in_rows("int8", 992)[1])
        device.script.gate.set()
        output(second)
        assert [shape[0] for shape in device.script.runs] == [125] * 8 + [124] * 8

    def test_short_jobs_pass_them_at_once(self, engine, device):
        self.start(engine, device)
        submit(engine, a=[[1]], b=[[1]])
        wait_until(lambda: len(device.script.runs) == 2)
        assert device.script.runs[1] == (1, 1)

    def test_closing_waits_for_all_their_slices(self, engine, device):
        long, _ = self.start(engine, device)
        threading.Timer(0.05, device.script.gate.set).start()
        engine.close()
        assert long.done and len(output(long)) == 1000

    def test_they_stop_when_abandoned(self, engine, device):
        long, _ = self.start(engine, device)
        engine._core.manager.abandon(long)
        wait_until(lambda: long.done)
        assert (long.error.code, len(device.script.runs)) == ("deadline", 1)


def test_the_queue_is_bounded():
    with engine_with(device := ScriptedDevice(CPU, slots=1), max_queue=2) as engine:
        occupy(engine, device)
        kept = [submit(engine, a=[[1] * n], b=[[1]] * n) for n in (1, 2)]
        with pytest.raises(GemmserveError, match="already waiting") as caught:
            submit(engine, a=[[1]], b=[[1]])
        device.script.gate.set()
        assert ([output(job).item() for job in kept], caught.value.code) == ([1, 2], "overloaded")


@pytest.mark.parametrize("limit", [{"max_queue": 2}, {"max_wait": 0.9}], ids=str)
def test_a_queue_that_is_full_of_long_jobs_still_takes_short_ones(limit):
    with engine_with(device := ScriptedDevice(CPU, slots=1, rates=SLOW), **limit) as engine:
        occupy(engine, device)
        half_a_second = {"a": np.ones((1, 500), np.int8), "b": np.ones((500, 500), np.int8)}
        jobs = [submit(engine, **half_a_second) for _ in range(2)]
        with pytest.raises(GemmserveError, match="already waiting"):
            submit(engine, **half_a_second)
        jobs.append(submit(engine, a=[[2]], b=[[3]]))
        device.script.gate.set()
        assert [output(job)[0, 0] for job in jobs] == [500, 500, 6]


def test_the_extra_thread_leaves_more_of_a_running_batch_to_the_next_one():
    device = ScriptedDevice(CPU, slots=1, rates=replace(RATES, overhead=0.005))
    with engine_with(device, max_batch=3) as engine:
        occupy(engine, device)
        engine.weights.put("w", [[3]])
        jobs, script = [submit(engine, a=[[2]], b="w") for _ in range(4)], device.script
        first_gate, script.gate = script.gate, threading.Event()
        first_gate.set()
        wait_until(lambda: len(script.runs) >= 2)
        jobs.append(submit(engine, a=[[2, 2]], b=[[1], [2]]))
        wait_until(lambda: len(script.runs) == 3)
        script.gate.set()
        assert [output(job)[0, 0] for job in jobs] == [6] * 5
        assert script.runs[1:] == [(3, 1), (1, 2), (1, 1)]


@pytest.mark.parametrize(("scratch", "at_once"), [("50KB", 1), ("100KB", 2)])
def test_running_jobs_share_the_scratch_memory(scratch, at_once):
    with engine_with(device := ScriptedDevice(CPU, slots=3), max_scratch_size=scratch) as engine:
        device.script.gate.clear()
        a = np.eye(100, dtype=np.float32)  # its transpose takes 40 KB
        jobs = [submit(engine, a=a, b=[[n]] * 100, transpose_a=True) for n in range(3)]
        queue = engine._core.manager.queues[0]
        wait_until(lambda: len(device.script.runs) >= at_once)
        time.sleep(0.05)  # for any that should not start
        assert (queue.running, len(queue)) == (at_once, 3 - at_once)
        device.script.gate.set()
        assert [output(job)[0, 0] for job in jobs] == [0, 1, 2]


def test_a_job_starts_when_one_that_waited_for_scratch_memory_leaves():
    with engine_with(device := ScriptedDevice(CPU, slots=2), max_scratch_size="50KB") as engine:
        device.script.gate.clear()
        large = {"a": np.eye(100, dtype=np.float32), "transpose_a": True}
        submit(engine, **large, b=[[1]] * 100)
        wait_until(lambda: device.script.runs)
        blocked = submit(engine, **large, b=[[2]] * 100)
        submit(engine, a=[[1]], b=[[1]])
        engine._core.manager.abandon(blocked)
        wait_until(lambda: len(device.script.runs) == 2, 5)
        device.script.gate.set()


def test_closing_finishes_what_was_accepted():
    engine = engine_with(ScriptedDevice(CPU, slots=1))
    jobs = [submit(engine, a=[[value]], b=[[value]]) for value in range(20)]
    engine.close()
    assert [job.outputs[0].item() for job in jobs] == [value**2 for value in range(20)]
    with pytest.raises(GemmserveError, match="closed"):
        engine.gemm([[1]], [[1]])


def test_closing_finishes_a_job_that_waits_behind_one_on_its_callers_thread():
    engine = engine_with(device := ScriptedDevice(CPU, slots=1))
    device.script.gate.clear()
    caller = threading.Thread(target=engine.gemm, args=([[2]], [[3]]))
    caller.start()
    wait_until(lambda: device.script.runs)
    job = submit(engine, a=[[4]], b=[[5]])
    threading.Timer(0.05, device.script.gate.set).start()
    engine.close()
    assert job.done and output(job).item() == 20
    caller.join()


def test_closing_waits_for_a_job_on_another_callers_thread_but_not_on_its_own():
    engine = engine_with(device := ScriptedDevice(CPU, slots=1))
    device.script.gate.clear()
    job = job_for(engine, a=[[2]], b=[[3]])
    threading.Thread(target=engine._core.manager.run, args=[job]).start()
    wait_until(lambda: device.script.runs)
    threading.Timer(0.05, device.script.gate.set).start()
    engine.close()
    assert job.done

    engine = engine_with(device := ScriptedDevice(CPU, slots=1))
    device.script.gate = Mock(wait=lambda _: engine.close() or True)  # as a signal's handler may
    assert engine.gemm([[2]], [[3]]).data == 6


def test_closing_in_the_midst_of_a_run_ends_the_jobs_behind_it():
    engine, behind = engine_with(device := ScriptedDevice(CPU, slots=1)), []

    def interrupt(_):
        behind.append(submit(engine, a=[[1]], b=[[1]]))
        engine.close()
        return True

    device.script.gate = Mock(wait=interrupt)
    assert engine.gemm([[2]], [[3]]).data == 6
    assert [job.error.code for job in behind] == ["draining"]


@pytest.mark.parametrize("stage", ["_eligible", "run_here"])
def test_a_job_that_closing_overtakes_is_told_so(stage):
    engine = Engine(devices="cpu", threads=1)
    manager = engine._core.manager
    owner = manager.queues[0] if stage == "run_here" else manager
    usual = getattr(owner, stage)
    setattr(owner, stage, lambda argument: engine.close() or usual(argument))
    with pytest.raises(GemmserveError) as caught:
        engine.gemm([[2]], [[3]])
    assert caught.value.code == "draining"


def test_brief_jobs_run_in_place_once_they_are_prepared():
    with engine_with(device := ScriptedDevice(CPU, slots=1)) as engine:
        engine.weights.put("w", [[2]])
        manager = engine._core.manager

        def arrive():
            return [job_for(engine, a=[[value]], b="w") for value in (1, 2, 3)]

        assert not manager.is_brief(arrive()[0])
        engine.gemm([[1]], "w")
        device.script.runs.clear()
        manager.run_in_place(jobs := [job for job in arrive() if manager.is_brief(job)])
        assert [job.outputs[0].item() for job in jobs] == [2, 4, 6]
        assert device.script.runs == [(3, 1)]
