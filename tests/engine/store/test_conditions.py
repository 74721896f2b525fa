"""A change that depends on what a name holds. `make test-deploy` repeats these on SeaweedFS."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest

from gemmserve import GemmserveError
from gemmserve.engine.store import bucket
from gemmserve.engine.store.format import file_name
from tests.engine.store.common import code_of, open_store, value
from tests.serving import wait_until

FAILED = "precondition_failed"
OTHER = "sha256:" + "0" * 64
KEY = f"weights/{file_name('w')}"


def check_conditions(engine):
    put, delete = engine.weights.put, engine.weights.delete
    assert (
        code_of(put, "w", [[1]], if_match="*") == code_of(put, "w", [[1]], if_match=OTHER) == FAILED
    )
    assert code_of(delete, "w", if_match=OTHER) == "not_found"
    first = put("w", [[1]], if_none_match="*")
    for field, tags in [
        ("if_none_match", "*"),
        ("if_none_match", f'W/"{first}"'),
        ("if_match", OTHER),
        ("if_match", f'W/"{first}"'),
        ("if_match", '"something else"'),
    ]:
        with pytest.raises(GemmserveError, match=first) as refusal:
            put("w", [[2]], **{field: tags})
        assert (refusal.value.code, refusal.value.field) == (FAILED, field)
    assert (code_of(delete, "w", if_match=OTHER), value(engine, "w")) == (FAILED, 1)
    put("w", [[2]], if_match=f'"{OTHER}", "{first.upper()}"', if_none_match=OTHER)
    last = put("w", [[3]], if_match="*")
    assert (code_of(delete, "w", if_match=first), value(engine, "w")) == (FAILED, 3)
    delete("w", if_match=last)
    assert (value(engine, "w"), engine.weights.list()) == ("not_found", [])


def test_conditions_in_memory():
    with open_store(None) as engine:
        check_conditions(engine)


def test_conditions_in_a_shared_store(shared):
    with open_store(shared.location) as engine:
        check_conditions(engine)


@pytest.mark.parametrize("tags", ["", " , ", "sha256:abc", f"{OTHER}, junk", 7, True])
def test_a_malformed_condition_changes_nothing(engine, tags):
    for field in ("if_match", "if_none_match"):
        with pytest.raises(GemmserveError) as refusal:
            engine.weights.put("never", [[1]], **{field: tags})
        assert (refusal.value.code, refusal.value.field) == ("invalid", field)
    assert value(engine, "never") == "not_found"


def test_a_condition_is_judged_by_the_store_and_not_by_what_a_replica_remembers(shared):
    name = "n" * 128
    with open_store(shared.location) as one, open_store(shared.location) as other:
        old = one.weights.put(name, [[1]])
        assert value(other, name) == 1
        new = one.weights.put(name, [[2]])
        assert code_of(other.weights.put, name, [[3]], if_match=old) == FAILED
        assert other.weights.describe(name).digest == new


def test_a_large_upload_keeps_its_condition(shared):
    large = np.ones((1, bucket.PART + 1), np.int8)
    with open_store(shared.location) as engine:
        digest = engine.weights.put("w", large, if_none_match="*")
        assert code_of(engine.weights.put, "w", -large, if_none_match="*") == FAILED
        engine.weights.put("w", -large, if_match=digest)
        assert engine.weights.get("w").data.max() == -1


def count_up(location, times):
    """Adds one to `counter` that many times."""
    with open_store(location) as engine:
        while times:
            try:
                digest = engine.weights.describe("counter").digest
                count = engine.weights.get(f"counter@{digest}").data
                engine.weights.put("counter", count + 1, if_match=digest)
                times -= 1
            except GemmserveError as error:
                if error.code not in (FAILED, "digest_mismatch", "replaced"):
                    raise


def test_replicas_that_count_together_lose_no_step(shared):
    """A folder's lock must hold between processes. To a bucket, threads are as good."""
    is_bucket = isinstance(shared.location, str)
    spawn = multiprocessing.get_context("spawn")
    others = ThreadPoolExecutor(1) if is_bucket else ProcessPoolExecutor(1, spawn)
    with open_store(shared.location) as engine, others:
        engine.weights.put("counter", [[0]])
        other = others.submit(count_up, shared.location, 20)
        wait_until(lambda: value(fresh(engine), "counter") or other.done())
        count_up(shared.location, 20)
        other.result()
        assert value(fresh(engine), "counter") == 40


