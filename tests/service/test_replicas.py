"""What replicas promise, on every kind of store. `make test-deploy` repeats it on SeaweedFS."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from gemmserve import Engine, GemmserveError, Tensor
from tests.engine.store.common import NEVER, SOON, code_of, value
from tests.serving import serving, wait_until
from tests.sharing import scaling_model


@pytest.fixture
def replica(shared):
    def start(refresh=NEVER):
        engine = Engine(store=shared.location, store_refresh=refresh, devices="cpu", threads=1)
        return stack.enter_context(engine)

    with ExitStack() as stack:
        yield start


def factor(api, name):
    return api.infer(name, {"x": [[1]]})["y"].data.item()


def test_a_new_name_is_usable_everywhere_at_once(replica):
    one, other = replica(), replica()
    assert value(other, "w") == "not_found"
    one.weights.put("w", [[2]])
    one.models.put("m", scaling_model(3))
    assert (value(other, "w"), factor(other, "m")) == (2, 3)
    assert (other.weights.list(), other.models.list()) == (["w"], ["m"])


@pytest.mark.parametrize("others", [0, 4])
def test_replacing_and_deleting_are_seen_unasked(replica, others):
    one, other = replica(), replica(SOON)
    for name in ["w", *(f"kept{n}" for n in range(others))]:
        one.weights.put(name, [[2]])
        assert value(other, name) == 2
    kept = dict(other._core.catalogs["weights"]._open)
    one.models.put("m", scaling_model(2))
    assert factor(other, "m") == 2
    one.weights.put("w", [[3]])
    one.models.put("m", scaling_model(3))
    wait_until(lambda: (value(other, "w"), factor(other, "m")) == (3, 3))
    one.weights.delete("w")
    wait_until(lambda: value(other, "w") == "not_found")
    assert [name for name, record in kept.items() if not record.current] == ["w"]


def test_a_pin_is_honoured_at_once(replica):
    one, other = replica(), replica()
    old = one.weights.put("w", [[2]])
    one.models.put("m", scaling_model(2))
    assert (value(other, f"w@{old}"), factor(other, "m")) == (2, 2)
    new, model = one.weights.put("w", [[3]]), one.models.put("m", scaling_model(3))
    assert (value(other, f"w@{new}"), factor(other, f"m@{model}")) == (3, 3)
    assert (value(other, "w"), value(other, f"w@{old}")) == (3, "digest_mismatch")
    one.weights.delete("w")
    assert value(other, f"w@{old}") == "not_found"


def test_a_group_stays_whole_until_its_replacement_is_seen(replica):
    one, other = replica(), replica()
    one.weights.put("g", {"w": [[1]], "b": [10]})
    assert value(other, "g/w") == 1
    new = one.weights.put("g", {"w": [[2]], "b": [20]})
    assert other.gemm([[1]], "g/w", bias="g/b").data == 11
    assert other.gemm([[1]], "g/w", bias=f"g/b@{new}").data == 22


def test_deleting_what_another_has_deleted(replica):
    one, other = replica(), replica()
    one.weights.put("w", [[2]])
    assert value(other, "w") == 2
    one.weights.delete("w")
    assert code_of(other.weights.delete, "w") == value(other, "w") == "not_found"


def test_large_weights_arrive_intact(replica):
    data = np.random.default_rng(0).integers(-128, 128, (4200, 4100), np.int8)
    one, other = replica(), replica()
    digest = one.weights.put("large", {"w": Tensor(data, 0.5), "b": [1.5]})
    assert_array_equal(other.weights.get(f"large/w@{digest}").data, data)


def test_what_is_loaded_serves_while_the_store_is_down(shared):
    with serving(shared.location, store_refresh=SOON) as served:
        client, http = served.client, served.http
        client.weights.put("g", {"w": [[2]], "b": [10]})
        client.weights.put("unused", [[1]])
        client.models.put("m", scaling_model(3))
        assert (value(client, "g/w"), factor(client, "m")) == (2, 3)
        with shared.outage():
            wait_until(lambda: http.get("/health").json()["store"] == "down")
            assert http.get("/health").json()["status"] == "degraded"
            assert "gemmserve_store_up 0.0" in http.get("/metrics").text
            for refused in (
                http.put("/weights/g", json=[[5]]),
                http.put("/models/m", content=scaling_model(5)),
                http.delete("/weights/g"),
                http.get("/weights"),
                http.post("/gemm", json={"a": [[1]], "b": "unused"}),
            ):
                assert (refused.status_code, refused.json()["code"]) == (503, "store_down")
                assert "retry-after" in refused.headers
            assert http.get("/health/ready").is_success
            assert (value(client, "g/w"), factor(client, "m")) == (2, 3)
            unseen = client.gemm([[1], [2]], "g/w", bias="g/b", transpose_b=True)
            assert unseen.data.tolist() == [[12], [14]]
        wait_until(lambda: http.get("/health").json()["status"] == "ok")
        client.weights.put("g", [[5]])
        assert (value(client, "g"), value(client, "unused")) == (5, 1)


def test_concurrent_writers_and_clean_up_lose_nothing(replica):
    """Two replicas fight over a name, and delete twins of it, while others start and one reads."""
    writers, reader, stop = [replica(SOON), replica(SOON)], replica(SOON), threading.Event()

    def group(version):
        return {"w": [[version]], "b": [1000 * version]}

    def write(engine, first):
        for version in range(first, 20, 2):
            for name in ("g", "twin", f"own{first}"):
                engine.weights.put(name, group(version))
            with suppress(GemmserveError):
                engine.weights.delete("twin")

    def read():
        answers = set()
        while not stop.wait(0.001):
            answers.add(reader.gemm([[1]], "g/w", bias="g/b").data.item())
        return answers

    reader.weights.put("g", group(0))
    with ThreadPoolExecutor(3) as threads:
        answers, writing = threads.submit(read), threads.map(write, writers, (0, 1))
        try:
            writers += [replica(SOON), replica(SOON)]  # starting sweeps the folder
            list(writing)
        finally:
            stop.set()
    assert {answer % 1001 for answer in answers.result()} == {0}
    fresh = replica()
    assert fresh.weights.list() == ["g", "own0", "own1"]
    assert (value(fresh, "own0/w"), value(fresh, "own1/w")) == (18, 19)
    last = value(fresh, "g/w")
    assert last in (18, 19)
    wait_until(lambda: all(value(engine, "g/w") == last for engine in (*writers, reader)))


def test_preloading(shared, replica):
    other = replica()
    other.weights.put("w", [[2]])
    with serving(shared.location, preload=" w, m,", store_refresh=SOON) as served:
        http, models = served.http, served.core.catalogs["models"]
        assert http.get("/health/live").is_success
        assert "--preload" in http.get("/health/ready").json()["error"]
        other.models.put("m", scaling_model(3))
        wait_until(lambda: http.get("/health/ready").is_success)
        assert served.client.devices()["devices"][0]["pool"]["functions"] == 3  # w both ways, and m
        with shared.outage():
            assert (value(served.client, "w"), factor(served.client, "m")) == (2, 3)
        new = other.models.put("m", scaling_model(4))
        wait_until(lambda: getattr(models._open.get("m"), "digest", None) == new)
        other.weights.delete("w")
        wait_until(lambda: value(served.client, "w") == "not_found")
        assert http.get("/health/ready").is_success
