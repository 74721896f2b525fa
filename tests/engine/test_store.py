import errno
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import numpy as np
import pytest
import safetensors.numpy
from numpy.testing import assert_array_equal

from gemmserve import Engine, GemmserveError, Tensor, TensorInfo
from gemmserve.engine.compile.form import split
from gemmserve.engine.ops.gemm import Gemm
from gemmserve.engine.runtime.job import Job
from gemmserve.engine.store import file

W = Tensor(np.int8([[1, 2], [3, 4]]), [0.5, 0.25], [0, 1], axis=1)
GROUP = {"layer/1.weight": W, "bias": Tensor(np.int32([5, 6])), "data": Tensor(np.float32(7))}


def open_store(folder):
    return Engine(store=folder, devices="cpu", threads=2)


def assert_same(got, expected):
    assert got.info == expected.info
    assert_array_equal(got.data, expected.data, strict=True)


def code_of(call, *arguments, **keywords):
    with pytest.raises(GemmserveError) as caught:
        call(*arguments, **keywords)
    return caught.value.code


def test_the_life_of_a_name(api):
    digest = api.weights.put("life", W)
    assert "life" in api.weights.list()
    assert_same(api.weights.get("life"), W)
    described = api.weights.describe("life")
    assert (described.name, described.digest, described.contents) == ("life", digest, W.info)
    a = np.uint8([[1, 1]])
    assert api.gemm(a, f"life@{digest}").data.tolist() == [[4, 4]]
    assert api.weights.put("life", Tensor(W.data)) != digest
    assert api.gemm(a, "life").data.tolist() == [[4, 6]]
    assert code_of(api.gemm, a, f"life@{digest}") == "digest_mismatch"
    api.weights.delete("life")
    assert code_of(api.gemm, a, "life") == code_of(api.weights.delete, "life") == "not_found"


def test_groups(api):
    digest = api.weights.put("group", GROUP)
    for key, tensor in api.weights.get("group").items():
        assert_same(tensor, GROUP[key])
    assert api.weights.describe("group").contents.keys() == GROUP.keys()
    assert_same(api.weights.get("group/layer/1.weight"), W)
    got = api.gemm(
        np.uint8([[1, 1]]), f"group/layer/1.weight@{digest}", bias=f"group@{digest}/bias"
    )
    assert got.data.tolist() == [[9, 10]]
    with pytest.raises(GemmserveError, match="did you mean bias"):
        api.gemm([[1]], "group/bais")
    with pytest.raises(GemmserveError, match="names a group"):
        api.gemm([[1]], "group")


def test_quantizing_a_group_leaves_vectors_alone(api):
    api.weights.put("mixed", {"w": [[1, -2], [0, 0]], "b": [0.5, 1]}, quantize="INT8", axis=0)
    stored = api.weights.get("mixed")
    assert_same(
        stored["w"], Tensor(np.int8([[64, -127], [0, 0]]), [np.float32(2) / 127, 1], axis=0)
    )
    assert stored["b"].dtype == np.float32


def test_very_many_scales(api):
    rows = Tensor(np.ones((5000, 2), np.int8), np.linspace(1, 2, 5000), axis=0)
    api.weights.put("rows", rows)
    assert_same(api.weights.get("rows"), rows)


def test_a_digest_covers_everything_but_the_name(engine):
    variants = [
        W,
        Tensor(W.data.view(np.uint8), W.scale, W.zero_point, 1),
        Tensor(W.data, W.scale, W.zero_point, 0),
        Tensor(W.data, W.scale, 0, 1),
        Tensor(W.data, 0.5, W.zero_point, 1),
        Tensor(W.data.T, W.scale, W.zero_point, 1),
        Tensor(W.data[None], W.scale, W.zero_point, 2),
        {"w": W},
        {"v": W},
    ]
    digests = [engine.weights.put("digest", variant) for variant in variants]
    assert len(set(digests)) == len(variants)
    assert engine.weights.put("another", W) == digests[0]


def test_memory_keeps_a_copy(engine):
    array = np.float32([[1]])
    engine.weights.put("copied", array)
    array[0] = 2
    assert engine.gemm([[1]], "copied").data == 1


@pytest.mark.parametrize("name", ["", "../up", "a/b", ".hidden", "é", "x" * 129, "a\n", "a b"])
def test_bad_names(api, name):
    assert code_of(api.weights.put, name, W) == "invalid"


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
        (path.parent / "folder.safetensors").mkdir()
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


def test_descriptions_compare_by_value():
    assert TensorInfo([2], "QASYMM8", 0.1, 3) == TensorInfo((2,), np.uint8, [0.1], [3], axis=0)
    assert TensorInfo([2], "u8", 0.1) != TensorInfo([2], "u8", 0.2)
