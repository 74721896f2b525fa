"""A model that is in use goes on serving until its replacement is ready for the same requests."""

import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from gemmserve import GemmserveError
from gemmserve.engine.api.warming import ModelWarmer
from gemmserve.engine.store import succession
from gemmserve.kernels.cpu import CpuBackend
from tests.engine.faults import ScriptedDevice
from tests.engine.importers.networks import Net
from tests.engine.store.common import NEVER, SOON
from tests.engine.store.test_history import factor, put
from tests.serving import engine_with, wait_until
from tests.text_models import text_model


def scripted(**settings):
    device = ScriptedDevice(CpuBackend(threads=1))
    return engine_with(device, **settings), device.script.compiled


@pytest.fixture
def held(monkeypatch):
    """Warming sets the first event, and then waits for the second."""
    begun, gate, warm = threading.Event(), threading.Event(), ModelWarmer.warm

    def warm_later(*arguments):
        begun.set()
        assert gate.wait(30)
        warm(*arguments)

    monkeypatch.setattr(ModelWarmer, "warm", warm_later)
    yield begun, gate
    gate.set()


@pytest.mark.parametrize("sizes", [(1,), (7,), (1, 3, 16, 40), (16, 1)])
def test_the_sizes_in_use_compile_nothing_after_a_replacement(sizes):
    engine, compiled = scripted()

    def run(sizes):
        return {engine.infer("m", {"x": np.ones((n, 1))})["y"].data[-1].item() for n in sizes}

    with engine:
        put(engine, 1, 2)
        assert compiled == []  # what nobody uses is not warmed
        run(sizes)
        old = weakref.ref(engine._core.catalogs["models"].get("m"))
        for change, wanted in (
            (lambda: put(engine, 3), 3),
            (lambda: engine.models.rollback("m"), 2),
        ):
            change()
            compiled.clear()
            assert run(reversed(sizes)) == {wanted} and compiled == []
        pools = engine._core.plans.pool, engine._core.manager.devices[0].pool
        assert old() is None or not any(pool.made_from(old()) for pool in pools)


def test_a_replacement_with_other_inputs_is_warmed_for_one_sample():
    engine, compiled = scripted()
    net = Net(("n", 3))
    net.Relu("x")
    with engine:
        put(engine, 1)
        factor(engine)
        engine.models.put("m", net.bytes())
        compiled.clear()
        assert engine.infer("m", {"x": np.ones((1, 3))}) and compiled == []


def test_a_text_model_is_warmed_and_the_old_one_keeps_its_vectors(tmp_path):
    engine, compiled = scripted()
    folder = text_model(tmp_path)
    with engine:
        old = engine.models.put("m", folder, precision="float32")
        before = engine.embed("m", "a cat")
        engine.models.put("m", folder, precision="int8")
        compiled.clear()
        assert engine.embed("m", ["a cat"] * 50)[0].tolist() != before.tolist() and compiled == []
        assert engine.embed(f"m@{old}", "a cat").tolist() == before.tolist()


def test_the_old_model_serves_until_the_upload_returns(held):
    (engine, _), (begun, gate) = scripted(), held
    with engine, ThreadPoolExecutor() as threads:
        put(engine, 1)
        factor(engine)
        first = threads.submit(put, engine, 2)
        assert begun.wait(30)
        second = threads.submit(put, engine, 3)
        wait_until(lambda: len(engine.models.history("m")) == 3)
        assert factor(engine) == 1 and not (first.done() or second.done())
        gate.set()
        assert second.result() and factor(engine) == 3
        assert first.result() and factor(engine) == 3


def test_a_name_that_is_deleted_meanwhile_stays_deleted(held):
    (engine, _), (begun, gate) = scripted(), held
    with engine, ThreadPoolExecutor() as threads:
        put(engine, 1)
        factor(engine)
        upload = threads.submit(put, engine, 2)
        assert begun.wait(30)
        engine.models.delete("m")
        gate.set()
        assert upload.result() and factor(engine) == "not_found"
        assert len(engine._core.manager.devices[0].pool) == 0


def test_a_replica_warms_what_another_has_stored(shared, held):
    (writer, _), (begun, gate) = scripted(store=shared.location, store_refresh=NEVER), held
    replica, compiled = scripted(store=shared.location, store_refresh=SOON)
    with writer, replica:
        put(writer, 1)
        factor(replica)
        old = replica._core.catalogs["models"].get("m")
        put(writer, 2)
        assert begun.wait(30) and factor(replica) == 1
        gate.set()
        wait_until(lambda: not old.current)
        compiled.clear()
        assert factor(replica) == 2 and compiled == []
        writer.models.delete("m")
        wait_until(lambda: factor(replica) == "not_found")


@pytest.mark.parametrize("fault", ["hangs", "fails"])
def test_a_replacement_takes_over_even_if_its_warming(fault, held, monkeypatch):
    def fail(*_):
        raise GemmserveError("an injected fault")

    if fault == "fails":
        monkeypatch.setattr(ModelWarmer, "warm", fail)
    monkeypatch.setattr(succession, "LONGEST_WAIT", 0.05)
    with scripted()[0] as engine:
        put(engine, 1)
        factor(engine)
        put(engine, 2)
        assert factor(engine) == 2
