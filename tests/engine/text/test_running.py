"""How jobs of texts are compiled, batched, sliced and stopped."""

import time
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest

from gemmserve import GemmserveError
from gemmserve.engine.api.preload import preload
from gemmserve.engine.api.text_model import TextOptions
from gemmserve.kernels.backend import DeviceFaultError
from gemmserve.kernels.cpu import CpuBackend
from tests.engine.faults import ScriptedDevice
from tests.engine.jobs import occupy
from tests.serving import RATES, engine_with, wait_until
from tests.text_digests import bundle, sentences

CPU = CpuBackend(threads=1)
CASE = "bert-embed-int8"
MANY = sentences([30] * 2048)  # of 32 tokens


def scripted(id="cpu", token_budget=512, **options):
    device = ScriptedDevice(CPU, id, slots=1, **options)
    device.token_budget = token_budget
    return device


@pytest.fixture
def device():
    return scripted()


@pytest.fixture
def own(device):
    with engine_with(device) as engine:
        engine.models.put("m", bundle(CASE))
        yield engine
        device.script.gate.set()


@pytest.fixture(scope="module")
def expected(engine):
    engine.models.put(CASE, bundle(CASE))
    return lambda texts: engine.embed(CASE, texts).tobytes()


def submit(engine, texts, model="m", deadline=np.inf):
    work = engine._core.texts.find(model, "embed").embed(texts, TextOptions())
    work.job.deadline = deadline
    engine._core.manager.submit(work.job)
    return work


def result(work):
    wait_until(lambda: work.job.done)
    return work.finish().tobytes()


def tokens_run(device):
    return [shape[0] for shape in device.script.runs]


@pytest.mark.parametrize(("budget", "programs"), [(512, 3), (16_384, 5)])
def test_after_preload_no_length_or_count_compiles_anything(budget, programs):
    with engine_with(device := scripted(token_budget=budget)) as engine:
        engine.models.put("m", bundle(CASE))
        preload(engine._core, "m")
        assert len(device.script.compiled) == programs
        for length in range(127):
            engine.embed("m", sentences([length] * (1 + length % 7)), device="cpu")
        engine.embed("m", MANY[:600])
        assert len(device.script.compiled) == programs
        assert max(tokens_run(device)) == budget


def test_waiting_jobs_of_one_model_share_runs_up_to_the_budget(own, device, expected):
    own.models.put("other", bundle("mpnet-embed-int8"))
    occupy(own, device)
    requests = [sentences([48, 48], seed) for seed in range(7)]
    works = [submit(own, texts) for texts in requests]
    other = submit(own, sentences([5]), "other")
    device.script.gate.set()
    assert [result(work) for work in works] == [expected(texts) for texts in requests]
    result(other)
    assert tokens_run(device)[1:] == [500, 200, 7]  # with no padding


@pytest.mark.parametrize("speed", [1e11, 1e8])
def test_a_lone_query_passes_a_large_request(speed, expected):
    """On the slow device, that is far more work than may wait, and queries are not short."""
    with engine_with(device := scripted(rates=replace(RATES, integer=speed))) as engine:
        engine.models.put("m", bundle(CASE))
        device.script.gate.clear()
        large = submit(engine, MANY)
        wait_until(lambda: device.script.runs)
        queries = [submit(engine, sentences([length])) for length in (20, 21)]
        device.script.gate.set()
        assert [result(query) for query in queries] == [expected(sentences([n])) for n in (20, 21)]
        assert result(large) == expected(MANY)
        runs = tokens_run(device)
        assert sum(runs[3:]) % 32 == 0 and sum(runs) == 2048 * 32 + 45 and max(runs) <= 512


@pytest.mark.parametrize("by_deadline", [False, True])
def test_an_unwanted_request_stops(own, device, by_deadline):
    device.script.gate.clear()
    work = submit(own, MANY, deadline=time.perf_counter() + 0.5 if by_deadline else np.inf)
    if not by_deadline:
        wait_until(lambda: device.script.runs)
        own._core.manager.abandon(work.job)
    with pytest.raises(GemmserveError) as refusal:
        result(work)
    assert refusal.value.code == "deadline" and len(device.script.runs) <= 1


def test_the_slices_that_are_left_move_to_another_device(expected):
    cpu, gpu = scripted(rates=replace(RATES, integer=1e9)), scripted("opencl:0", 4096)
    with engine_with(cpu, gpu) as engine:
        engine.models.put("m", bundle(CASE))
        gpu.script.gate.clear()
        work = submit(engine, MANY[:300])
        wait_until(lambda: gpu.script.runs)
        first, gpu.script.gate = gpu.script.gate, type(gpu.script.gate)()
        first.set()
        wait_until(lambda: len(gpu.script.runs) == 2)
        gpu.script.failures.append(DeviceFaultError("lost"))
        gpu.script.gate.set()
        assert result(work) == expected(MANY[:300])
        assert sum(tokens_run(cpu)) == 300 * 32 - 4096 and max(tokens_run(cpu)) <= 512


def test_runs_shrink_to_fit_the_scratch_memory(expected):
    with engine_with(device := scripted(token_budget=16_384), max_scratch_size="1MiB") as engine:
        engine.models.put("m", bundle(CASE))
        assert engine.embed("m", MANY[:100]).tobytes() == expected(MANY[:100])
        assert max(tokens_run(device)) < 512


def test_memory_grows_only_by_the_results(own, monkeypatch):
    def peak(texts):
        tracemalloc.start()
        try:
            return -own.embed("m", texts, dimensions=4).nbytes + tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    preload(own._core, "m")
    monkeypatch.setattr("gemmserve.engine.text.requests.MOST_TEXTS", 512)
    assert peak(MANY[:512] * 5) < 1.5 * peak(
        MANY[:512] * 2
    )  # one part runs while the next is tokenized


def test_a_replaced_model_finishes_what_it_began_and_is_let_go(own, device, expected):
    device.script.gate.clear()
    work = submit(own, MANY[:40])
    own.models.put("m", bundle("mpnet-embed-int8"))
    device.script.gate.set()
    assert result(work) == expected(MANY[:40])
    assert own.embed("m", MANY[:1]).tobytes() != expected(MANY[:1])
    own.models.delete("m")
    assert device.pool.nbytes == 0 and not own._core.texts._models


def test_no_run_has_more_texts_than_its_program(own, device, expected, monkeypatch):
    for module in "text_plans", "text_job":
        monkeypatch.setattr(f"gemmserve.engine.runtime.{module}.MOST_TEXTS_IN_A_RUN", 8)
    requests = [sentences([1] * count) for count in (5, 5, 20)]
    device.script.gate.clear()
    works = [submit(own, texts) for texts in [["first"], *requests]]
    device.script.gate.set()
    found = [result(work) for work in works[1:]]
    assert {program.outputs[0].shape[0] for program in device.script.compiled} == {8}
    monkeypatch.undo()
    assert found == [expected(texts) for texts in requests]
