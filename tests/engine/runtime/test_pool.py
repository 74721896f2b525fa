import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

from gemmserve import Engine, GemmserveError, Tensor
from gemmserve.engine.runtime.pool import MAX_ENTRIES, OverBudgetError, Pool
from gemmserve.engine.store.record import Record
from tests.serving import wait_until


def entry(nbytes, **weights):
    """A builder of an entry that uses shared weights of these keys and sizes."""

    def build(cache):
        used = [cache.get(key, lambda n=n: SimpleNamespace(nbytes=n)) for key, n in weights.items()]
        return SimpleNamespace(nbytes=nbytes, used=used)

    return build


def test_the_least_recently_used_goes_first():
    pool = Pool(30)
    for key in "abcad":
        pool.get(key, entry(10))
    assert [key for key in "abcd" if pool.peek(key)] == ["a", "c", "d"]
    assert (pool.nbytes, pool.hits, pool.misses, pool.evictions) == (30, 1, 4, 1)


def test_tiny_entries_are_bounded_by_their_number():
    pool = Pool(1 << 30)
    for key in range(MAX_ENTRIES + 5):
        pool.get(key, entry(1))
    assert (len(pool), pool.nbytes, pool.evictions) == (MAX_ENTRIES, MAX_ENTRIES, 5)


def test_nothing_made_from_a_retired_record_is_kept():
    pool = Pool(30, lambda entry: entry.records)
    old, other = Record("old", {}), Record("other", {})

    def add(key, *records):
        pool.get(key, lambda _: SimpleNamespace(nbytes=1, records=records))

    add("both", old, other)
    add("other", other)
    old.current = False
    pool.retire(old)
    add("late", old)
    assert (len(pool), pool.nbytes, pool._made_from) == (1, 1, {other: {"other"}})


def test_weights_are_counted_once_and_go_with_their_last_user():
    pool = Pool(150)
    first, second = pool.get(1, entry(1, w=100)), pool.get(2, entry(1, w=100))
    assert first.used[0] is second.used[0]
    assert pool.nbytes == 102
    pool.get(3, entry(1, other=100))
    assert (len(pool), pool.nbytes) == (1, 101)


def test_a_failed_build_leaves_nothing_behind():
    pool = Pool(150)
    with pytest.raises(OverBudgetError):
        pool.get(1, entry(1, v=100, w=100))
    with pytest.raises(ZeroDivisionError):
        pool.get(1, lambda cache: cache.get("w", lambda: 1 / 0))
    assert pool.nbytes == 0
    assert pool.get(1, entry(1, w=100)).used[0].nbytes == 100


def test_an_entry_is_built_once_for_all_who_want_it():
    pool, release, builds = Pool(10), threading.Event(), []

    def build(cache):
        builds.append(release.wait())
        return SimpleNamespace(nbytes=1)

    with ThreadPoolExecutor(8) as threads:
        results = [threads.submit(pool.get, "key", build) for _ in range(8)]
        wait_until(lambda: pool.misses == 8)
        release.set()
    assert len(builds) == len({id(result.result()) for result in results}) == 1


@pytest.mark.parametrize("other_key", ["key", "another with the same weights"])
def test_ctrl_c_in_a_build_is_an_error_to_those_who_wait(other_key):
    pool, waiters = Pool(10), []

    def prepare():
        waiters.append(thread.submit(pool.get, other_key, entry(1, w=1)))
        wait_until(lambda: pool.misses == 2 and (other_key == "key" or pool._shared["w"].users > 1))
        raise KeyboardInterrupt

    with ThreadPoolExecutor(1) as thread, pytest.raises(KeyboardInterrupt):
        pool.get("key", lambda cache: cache.get("w", prepare))
    assert (waiters[0].exception().code, pool.nbytes) == ("overloaded", 0)


def pool_bytes(engine):
    return engine.devices()["devices"][0]["pool"]["bytes"]


def test_new_scales_biases_and_batches_never_repack():
    with Engine(devices="cpu") as engine:
        engine.weights.put("w", Tensor(np.ones((1024, 1024), np.int8), 0.1))
        for rows in (1, 2, 40, 200):
            a = Tensor(np.ones((rows, 1024), np.uint8), 0.1 * rows, rows)
            engine.gemm(a, "w", bias=np.full(1024, rows), output={"dtype": "int8", "scale": rows})
        assert 2**20 <= pool_bytes(engine) < 1.5 * 2**20
        engine.weights.delete("w")
        assert pool_bytes(engine) == 0


def test_weights_past_the_budget_are_refused_and_others_take_turns():
    with Engine(devices="cpu", memory_budget="1.5MiB") as engine:
        for value in (1, 2):
            engine.weights.put(f"w{value}", np.full((512, 512), value, np.float32))
        for value in (1, 2, 1):
            assert engine.gemm(np.ones((1, 512)), f"w{value}").data[0, 0] == 512 * value
            assert pool_bytes(engine) <= 1.5 * 2**20
        engine.weights.put("large", np.ones((512, 1024), np.float32))
        with pytest.raises(GemmserveError, match="raise --memory-budget"):
            engine.gemm(np.ones((1, 512)), "large")
