"""What is particular to a bucket. tests/service/test_replicas.py has the rest."""

import errno
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest

from gemmserve import GemmserveError
from gemmserve.engine.settings import EngineSettings
from gemmserve.engine.store import bucket, copies
from gemmserve.engine.store.file import File
from gemmserve.engine.store.format import file_name
from tests.engine.store.common import GROUP, SOON, W, assert_same, code_of, open_store, value
from tests.serving import wait_until

KEY = f"weights/{file_name('w')}"


@pytest.fixture
def stored(s3):
    with open_store() as engine:
        engine.weights.put("w", [[2]])
        yield engine


@pytest.mark.parametrize("given", ["s3://b/p", "S3://b/p/", " s3://b//p\n", Path("s3://b/p")])
def test_spellings_of_a_bucket(given):
    assert EngineSettings(store=given).store == "s3://b/p"


@pytest.mark.parametrize("given", ["s3://", "s3:b", "s3://host:9000/b", "https://b", 7])
def test_what_is_neither_folder_nor_bucket(given):
    with pytest.raises(ValueError, match="s3://BUCKET/PREFIX"):
        EngineSettings(store=given)


def test_a_bucket_holds_the_same_files_as_a_folder(s3, tmp_path):
    for store in ("s3://bucket", tmp_path):
        with open_store(store) as engine:
            engine.weights.put("g", GROUP)
            engine.weights.put("w", W)
    files = [path for path in tmp_path.rglob("*") if path.is_file() and path.name != "lock"]
    assert s3.objects == {str(path.relative_to(tmp_path)): path.read_bytes() for path in files}


def test_a_start_that_fails_says_why(s3):
    with pytest.raises(GemmserveError, match="create the bucket"):
        open_store("s3://another")
    s3.objects["format.json"] = b'{"format": 2}'
    with pytest.raises(GemmserveError, match="upgrade gemmserve"):
        open_store()
    s3.before = lambda method, key: 403
    with pytest.raises(GemmserveError, match="refuses this server's credentials"):
        open_store()


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("AWS_ENDPOINT_URL_S3", "127.0.0.1:{port}"),
        ("AWS_ENDPOINT_URL_S3", "http://127.0.0.1:99999"),
        ("AWS_ENDPOINT_URL", ""),
        ("AWS_ACCESS_KEY_ID", "tester\n"),
        ("AWS_SECRET_ACCESS_KEY", "not-a-secret\r"),
        ("AWS_REGION", "here "),
    ],
)
def test_a_mistyped_variable_is_named(s3, monkeypatch, name, text):
    monkeypatch.setenv(name, text.format(port=s3.server_port))
    with pytest.raises(GemmserveError, match=f"^{name} "):
        open_store()


def test_no_room_for_a_copy(stored, monkeypatch):
    with monkeypatch.context() as patch:
        full = OSError(errno.ENOSPC, "No space left on device")
        patch.setattr(tempfile, "TemporaryFile", Mock(side_effect=full))
        with pytest.raises(GemmserveError, match="No space left on device; check TMPDIR"):
            stored.weights.get("w")
    assert value(stored, "w") == 2


@pytest.mark.parametrize("bound", ["bytes", "files"])
def test_the_copies_read_least_recently_are_dropped(s3, stored, monkeypatch, bound):
    def downloads(names):
        s3.calls.clear()
        assert [stored.weights.get(name).data.item() for name in names] == list(map(ord, names))
        return [name for name in names if ("GET", f"weights/{file_name(name)}") in s3.calls]

    monkeypatch.setattr(File, "held", type(File.held)())
    if bound == "bytes":
        monkeypatch.setattr(copies, "MOST_BYTES", 2 * len(s3.objects[KEY]))
    else:
        monkeypatch.setattr(copies, "most_held", lambda: 2)
    for name in "abc":
        stored.weights.put(name, [[ord(name)]])
    assert downloads("abac") == list("abac")
    assert (downloads("ac"), downloads("b"), len(File.held)) == ([], ["b"], 2)
    stored.weights.delete("b")  # which makes room
    assert (downloads("a"), downloads("c")) == (["a"], [])


