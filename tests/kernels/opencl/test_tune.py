"""`gemmserve tune`, and what becomes of the choice that it saves."""

import json
import sys
from dataclasses import replace

import numpy as np
import pytest

from gemmserve.kernels import opencl
from gemmserve.kernels.buffers import FLOAT32, INT8
from gemmserve.kernels.opencl.source.paths import NVIDIA_PATHS
from gemmserve.kernels.opencl.source.tiles import ProductShape, Tile
from gemmserve.kernels.opencl.tuning import choices, search
from gemmserve.service.cli import main
from tests.kernels.opencl.devices import first_device

SMALL, LARGE = Tile(32, 32, 2, (4, 4)), Tile(128, 64, 2, (8, 8))


@pytest.fixture(autouse=True)
def own_configuration(monkeypatch, tmp_path):
    monkeypatch.setattr(choices, "user_config_path", lambda name: tmp_path)


def default(info):
    return choices.default_tunings(info, "portable")[0]


def saved(info):
    return choices.with_saved_tiles(info, default(info))


def run(monkeypatch, *flags):
    monkeypatch.setattr(sys, "argv", ["gemmserve", "tune", *flags])
    with pytest.raises(SystemExit) as stop:
        main()
    return stop.value.code


def test_the_command_saves_tiles_that_the_device_then_uses(monkeypatch, capsys, caplog):
    info = first_device()
    (working,) = default(info).integer_tiles
    broken = Tile(24, 32, 2, (4, 4))  # not a whole number of passes
    monkeypatch.setattr(choices, "candidates", lambda path, dtype: (broken, working))
    monkeypatch.setattr(search, "SHAPES", search.SHAPES[:2])
    monkeypatch.setattr(opencl, "discover", lambda gpus_only: opencl.Discovery((info,), None))
    assert not run(monkeypatch, "--devices=cpu,opencl", "--opencl-path=portable")
    assert str(choices.saved_file(info, "portable")) in capsys.readouterr().out
    assert f"{broken.name} is left out" in caplog.text
    (tile,) = saved(info).integer_tiles
    assert tile.name == working.name
    assert tile.costs != working.costs


def test_without_a_device_the_command_says_why(monkeypatch):
    assert "nothing to tune. No GPU is used" in run(monkeypatch, "--devices=cpu")


def test_tiles_are_kept_only_where_they_win():
    shapes = [
        ProductShape(1, size, size, size // 16, size == 256) for size in (32, 128, 256, 999, 4096)
    ]
    truth = [
        replace(SMALL, costs=(3, 0.2, 0.1, 0, 0)),
        replace(LARGE, costs=(6, 1, 0.3, 0.1, 0)),
        Tile(64, 64, 2, (8, 4), costs=(7, 1, 0.5, 0, 0)),
    ]
    times = {
        replace(tile, costs=Tile.costs): [tile.microseconds(shape, 8) for shape in shapes]
        for tile in truth
    }
    chosen, achieved = search.choose(times, shapes, units=8)
    assert [tile.name for tile in chosen] == [SMALL.name, LARGE.name]
    assert np.allclose(achieved, np.min(list(times.values()), axis=0))


GOOD = {"float32": {LARGE.name: [1, 2, 3, 0, 0]}, "int8": {SMALL.name: [4, 5, 6, 0, 0]}}


@pytest.mark.parametrize(
    "spoiled",
    [
        "",
        "[]",
        {"int8": {}},
        {"int8": []},
        {"int8": {"a tile of another version": [1] * 5}},
        {"int8": {SMALL.name: [1, 2]}},
        {"int8": {SMALL.name: ["fast"] * 5}},
        {"int8": {SMALL.name: [10**400] * 5}},
        {"int8": {SMALL.name: [float("nan")] * 5}},
    ],
)
def test_a_spoiled_choice_is_named_and_the_defaults_serve(spoiled, caplog):
    info = first_device()
    file = search.save(info, "portable", GOOD)
    assert saved(info).float_tiles[0].costs == (1, 2, 3, 0, 0)
    file.write_text(spoiled if isinstance(spoiled, str) else json.dumps(GOOD | spoiled))
    assert saved(info) == default(info)
    assert str(file) in caplog.text


def test_saved_tiles_that_the_driver_refuses_cost_neither_device_nor_path(monkeypatch, caplog):
    info, broken = first_device(), Tile(24, 32, 2, (4, 4))
    monkeypatch.setattr(choices, "candidates", lambda path, dtype: (broken,))
    file = search.save(info, "portable", {dtype: {broken.name: [1] * 5} for dtype in GOOD})
    assert broken.name == saved(info).integer_tiles[0].name
    backend = opencl.OpenClBackend(info, "portable")
    assert backend.context.tuning == default(info)
    assert str(file) in caplog.text


@pytest.mark.parametrize("path", NVIDIA_PATHS)
def test_the_shipped_choices_suit_their_paths(path):
    tuning = choices.nvidia_tuning(path)
    assert {tile.multiply for tile in tuning.tiles(FLOAT32)} == {"portable"}
    assert {tile.multiply for tile in tuning.tiles(INT8)} == {path.replace("dp4a", "portable")}
