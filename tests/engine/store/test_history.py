"""A model's name keeps those before it, in memory, in a folder and in a bucket."""

import errno
import hashlib
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import pytest

from gemmserve import GemmserveError
from gemmserve.engine.store import bucket, folder, history
from tests.engine.store.common import code_of, open_store
from tests.sharing import scaling_model


@pytest.fixture
def start():
    with ExitStack() as stack:
        yield lambda store, **settings: stack.enter_context(open_store(store, **settings))


@pytest.fixture(params=["memory", "folder", "bucket"])
def location(request, tmp_path):
    if request.param == "bucket":
        request.getfixturevalue("s3")
    return {"memory": None, "folder": tmp_path, "bucket": "s3://bucket"}[request.param]


def factor(api, name="m"):
    try:
        return api.infer(name, {"x": [[1]]})["y"].data.item()
    except GemmserveError as error:
        return error.code


def put(api, *factors):
    return [api.models.put("m", scaling_model(one)) for one in factors]


def factors(api):
    return [factor(api, f"m@{one.digest}") for one in api.models.history("m")]


def copies(request, location):
    if isinstance(location, str):
        return [key for key in request.getfixturevalue("s3").objects if "history/" in key]
    return [*location.glob("history/*/*")]


def test_the_last_few_are_kept_and_run(start, location):
    engine = start(location, history=2)
    digests = put(engine, 1, 2, 3)
    assert (factors(engine), factor(engine)) == ([3, 2, 1], 3)
    put(engine, 4, 4)
    assert (factors(engine), factor(engine, f"m@{digests[0]}")) == ([4, 3, 2], "digest_mismatch")
    assert factor(engine, f"m@sha256:{hashlib.sha256(scaling_model(2)).hexdigest()}") == 2
    assert engine.models.get(f"m@{digests[1]}") == scaling_model(2)
    assert engine.models.list() == ["m"]
    engine.models.delete("m")
    assert factor(engine, f"m@{digests[1]}") == code_of(engine.models.history, "m") == "not_found"
    put(engine, 5)
    assert factors(engine) == [5]


def test_rolling_back_and_forth(api):
    one, two, three = put(api, 1, 2, 3)
    current, *earlier = api.models.history("m")
    assert (current.digest, current.replaced) == (three, None)
    assert all(abs(datetime.now(UTC) - old.replaced) < timedelta(minutes=5) for old in earlier)
    assert (api.models.rollback("m"), factor(api), factors(api)) == (two, 2, [2, 3, 1])
    assert (api.models.rollback("m"), factor(api)) == (three, 3)
    for _ in range(2):
        assert (api.models.rollback("m", f" {one.upper()}\n"), factors(api)) == (one, [1, 3, 2])
    for digest in (one, two):
        assert code_of(api.models.rollback, "m", digest, if_match=three) == "precondition_failed"
    assert code_of(api.models.rollback, "m", f"sha256:{'0' * 64}") == "not_found"
    assert code_of(api.models.rollback, "m", "latest") == "invalid"
    assert factor(api) == 1
    api.models.delete("m")
    assert code_of(api.models.rollback, "m", two) == "not_found"
    put(api, 1)
    assert code_of(api.models.rollback, "m") == "not_found"
    api.models.delete("m")


def test_another_replica_runs_returns_to_and_loses_them(request, start, shared):
    ours, theirs = start(shared.location), start(shared.location)
    one, two = put(ours, 1, 2)
    assert (factors(theirs), theirs.models.rollback("m")) == ([2, 1], one)
    assert factors(ours) == [1, 2] and len(copies(request, shared.location)) == 1
    with shared.outage():
        assert factor(ours, f"m@{two}") == 2
    theirs.models.delete("m")
    assert copies(request, shared.location) == []
    assert code_of(ours.models.delete, "m") == factor(ours, f"m@{two}") == "not_found"


def test_a_refused_delete_keeps_the_history(request, start, shared):
    one, two = put(engine := start(shared.location), 1, 2)
    assert code_of(engine.models.delete, "m", if_match=one) == "precondition_failed"
    assert factors(engine) == [2, 1]
    engine.models.delete("m", if_match=two)
    assert copies(request, shared.location) == []


def test_no_history_is_kept_if_none_is_wanted(request, start, shared):
    put(start(shared.location), 1, 2)
    put(engine := start(shared.location, history=0), 3)
    assert factors(engine) == [3] and copies(request, shared.location) == []


class Killed(BaseException):
    pass


def test_a_delete_that_is_cut_short_leaves_the_latest_models(start, shared, monkeypatch):
    put(engine := start(shared.location), 1, 2, 3, 4)
    for kind in (folder._FolderVersions, bucket._BucketVersions):

        def die(*arguments, real=kind.drop):
            real(*arguments)
            raise Killed

        monkeypatch.setattr(kind, "drop", die)
    with pytest.raises(Killed):
        engine.models.delete("m")
    assert factors(start(shared.location)) == [4, 3, 2]