def test_a_name_whose_copy_was_dropped(s3, stored, monkeypatch):
    monkeypatch.setattr(copies, "MOST_BYTES", 1)
    for name in "xyz":
        stored.weights.put(name, [[1]])
    assert [value(stored, name) for name in "wxyz"] == [2, 1, 1, 1]
    s3.before = lambda method, key: 403
    assert (value(stored, "w"), code_of(stored.weights.get, "w")) == (2, "store_down")
    s3.before = lambda method, key: None
    with open_store() as other:
        other.weights.put("x", [[5]])
        other.weights.delete("y")
    assert [code_of(stored.weights.get, name) for name in "xy"] == ["replaced"] * 2
    stored._core.store._monitor._poll()
    assert [value(stored, name) for name in "xy"] == [5, "not_found"]


def test_the_hot_path_makes_no_call(s3, stored):
    pinned = f"w@{stored.weights.describe('w').digest}"
    s3.calls.clear()
    for rows in range(1, 20):
        for name in ("w", pinned):
            assert stored.gemm(np.ones((rows, 1)), name).data.sum() == 2 * rows
    assert s3.calls == []


def test_polling_takes_no_call_for_each_name(s3, stored):
    for name in "xy":
        stored.weights.put(name, [[1]])
    assert [value(stored, name) for name in "wxy"] == [2, 1, 1]
    s3.calls.clear()
    stored._core.store._monitor._poll()
    assert s3.calls == [("GET", ""), ("GET", "format.json")]


def test_a_bucket_that_vanished_is_down_not_empty(s3, stored):
    assert value(stored, "w") == 2
    s3.objects.clear()
    assert code_of(stored._core.store._monitor._poll) == value(stored, "other") == "store_down"
    assert value(stored, "w") == 2


def test_a_passing_fault_is_retried(s3, stored):
    faults = [503, None, 500]
    s3.before = lambda method, key: faults.pop() if faults else None
    assert (value(stored, "w"), faults) == (2, [503])
    stored.weights.put("w", [[3]])
    assert (value(stored, "w"), faults) == (3, [])


def test_an_upload_that_breaks_off_changes_nothing(s3, stored, monkeypatch):
    monkeypatch.setattr(bucket, "PART", 64)
    s3.before = lambda method, key: 403 if method == "PUT" and any(s3.uploads.values()) else None
    assert code_of(stored.weights.put, "w", np.ones((99, 99))) == "store_down"
    assert value(stored, "w") == 2


def test_a_download_that_breaks_off_is_an_outage_and_not_damage(s3, stored):
    s3.cut = KEY
    assert value(stored, "w") == "store_down"
    s3.cut = None
    assert value(stored, "w") == 2


def test_a_silent_bucket_holds_up_one_thread_at_most(s3, monkeypatch):
    monkeypatch.setattr(bucket, "READ_STALL", 1.0)
    speaks = threading.Event()
    with open_store(refresh=SOON) as engine, ThreadPoolExecutor(1) as thread:
        s3.before = lambda method, key: speaks.wait(30) and None
        wait_until(lambda: engine._core.store.problem)
        waiting = thread.submit(value, engine, "w")
        wait_until(lambda: ("GET", KEY) in s3.calls)
        assert value(engine, "x") == "store_down"
        assert ("GET", f"weights/{file_name('x')}") not in s3.calls
        speaks.set()
        assert waiting.result() in ("not_found", "store_down")


def test_a_slow_download_holds_up_no_other_name_and_is_not_left_stale(s3, stored):
    stored.weights.put("x", [[7]])
    fetched, go_on = threading.Event(), threading.Event()
    s3.after = lambda *call: call == ("GET", KEY) and (fetched.set(), go_on.wait(30))
    with open_store(refresh=SOON) as other, ThreadPoolExecutor(2) as threads:
        answers = threads.map(value, [other] * 2, "ww")
        fetched.wait(30)
        assert value(other, "x") == 7
        stored.weights.put("w", [[3]])
        time.sleep(SOON)
        go_on.set()
        assert list(answers) == [3, 3]
    assert s3.calls.count(("GET", KEY)) == 2


def test_a_name_that_changes_during_every_download_is_given_up(s3, stored):
    def replace(*call):
        if call == ("GET", KEY):
            stored.weights.put("w", [[len(s3.calls)]])
            time.sleep(SOON)

    s3.after = replace
    with open_store(refresh=SOON) as other:
        assert value(other, "w") == "replaced"
    assert s3.calls.count(("GET", KEY)) == 3


