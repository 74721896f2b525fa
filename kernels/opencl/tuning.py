"""Which instructions and which tile sizes a device uses."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from gemmserve.kernels.buffers import FLOAT32, DType

if TYPE_CHECKING:
    import pyopencl as cl

# The ways to multiply 8-bit values, fastest first.
PATHS = ("wgmma", "mma", "dp4a", "khronos", "arm", "portable")
TENSOR_PATHS, NVIDIA_PATHS = PATHS[:2], PATHS[:3]


@dataclass(frozen=True)
class Tile:
    """One build of cl/tiled.cl."""

    rows: int
    columns: int
    depth: int  # in chunks of 16 bytes
    part: tuple[int, int]  # the rows and columns that a work-item sums; on tensor cores, a warp
    multiply: str = "portable"  # which cl/multiply_*.cl
    stages: int = 2  # of a tensor path's pipeline
    residents: int = 1  # how many work-groups must fit the registers of an NVIDIA unit together
    cache: str = "cgcg"
    # Its time for one output is `depth_cost` for each chunk of depth, plus `stage_cost`. Only the
    # ratios among a device's tiles matter.
    depth_cost: float = 1.0
    stage_cost: float = 0.0

    @property
    def uses_tensor_cores(self) -> bool:
        return self.multiply in TENSOR_PATHS

    @property
    def threads(self) -> int:
        parts = self.rows // self.part[0] * (self.columns // self.part[1])
        return 32 * parts if self.uses_tensor_cores else parts


@dataclass(frozen=True)
class Tuning:
    group: int  # the work-items in a group of every kernel but the tiled one
    float_tiles: tuple[Tile, ...]
    integer_tiles: tuple[Tile, ...]
    path: str = "portable"
    is_gpu: bool = True
    compute_units: int = 1

    def tiles(self, dtype: DType) -> tuple[Tile, ...]:
        return self.float_tiles if dtype == FLOAT32 else self.integer_tiles


_SMALL, _MEDIUM = Tile(32, 32, 2, (4, 4)), Tile(64, 64, 2, (8, 4))
SMALL_GROUPS = Tuning(64, (_SMALL,), (_SMALL,))
ANY_GPU = Tuning(128, (_MEDIUM,), (_MEDIUM,))

# Measured on an H200.
_FLOAT = (
    Tile(128, 128, 4, (8, 8), residents=2),
    Tile(64, 64, 4, (8, 4), residents=4, depth_cost=1.5),
)
_MMA = (
    Tile(128, 64, 4, (64, 32), "mma", stages=3, residents=3),
    Tile(64, 64, 8, (32, 32), "mma", stages=2, depth_cost=1.8),
)
_WGMMA = (
    Tile(128, 256, 8, (16, 256), "wgmma", stages=4, stage_cost=40),
    Tile(128, 128, 8, (16, 128), "wgmma", 3, residents=2, depth_cost=1.2, stage_cost=20),
    Tile(128, 64, 8, (16, 64), "wgmma", 3, residents=3, depth_cost=1.7, stage_cost=22),
    Tile(64, 64, 8, (16, 64), "wgmma", 4, residents=3, depth_cost=2.1, stage_cost=25),
)
NVIDIA = {
    path: Tuning(256, _FLOAT, tiles, path)
    for path, tiles in zip(NVIDIA_PATHS, (_WGMMA, _MMA, _FLOAT), strict=True)
}


def compute_capability(device: cl.Device) -> tuple[int, int]:
    """NVIDIA's generation of a device, or (0, 0) for another vendor's."""
    if "cl_nv_device_attribute_query" not in device.extensions.split():
        return 0, 0
    return device.compute_capability_major_nv, device.compute_capability_minor_nv


def paths_offered(device: cl.Device) -> list[str]:
    """What the device claims to support, fastest first. The self-test has the last word."""
    extensions, capability = device.extensions.split(), compute_capability(device)
    offered = {
        "wgmma": capability == (9, 0),
        "mma": capability >= (8, 0),
        "dp4a": capability >= (6, 1),
        "khronos": "cl_khr_integer_dot_product" in extensions,
        "arm": "cl_arm_integer_dot_product_int8" in extensions,
        "portable": True,
    }
    return [path for path in PATHS if offered[path]]


def tuning_for(device: cl.Device, path: str, is_gpu: bool) -> Tuning:
    general = ANY_GPU if is_gpu and device.max_work_group_size >= ANY_GPU.group else SMALL_GROUPS
    tuning = NVIDIA.get(path, general)
    return replace(tuning, path=path, is_gpu=is_gpu, compute_units=device.max_compute_units)