@pytest.mark.parametrize("step", ["copy", "drop"])
@pytest.mark.parametrize("is_done", [False, True])
def test_a_writer_may_die_at_any_step(request, start, shared, monkeypatch, step, is_done):
    def dying(change):
        with monkeypatch.context() as patch, pytest.raises(Killed):  # noqa: PT012
            for kind in (folder._FolderVersions, bucket._BucketVersions):

                def die(*arguments, real=getattr(kind, step)):  # noqa: B008
                    if is_done:
                        real(*arguments)
                    raise Killed

                patch.setattr(kind, step, die)
            change()
        return start(shared.location, history=2)

    put(engine := start(shared.location, history=2), 1, 2, 3)
    engine = dying(lambda: put(engine, 4))
    assert factors(engine) == ([3, 2, 1] if step == "copy" else [4, 3, 2, 1][: 4 - is_done])
    put(engine, 4, 5)
    assert factors(engine) == [5, 4, 3] and len(copies(request, shared.location)) == 2
    if step == "drop":
        engine = dying(lambda: engine.models.delete("m"))
        assert engine.models.list() == ["m"]  # so that its owner sees what is left to do
        engine.models.delete("m")
        assert copies(request, shared.location) == []


def test_guarded_writers_at_once_lose_no_version(start, shared):
    engines = [start(shared.location, history=32) for _ in range(3)]
    put(engines[0], 0)

    def replace(engine, factor):
        while True:
            old = engine.models.history("m")[0].digest
            try:
                return engine.models.put("m", scaling_model(factor), if_match=old), old
            except GemmserveError as error:
                if error.code not in ("precondition_failed", "replaced"):
                    raise

    with ThreadPoolExecutor(3) as threads:
        before = dict(threads.map(replace, engines * 2, range(1, 7)))
    digests = [one.digest for one in engines[0].models.history("m")]
    assert len(digests) == 7 and [before[new] for new in digests[:-1]] == digests[1:]


def test_unguarded_writers_at_once_lose_no_version(start, shared):
    engines = [start(shared.location, history=32) for _ in range(3)]
    put(engines[0], 0)
    with ThreadPoolExecutor(3) as threads:
        list(threads.map(put, engines, range(1, 4)))
    assert sorted(factors(engines[0])) == [0, 1, 2, 3]


@pytest.mark.parametrize("server", ["honours conditions", "ignores them", "refuses them"])
def test_an_upload_that_lands_during_another_is_kept_where_the_bucket_allows(start, s3, server):
    ours, theirs, overtaking = start("s3://bucket"), start("s3://bucket"), [2]
    s3.honours_conditions = server == "honours conditions"
    put(ours, 1)

    def before(method, key):
        if method == "PUT" and key.startswith("models/") and overtaking:
            put(theirs, overtaking.pop())
        return server == "refuses them" and key.startswith("incoming/") and 400

    s3.before = before
    put(ours, 3)
    assert factors(ours) == ([3, 2, 1] if s3.honours_conditions else [3, 1])


def test_the_order_survives_a_clock_that_is_behind(start, tmp_path, monkeypatch):
    put(engine := start(tmp_path), 1, 2)
    monkeypatch.setattr(history, "time", SimpleNamespace(time_ns=lambda: 0))
    put(engine, 3, 4)
    assert factors(engine) == [4, 3, 2, 1]


def test_a_corrupt_model_can_be_rolled_back_and_strange_files_are_passed_over(start, tmp_path):
    one, _, _ = put(start(tmp_path), 1, 2, 3)
    latest = max(tmp_path.glob("history/*/*"))
    for path in (*tmp_path.glob("models/*"), latest, latest.with_name("notes.safetensors")):
        path.write_bytes(b"damaged")
    engine = start(tmp_path)
    assert [version.digest for version in engine.models.history("m")] == ["", one]
    assert (factor(engine), engine.models.rollback("m"), factors(engine)) == ("corrupt", one, [1])


def test_a_release_without_history_may_share_the_store(start, tmp_path):
    """It reads and changes only models/, in the same format."""
    put(start(tmp_path / "other"), 7)
    put(start(store := tmp_path / "store"), 1, 2)
    [theirs], [ours] = tmp_path.glob("other/models/*"), store.glob("models/*")
    os.replace(shutil.copy(theirs, tmp_path), ours)
    assert factors(start(store)) == [7, 1]
    ours.unlink()
    put(engine := start(store), 8)
    assert factors(engine) == [8]


def test_copies_are_made_where_neither_links_nor_the_bucket_can(start, shared, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EPERM, "no links here")

    monkeypatch.setattr(os, "link", refuse)
    monkeypatch.setattr(bucket, "LARGEST_COPY", 0)
    put(engine := start(shared.location), 1, 2)
    assert factors(engine) == [2, 1]


def test_a_model_that_cannot_be_kept_is_not_replaced(start, s3):
    put(engine := start("s3://bucket"), 1)
    s3.before = lambda method, key: method == "PUT" and "history/" in key and 403
    assert (code_of(put, engine, 2), factors(engine)) == ("store_down", [1])