def test_damage_is_neither_served_nor_listed(s3, stored):
    stored.weights.put("sound", W)
    sound = s3.objects[KEY]
    for damaged in (sound[:-1] + b"\0", sound[:-1], b""):
        s3.objects[KEY] = damaged
        assert value(stored, "w") == "corrupt"
    s3.objects |= {"weights/notes.txt": b"hello", "weights/copy.safetensors": sound}
    assert stored.weights.list() == ["sound"]
    assert_same(stored.weights.get("sound"), W)


@pytest.mark.parametrize(
    ("answer", "code", "word"),
    [
        ((507, "XMinioStorageFull"), "store_full", "space"),
        ((403, "QuotaExceeded"), "store_full", "space"),
        ((400, "ExpiredToken"), "store_down", "AWS_SESSION_TOKEN"),
        ((403, "RequestTimeTooSkewed"), "store_down", "clock"),
        ((400, "AuthorizationHeaderMalformed"), "store_down", "AWS_REGION"),
        ((301, "PermanentRedirect"), "store_down", "AWS_REGION"),
        ((403, "AccessDenied"), "store_down", "right to put"),
        ((405, "MethodNotAllowed"), "store_down", "405 MethodNotAllowed"),
    ],
)
def test_the_cause_of_a_failed_upload_is_named(s3, stored, answer, code, word):
    s3.before = lambda method, key: method == "PUT" and answer
    with pytest.raises(GemmserveError, match=word) as refusal:
        stored.weights.put("w", [[3]])
    assert (refusal.value.code, value(stored, "w")) == (code, 2)


def test_an_expired_token_is_named_whatever_the_call(s3, stored):
    assert value(stored, "w") == 2
    s3.before = lambda method, key: (400, "ExpiredToken")
    calls = (
        stored.weights.list,
        partial(stored.weights.delete, "w"),
        partial(stored.weights.get, "x"),
    )
    for call in (*calls, stored._core.store._monitor._poll):
        with pytest.raises(GemmserveError, match="AWS_SESSION_TOKEN"):
            call()


def test_a_refused_listing_names_the_missing_right(s3, stored):
    s3.before = lambda method, key: not key and (403, "AccessDenied")
    with pytest.raises(GemmserveError, match="right to list"):
        stored.weights.list()


@pytest.mark.parametrize("prefix", ["", "under/here/"])
@pytest.mark.parametrize(
    "stray", ["/x", "a//x", "../x", "b/./x", "..", "z//", f"{file_name('w')}/"]
)
def test_a_stray_key_hides_nothing(s3, prefix, stray):
    s3.objects[f"{prefix}weights/{stray}"] = b""
    with open_store(f"s3://bucket/{prefix}") as engine:
        for name in "uvwxyz":
            engine.weights.put(name, [[1]])
        assert engine.weights.list() == [*"uvwxyz"]


def test_a_key_that_no_listing_can_pass_is_named_and_stops_nothing_else(s3, stored):
    stored.weights.put("x", [[1]])
    s3.objects["weights/a\tb"] = b""
    with open_store() as other:
        assert [value(other, name) for name in "wx"] == [2, 1]
        stored.weights.put("w", [[3]])
        other._core.store._monitor._poll()
        assert [value(other, name) for name in "wx"] == [3, 1]
        with pytest.raises(GemmserveError, match=r"weights/a\?b; remove"):
            other.weights.list()


def test_a_bucket_that_cannot_be_written_says_so_and_serves(s3, stored):
    objects = dict(s3.objects)
    assert stored._core.store.state == "up"
    s3.before = lambda method, key: method == "PUT" and 403
    with open_store(refresh=SOON) as engine:
        store = engine._core.store
        assert (store.state, store.problem, value(engine, "w")) == ("read_only", None, 2)
        s3.before = lambda method, key: None
        wait_until(lambda: store.state == "up")
    assert s3.objects == objects


def test_a_fork_fails_at_once_with_the_cure(s3):
    code = """if True:
        import os, signal, gemmserve
        start = lambda: gemmserve.Engine(store="s3://bucket", devices="cpu", threads=1).close()
        start()
        if not os.fork():
            signal.alarm(20)
            try:
                start()
            except gemmserve.GemmserveError as error:
                print(error, flush=True)
            os._exit(0)
        os.wait()
    """
    assert "spawn" in subprocess.check_output([sys.executable, "-c", code], text=True)
