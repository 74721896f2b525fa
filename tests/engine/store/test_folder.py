"""A store in a folder: restarts, damage, a full disk and other processes."""

import errno
import os
import resource
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import numpy as np
import pytest
import safetensors.numpy

from gemmserve import GemmserveError, Tensor
from gemmserve.engine.compile.form import split
from gemmserve.engine.ops.gemm import Gemm
from gemmserve.engine.runtime.job import Job
from gemmserve.engine.store import file
from gemmserve.engine.store.file import File
from gemmserve.engine.store.format import file_name
from tests.engine.store.common import GROUP, SOON, W, assert_same, code_of, open_store, value
from tests.serving import wait_until


def test_a_restart_keeps_everything(tmp_path):
    with open_store(tmp_path) as engine:
        digests = [engine.weights.put(*item) for item in (("W", GROUP), ("w", W))]
    with open_store(tmp_path) as engine:
        assert engine.weights.list() == ["W", "w"]
        assert [engine.weights.describe(name).digest for name in "Ww"] == digests
        assert_same(engine.weights.get("w"), W)
    files = [safetensors.numpy.load_file(path) for path in tmp_path.glob("weights/*")]
    assert sorted(len(arrays) for arrays in files) == [4, 6]


def test_a_later_format_is_refused(tmp_path):
    open_store(tmp_path).close()
    (tmp_path / "format.json").write_text('{"format": 2}')
    with pytest.raises(GemmserveError, match="upgrade gemmserve"):
        open_store(tmp_path)


