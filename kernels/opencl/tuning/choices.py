"""Tile sizes as data: the candidates, and which of them a device uses.

A choice names tiles with their costs, for float32 and for int8 on one path. Those of choices.json
were timed by `gemmserve tune` on an H100 or H200. One that a user has saved comes first.
"""

from __future__ import annotations

import json
import logging
import math
import re
from dataclasses import replace
from pathlib import Path

from platformdirs import user_config_path

from gemmserve.kernels.buffers import FLOAT32, INT8, DType
from gemmserve.kernels.opencl.runtime.discovery import DeviceInfo
from gemmserve.kernels.opencl.source.paths import NVIDIA_PATHS
from gemmserve.kernels.opencl.source.tiles import Tile, Tuning

_log = logging.getLogger(__name__)

Choice = dict[str, dict[str, list[float]]]  # by type and then by tile

_SMALL, _MEDIUM = Tile(32, 32, 2, (4, 4)), Tile(64, 64, 2, (8, 4))
_NARROW = Tile(32, 32, 2, (8, 4))
ANY_GPU = Tuning(128, (_MEDIUM,), (_MEDIUM,))
# Each has smaller work-groups than the one before.
_PORTABLE = (ANY_GPU, Tuning(64, (_SMALL,), (_SMALL,)), Tuning(32, (_NARROW,), (_NARROW,)))

# Within the 32 KiB of local memory that every device has.
_ANY = (
    _NARROW,
    _SMALL,
    _MEDIUM,
    Tile(64, 64, 4, (4, 4)),
    Tile(64, 64, 2, (8, 8)),
    Tile(128, 64, 4, (8, 4)),
    Tile(128, 64, 2, (8, 8)),
)
_NVIDIA = (
    Tile(128, 128, 4, (8, 8), residents=2),
    Tile(128, 128, 4, (16, 8), residents=2),
    Tile(128, 64, 4, (8, 8), residents=3),
    Tile(64, 64, 4, (8, 4), residents=4),
    Tile(32, 32, 4, (4, 4), residents=8),
)
_MMA = (
    Tile(128, 128, 4, (64, 64), "mma", 2, 2),
    Tile(128, 128, 4, (64, 32), "mma", 2, 2),
    Tile(128, 64, 4, (64, 32), "mma", 3, 3),
    Tile(128, 64, 4, (32, 32), "mma", 3, 2),
    Tile(64, 64, 4, (32, 32), "mma", 5, 4),
)
_WGMMA = tuple(
    Tile(rows, columns, 8, (16, columns), "wgmma", stages, residents)
    for rows, columns, stages, residents in (
        (128, 256, 4, 1),
        (192, 128, 4, 1),
        (128, 128, 6, 1),
        (192, 64, 5, 1),
        (128, 64, 8, 1),
        (64, 128, 4, 2),
        (64, 128, 8, 1),
        (64, 64, 6, 2),
        (64, 32, 8, 2),
    )
)


def candidates(path: str, dtype: DType) -> tuple[Tile, ...]:
    if path not in NVIDIA_PATHS:
        return _ANY
    return _NVIDIA if dtype == FLOAT32 else {"wgmma": _WGMMA, "mma": _MMA, "dp4a": _NVIDIA}[path]


def default_tunings(info: DeviceInfo, path: str) -> list[Tuning]:
    """The best first. The rest are for a device whose kernels cannot take its work-groups."""
    if path in NVIDIA_PATHS:
        tunings = [nvidia_tuning(path)]
    else:
        most = min(info.handle.max_work_group_size, 128 if info.is_gpu else 64)
        tunings = [tuning for tuning in _PORTABLE[:-1] if tuning.group <= most] + [_PORTABLE[-1]]
    units = info.handle.max_compute_units
    return [replace(each, path=path, is_gpu=info.is_gpu, compute_units=units) for each in tunings]


def nvidia_tuning(path: str) -> Tuning:
    choices = json.loads(Path(__file__).with_suffix(".json").read_bytes())
    return with_choice(Tuning(256, (), (), path), choices[path])


def with_saved_tiles(info: DeviceInfo, tuning: Tuning) -> Tuning:
    path = tuning.path
    try:
        return with_choice(tuning, json.loads(saved_file(info, path).read_bytes()))
    except FileNotFoundError:
        pass
    except Exception as error:  # a file can be wrong in any way
        ignore_saved(info, path, error)
    return tuning


def ignore_saved(info: DeviceInfo, path: str, error: Exception) -> None:
    file = saved_file(info, path)
    _log.warning("%s is ignored (%r); run `gemmserve tune` again, or delete it", file, error)


def saved_file(info: DeviceInfo, path: str) -> Path:
    name = "-".join(re.findall(r"[a-z0-9]+", f"{info.name} {path}".lower()))
    return user_config_path("gemmserve") / "tiles" / f"{name}.json"


def with_choice(tuning: Tuning, choice: Choice) -> Tuning:
    def chosen(dtype: DType) -> tuple[Tile, ...]:
        known = {tile.name: tile for tile in candidates(tuning.path, dtype)}
        named = choice[dtype.name].items()
        tiles = tuple(replace(known[name], costs=tuple(costs)) for name, costs in named)
        if not tiles or not all(map(_has_costs, tiles)):
            raise ValueError(f"it lacks costs for {dtype}")
        return tiles

    return replace(tuning, float_tiles=chosen(FLOAT32), integer_tiles=chosen(INT8))


def _has_costs(tile: Tile) -> bool:
    return len(tile.costs) == len(Tile.costs) and all(map(math.isfinite, tile.costs))
