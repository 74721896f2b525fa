"""Which instructions and which tile sizes a device uses."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pyopencl as cl

# The ways to multiply 8-bit values, fastest first.
PATHS = ("dp4a", "khronos", "arm", "portable")


@dataclass(frozen=True)
class Tile:
    """One build of cl/tiled.cl."""

    rows: int
    columns: int
    depth: int  # in chunks of 16 bytes
    # How much of the tile a work-item sums.
    part_rows: int
    part_columns: int
    # Its time for one output is `depth_cost` for each chunk of depth, plus `stage_cost`. Only the
    # ratios among a device's tiles matter.
    depth_cost: float = 1.0
    stage_cost: float = 0.0

    @property
    def threads(self) -> int:
        return self.rows // self.part_rows * (self.columns // self.part_columns)


@dataclass(frozen=True)
class Tuning:
    path: str
    group: int  # the work-items in a group of every kernel but the tiled one
    unrolls: bool
    compute_units: int
    float_tiles: tuple[Tile, ...]
    integer_tiles: tuple[Tile, ...]


_SMALL_GROUP: tuple[Tile, ...] = (Tile(32, 32, 2, 4, 4),)
_ANY_GPU = (Tile(64, 64, 2, 8, 4),)
_NVIDIA = (Tile(128, 128, 4, 8, 8), Tile(64, 64, 4, 4, 4, depth_cost=1.5))


def compute_capability(device: cl.Device) -> tuple[int, int]:
    """NVIDIA's generation of a device, or (0, 0) for another vendor's."""
    if "cl_nv_device_attribute_query" not in device.extensions.split():
        return 0, 0
    return device.compute_capability_major_nv, device.compute_capability_minor_nv


def paths_offered(device: cl.Device) -> list[str]:
    """What the device claims to support, fastest first. The self-test has the last word."""
    extensions, capability = device.extensions.split(), compute_capability(device)
    offered = {
        "dp4a": capability >= (6, 1),
        "khronos": "cl_khr_integer_dot_product" in extensions,
        "arm": "cl_arm_integer_dot_product_int8" in extensions,
        "portable": True,
    }
    return [path for path in PATHS if offered[path]]


def tuning_for(device: cl.Device, path: str, is_gpu: bool) -> Tuning:
    if not is_gpu or device.max_work_group_size < 128:
        group, tiles = 64, _SMALL_GROUP
    elif compute_capability(device) >= (5, 0):
        group, tiles = 256, _NVIDIA
    else:
        group, tiles = 128, _ANY_GPU
    return Tuning(path, group, is_gpu, device.max_compute_units, tiles, tiles)
