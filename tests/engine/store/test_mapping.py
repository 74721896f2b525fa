"""Members that stay in their file."""

import os
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from gemmserve import Tensor
from gemmserve.engine.store import mapping
from tests.engine.store.common import GROUP, W, code_of, open_store


def members(engine, name):
    return engine._core.catalogs["weights"].get(name).members


def resident_mib():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") >> 20


@pytest.fixture
def local(tmp_path):
    with (tmp_path / "file").open("w") as file:
        if not mapping.can_map(file.fileno()):
            pytest.skip("the temporary folder is not on a local file system")


def test_a_large_table_among_many_members_is_not_resident(tmp_path, local, monkeypatch):
    table = np.random.default_rng(0).integers(-128, 128, (250_000, 384), np.int8)
    group = {f"layer{n}": Tensor(np.full((4, 4), n, np.float32)) for n in range(300)}
    group |= {"table": Tensor(table, 0.5), "tokenizer.json": Tensor(np.frombuffer(b"{}", np.uint8))}
    with open_store(tmp_path) as engine:
        engine.weights.put("model", group)
        stored = members(engine, "model")
        memory, descriptors = resident_mib(), len(os.listdir("/proc/self/fd"))
        views = {key: member.map() for key, member in stored.items()}
        assert_array_equal(views["table"][[0, 123_456, -1]], table[[0, 123_456, -1]])
        assert resident_mib() - memory < table.nbytes / 4 / 2**20
        assert len(os.listdir("/proc/self/fd")) <= descriptors + 1
        assert (views["tokenizer.json"].tobytes(), views["layer7"].min()) == (b"{}", 7)
        monkeypatch.setattr(mapping, "pieces_digest", Mock(side_effect=AssertionError))
        assert np.shares_memory(stored["table"].map()[0], views["table"][0])


@pytest.mark.parametrize("local_files", ["as they are", "none"])
def test_a_map_is_read_only_and_outlives_its_name(shared, monkeypatch, local_files):
    if local_files == "none":
        monkeypatch.setattr(mapping, "_LOCAL", "none")
    with open_store(shared.location) as engine:
        engine.weights.put("g", GROUP)
        stored = members(engine, "g")
        early = stored["bias"].map()
        engine.weights.put("g", [[1]])
        for key, tensor in GROUP.items():
            assert_array_equal(stored[key].map(), tensor.data, strict=True)
    del stored
    assert (early.tolist(), early.flags.writeable) == ([5, 6], False)


@pytest.mark.parametrize(
    "damage", [lambda data: data[:-1] + b"?", lambda data: data[:-1], lambda data: b""]
)
def test_damage_is_never_mapped(tmp_path, damage):
    with open_store(tmp_path) as engine:
        engine.weights.put("g", {"w": W})
        member = members(engine, "g")["w"]
        [path] = tmp_path.glob("weights/*")
        path.write_bytes(damage(path.read_bytes()))
        assert code_of(member.map) == "corrupt"


def test_pages_that_were_read_are_let_go_with_their_view_or_when_asked(tmp_path):
    with open_store(tmp_path) as engine:
        engine.weights.put("model", {"table": Tensor(np.ones(32 << 20, np.int8))})
        table = members(engine, "model")["table"]
        kept, before = table.map(), resident_mib()
        least = table.map().min()
        assert least == 1 and resident_mib() - before < 8
        assert kept.min() == 1 and resident_mib() - before > 24
        mapping.FileMap.release_all()
        assert resident_mib() - before < 8 and kept.max() == 1