def fresh(engine):
    engine._core.catalogs["weights"].refresh()
    return engine


def test_one_of_many_creates_a_name_and_one_deletes_it(shared):
    def won(change, *arguments, **condition):
        with suppress(GemmserveError):
            return change(*arguments, **condition) or True

    with (
        open_store(shared.location) as one,
        open_store(shared.location) as other,
        ThreadPoolExecutor(6) as threads,
    ):
        apis = [one.weights, other.weights] * 3
        for _ in range(5):
            creating = [
                threads.submit(won, api.put, "w", [[n]], if_none_match="*")
                for n, api in enumerate(apis)
            ]
            [digest] = filter(None, (future.result() for future in creating))
            racing = [
                threads.submit(won, one.weights.delete, "w", if_match=digest),
                threads.submit(won, other.weights.put, "w", [[9]], if_match=digest),
            ]
            deleted, replaced = (future.result() for future in racing)
            assert bool(deleted) != bool(replaced)
            assert value(fresh(one), "w") == (9 if replaced else "not_found")
            won(one.weights.delete, "w")


@pytest.mark.parametrize("method", ["PUT", "DELETE"])
def test_a_bucket_keeps_a_change_that_came_after_the_check(s3, method):
    with open_store() as engine:
        engine.weights.put("w", [[2]])
        theirs = s3.objects[KEY]
        digest = engine.weights.put("w", [[1]])
        s3.before = lambda *call: call == (method, KEY) and s3.objects.update({KEY: theirs})
        change = (
            (engine.weights.put, "w", [[3]]) if method == "PUT" else (engine.weights.delete, "w")
        )
        assert (code_of(*change, if_match=digest), value(engine, "w")) == (FAILED, 2)


@pytest.mark.parametrize("status", [500, 503])
def test_a_write_that_the_bucket_makes_and_then_disowns_is_not_made_twice(s3, status):
    with open_store() as engine:
        engine.weights.put("w", [[1]])
        faults = iter([status])
        s3.after = lambda *call: call == ("PUT", KEY) and next(faults, None)
        with pytest.raises(GemmserveError, match="may have been made") as refusal:
            engine.weights.append("w", [[2]])
        assert refusal.value.code == "store_down"
        assert engine.weights.get("w").data.tolist() == [[1], [2]]


def test_a_write_that_the_bucket_drops_is_tried_again(s3):
    with open_store() as engine:
        engine.weights.put("w", [[1]])
        faults = iter([503])
        s3.before = lambda *call: call == ("PUT", KEY) and next(faults, None)
        assert engine.weights.append("w", [[2]]) == 1
        assert engine.weights.get("w").data.tolist() == [[1], [2]]


def test_a_bucket_that_ignores_conditions_is_not_trusted_with_them(s3):
    s3.honours_conditions = False
    with open_store() as engine:
        digest = engine.weights.put("w", [[1]])
        assert code_of(engine.weights.put, "w", [[2]], if_match=digest) == "unsupported"
        assert code_of(engine.weights.delete, "w", if_match=digest) == "unsupported"
        assert (value(engine, "w"), s3.objects.keys()) == (1, {"format.json", KEY})


def test_a_corrupt_name_exists_but_has_no_digest(s3):
    with open_store() as engine:
        digest = engine.weights.put("w", [[1]])
        s3.objects[KEY] = b""
        assert code_of(engine.weights.put, "w", [[2]], if_match=digest) == FAILED
        assert code_of(engine.weights.put, "w", [[2]], if_none_match="*") == FAILED
        engine.weights.put("w", [[2]], if_match="*")
        assert value(engine, "w") == 2
