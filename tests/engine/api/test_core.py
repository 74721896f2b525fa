"""What the engine does around its runs: budgets, preloading, and the caller's float mode."""

import gc
import tracemalloc

import numpy as np
import pytest

from examples.random_lstm import Variant, random_lstm
from gemmserve import Engine, GemmserveError, Tensor
from gemmserve.engine.api.preload import preload
from gemmserve.engine.settings import GIB, MIB, EngineSettings
from gemmserve.kernels.cpu import CpuBackend
from tests.engine.jobs import job_for
from tests.image_models import LABELS, PHOTOS, onnx_classifier
from tests.serving import BorrowedDevice, engine_with


@pytest.mark.parametrize(
    ("limit", "share"),
    [(512 * MIB, 85 * MIB), (2 * GIB, 512 * MIB), (8 * GIB, 2 * GIB), (512 * GIB, 2 * GIB)],
)
def test_budgets_follow_the_memory_limit(monkeypatch, limit, share):
    monkeypatch.setattr("gemmserve.engine.settings.memory_limit", lambda: limit)
    settings = EngineSettings()
    assert (settings.memory_budget, settings.max_scratch_size) == (share, share)
    assert settings.max_output_size == share // 4
    assert EngineSettings(memory_budget="3GiB").memory_budget == 3 * GIB


def counted_bytes(engine):
    described = engine.devices()
    return described["plans"]["bytes"] + described["devices"][0]["pool"]["bytes"]


@pytest.mark.parametrize("new", ["rows", "columns", "scales"])
def test_plans_and_executables_hold_no_more_than_they_count(new):
    def run(n):
        rows, columns = (n, 3) if new == "rows" else (2, n if new == "columns" else 300)
        a = Tensor(np.ones((rows, 2), np.uint8), 0.1 * n if new == "scales" else 0.1)
        b = Tensor(np.ones((2, columns), np.int8), np.full(columns, 0.5), axis=1)
        engine.gemm(a, b, output={"dtype": "int8", "scale": 1})

    with Engine(devices="cpu", threads=1) as engine:
        run(2)
        before = counted_bytes(engine)
        tracemalloc.start()
        try:
            for n in range(3, 100):
                run(n)
            gc.collect()
            held, _ = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
        assert held <= counted_bytes(engine) - before <= 3 * held


def test_many_shapes_stay_within_the_budgets():
    with Engine(devices="cpu", threads=1, memory_budget="256KiB") as engine:
        for columns in range(1, 600):
            engine.gemm(np.ones((1, 2), np.uint8), np.ones((2, columns), np.int8))
        described = engine.devices()
        pool, plans = described["devices"][0]["pool"], described["plans"]
        assert pool["bytes"] <= pool["budget"] and pool["functions"] < 599
        assert plans["bytes"] <= plans["budget"] and plans["count"] < 599


def test_a_plan_tells_the_digests_that_it_runs(engine):
    digest = engine.weights.put("digested", {"w": [[1.0]], "bias": [2.0]})
    plan = job_for(engine, a=[[1]], b="digested/w", bias="digested/bias").plan
    assert plan.digests == {"digested": digest}


def lstm_case():
    fields = random_lstm(Variant(), steps=2, batch=1, features=256, cells=256, outputs=256)
    x = fields.pop("input")
    return fields, lambda engine: engine.qlstm(x, weights="w")


ROW, BYTES = np.ones((3, 512), np.float32), np.ones((512, 512), np.int8)
PRELOADED = {
    "floats": lambda: (BYTES.astype(np.float32), lambda engine: engine.gemm(ROW, "w")),
    "transposed floats": lambda: (
        np.ones((300, 512), np.float32),
        lambda engine: engine.gemm(ROW, "w", transpose_b=True),
    ),
    "a scale for each row": lambda: (
        Tensor(BYTES, np.full(512, 0.5), axis=0),
        lambda engine: engine.gemm(ROW, "w", transpose_b=True),
    ),
    "a group": lambda: (
        {"fc": BYTES, "bias": np.ones(512, np.int32)},
        lambda engine: engine.gemm(ROW.astype(np.int8), "w/fc"),
    ),
    "filters": lambda: (
        np.ones((128, 64, 3, 3), np.float32),
        lambda engine: engine.conv(np.ones((1, 64, 8, 8)), "w", pads=1),
    ),
    "an LSTM": lstm_case,
}


@pytest.mark.parametrize("kind", PRELOADED)
def test_preloaded_weights_are_not_packed_again(kind):
    weights, request = PRELOADED[kind]()
    with Engine(devices="cpu") as engine:
        engine.weights.put("w", weights)
        [record] = preload(engine._core, "w")
        packed = counted_bytes(engine)
        request(engine)
        assert counted_bytes(engine) - packed < record.nbytes / 2 < packed


def test_preloading_evicts_nothing_and_needs_the_name():
    with Engine(devices="cpu", memory_budget="400KiB") as engine:
        engine.weights.put("used", BYTES)
        engine.weights.put("spare", -BYTES)
        engine.gemm(ROW.astype(np.uint8), "used")
        assert preload(engine._core, "spare")
        assert engine._core.manager.devices[0].pool.evictions == 0
        with pytest.raises(GemmserveError) as caught:
            preload(engine._core, "missing")
        assert caught.value.code == "not_found"


def test_a_second_guess_takes_at_most_half_of_the_budget():
    with Engine(devices="cpu", memory_budget="900KiB") as engine:
        engine.weights.put("w", BYTES)
        preload(engine._core, "w")
        assert len(engine._core.manager.devices[0].pool) == 1


def test_weights_and_pinned_models_are_preloaded_on_every_device():
    devices = [BorrowedDevice(CpuBackend(threads=1), id) for id in ("cpu", "opencl:0")]
    with engine_with(*devices) as engine:
        engine.weights.put("w", BYTES)
        old = engine.models.put("m", onnx_classifier(), labels=LABELS, mean=0, std=1)
        engine.models.put("m", onnx_classifier(), labels=LABELS, mean=0.5, std=1)
        for name in "w", f"m@{old}":
            preload(engine._core, name)
        misses = [device.pool.misses for device in devices]
        engine.classify(f"m@{old}", images=PHOTOS[0])
        assert [device.pool.misses for device in devices] == misses
        assert devices[0].pool.nbytes == devices[1].pool.nbytes > BYTES.nbytes


def test_a_callers_flush_to_zero_mode_changes_no_result():
    torch = pytest.importorskip("torch")
    # The product of their scales is subnormal.
    a, b = Tensor(np.uint8([[200]]), 1e-20), Tensor(np.int8([[100]]), 1e-20)
    requests = [
        {"a": a, "b": b, "output": {"dtype": "int8", "scale": 2e-38}},
        {"a": np.float32([[2]]), "b": np.float32([[3]]), "alpha": 1e-40},
        {"a": [[1e-40]], "b": np.float64([[1e10]])},
    ]

    def results():
        with Engine(devices="cpu") as engine:
            return [engine.gemm(**fields).data for fields in requests]

    expected = results()
    assert all(one.all() for one in expected)
    torch.set_flush_denormal(True)
    try:
        got = results()
    finally:
        torch.set_flush_denormal(False)
    assert [one.tobytes() for one in got] == [one.tobytes() for one in expected]