def test_a_full_disk_keeps_the_old_contents(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    with open_store(tmp_path) as engine:
        engine.weights.put("w", W)
        monkeypatch.setattr(os, "fsync", full)
        assert code_of(engine.weights.put, "w", [[1]]) == "store_full"
        assert_same(engine.weights.get("w"), W)
    assert not list(tmp_path.glob("incoming/*"))


def test_no_damaged_byte_is_ever_served(tmp_path):
    with open_store(tmp_path) as engine:
        engine.weights.put("w", W)
        [path] = tmp_path.glob("weights/*")
        engine.weights.put("sound", W)
        sound, outcomes = path.read_bytes(), set()
        for index in range(len(sound)):
            path.write_bytes(sound[:index] + bytes([sound[index] ^ 1]) + sound[index + 1 :])
            engine._core.catalogs["weights"]._open.clear()
            try:
                assert_same(engine.weights.get("w"), W)
            except GemmserveError as error:
                outcomes.add(error.code)
        assert outcomes == {"corrupt"}
        with pytest.raises(GemmserveError, match=r"of w \(.*\) is corrupt"):
            engine.gemm(np.uint8([[1, 1]]), "w")
        assert_same(engine.weights.get("sound"), W)
        engine.weights.put("w", W)
        assert engine.gemm(np.uint8([[1, 1]]), "w").data.tolist() == [[4, 4]]


def test_a_damaged_scale_is_caught_though_equal_weights_are_prepared(tmp_path):
    with open_store(tmp_path) as engine:
        engine.weights.put("twin", W)
        [path] = tmp_path.glob("weights/*")
        path.write_bytes(path.read_bytes().replace(W.scale.tobytes(), (W.scale * 2).tobytes()))
        engine.weights.put("w", W)
        a, real = Tensor(np.uint8([[1, 1]]), 1), {"dtype": "float32"}
        assert engine.gemm(a, "w", output=real).data.tolist() == [[2, 1]]
        assert code_of(engine.gemm, a, "twin", output=real) == "corrupt"
        assert code_of(engine.weights.describe, "twin") == "corrupt"


def test_a_listing_leaves_out_what_is_damaged(tmp_path, caplog):
    with open_store(tmp_path) as engine:
        engine.weights.put("first", W)
        [path] = tmp_path.glob("weights/*")
        path.write_bytes(path.read_bytes().replace(b"first", b"fyrst"))
        (path.parent / file_name("folder")).mkdir()
        os.mkfifo(path.parent / file_name("pipe"))
        (path.parent / file_name("loop")).symlink_to(file_name("loop"))
        engine.weights.put("sound", W)
        assert engine.weights.list() == ["sound"]
    assert str(path) in [record.file for record in caplog.records]


def test_opening_sweeps_away_its_own_leftovers_only(tmp_path):
    (tmp_path / "incoming").mkdir()
    for name in ("x.partial", "letter.txt"):
        (tmp_path / "incoming" / name).write_text("something")
    open_store(tmp_path).close()
    assert os.listdir(tmp_path / "incoming") == ["letter.txt"]


def test_what_could_not_be_read_back_is_not_stored(tmp_path):
    with open_store(tmp_path) as engine:
        assert (
            code_of(engine.weights.put, "w", {f"{'[' * 250}{n}": W for n in range(300)})
            == "too_large"
        )
        assert engine.weights.list() == []


def test_a_groups_header_is_read_once(tmp_path, monkeypatch):
    with open_store(tmp_path) as engine:
        engine.weights.put("g", GROUP)
        monkeypatch.setattr(file, "read_header", reads := Mock(wraps=file.read_header))
        assert (len(engine.weights.get("g")), reads.call_count) == (3, 1)


def test_a_request_in_flight_keeps_the_weights_it_started_with(tmp_path):
    with open_store(tmp_path) as engine:
        engine.weights.put("w", [[2]])
        form, arrays = split(Gemm, {"a": [[1]], "b": "w"})
        plan = engine._core.plans.get(form)
        engine.weights.put("w", [[3]])
        engine._core.manager.run(job := Job(plan, plan.feed(arrays)))
        assert job.results()["output"].data == 2
        assert engine.gemm([[1]], "w").data == 3
        assert len(list(tmp_path.glob("*/*"))) == 1


def test_a_group_is_replaced_whole_under_load(tmp_path):
    stop = threading.Event()

    def ask(engine):
        answers = set()
        while not stop.is_set():
            answers.add(engine.gemm([[1]], "g/w", bias="g/b").data.item())
        return answers

    with open_store(tmp_path) as engine, ThreadPoolExecutor(3) as threads:
        engine.weights.put("g", {"w": [[0]], "b": [0]})
        askers = [threads.submit(ask, engine) for _ in range(3)]
        for version in range(1, 30):
            engine.weights.put("g", {"w": [[version]], "b": [1000 * version]})
            assert engine.gemm([[1]], "g/w", bias="g/b").data == 1001 * version
        stop.set()
        assert {answer % 1001 for asker in askers for answer in asker.result()} == {0}


def test_a_folder_leaves_most_descriptors_to_others(tmp_path, monkeypatch):
    monkeypatch.setattr(File, "held", type(File.held)())
    monkeypatch.setattr(resource, "getrlimit", lambda kind: (8, 8))
    with open_store(tmp_path) as engine, open_store(tmp_path) as other:
        for name in "abcd":
            engine.weights.put(name, [[1]])
            engine.weights.describe(name)
        assert len(File.held) == 2
        other.weights.put("d", [[5]])
        assert [value(engine, "d"), value(engine, "d")] == ["replaced", 5]


def test_a_folder_does_not_load_obstore(tmp_path):
    code = "import sys, gemmserve; gemmserve.Engine(store=sys.argv[1], devices='cpu').close()"
    subprocess.run(
        [sys.executable, "-c", f"{code}; assert 'obstore' not in sys.modules", tmp_path], check=True
    )


@pytest.mark.parametrize(
    ("number", "state", "code", "word"),
    [
        (errno.EROFS, "read_only", "store_down", "read-only"),
        (errno.ENOSPC, "full", "store_full", "space"),
    ],
)
def test_a_folder_that_cannot_be_written_says_so_and_serves(
    tmp_path, monkeypatch, number, state, code, word
):
    def refusing(path, flags, *rest, open=os.open, **keywords):
        if flags & (os.O_WRONLY | os.O_RDWR) and str(path).startswith(str(tmp_path)):
            raise OSError(number, os.strerror(number))
        return open(path, flags, *rest, **keywords)

    with open_store(tmp_path) as engine:
        engine.weights.put("w", [[2]])
        assert engine._core.store.state == "up"
    monkeypatch.setattr(os, "open", refusing)
    with open_store(tmp_path, SOON) as engine:
        store = engine._core.store
        assert (store.state, store.problem, value(engine, "w")) == (state, None, 2)
        with pytest.raises(GemmserveError, match=word) as refusal:
            engine.weights.put("w", [[3]])
        assert refusal.value.code == code
        monkeypatch.undo()
        engine.weights.put("w", [[3]])
        wait_until(lambda: store.state == "up")


def test_a_file_overwritten_by_hand_is_seen_at_the_next_poll(tmp_path):
    path = f"weights/{file_name('w')}"
    with open_store(tmp_path / "a") as engine, open_store(tmp_path / "b") as other:
        engine.weights.put("w", [[2]])
        other.weights.put("w", [[3]])
        assert value(engine, "w") == 2
        (tmp_path / "a" / path).write_bytes((tmp_path / "b" / path).read_bytes())
        os.utime(tmp_path / "a" / path, (1, 1))  # a coarse clock might not have moved
        engine._core.catalogs["weights"].refresh()
        assert value(engine, "w") == 3
