"""Which instructions a device has, and the terms in which its tiles are described."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from gemmserve.kernels.buffers import FLOAT32, DType

if TYPE_CHECKING:
    import pyopencl as cl

# The ways to multiply 8-bit values, fastest first.
PATHS = ("wgmma", "mma", "dp4a", "khronos", "arm", "portable")
TENSOR_PATHS, NVIDIA_PATHS = PATHS[:2], PATHS[:3]
WARPGROUP = 128  # the work-items that share a wgmma


class Extent(NamedTuple):
    """Of a product: that many matrices, with the depth in chunks."""

    matrices: int
    rows: int
    columns: int
    depth: int
    gathers: bool


@dataclass(frozen=True)
class Tile:
    """One build of the tiled kernels."""

    rows: int
    columns: int
    depth: int  # in chunks of 16 bytes
    part: tuple[int, int]  # the rows and columns that a work-item sums; on tensor cores, a warp
    multiply: str = "portable"  # or a path of tensor cores
    stages: int = 2  # of a tensor path's pipeline
    residents: int = 1  # how many work-groups must fit an NVIDIA unit together
    costs: tuple[float, ...] = (0, 0, 1, 0, 0)  # microseconds for each amount in `workload`

    @property
    def name(self) -> str:
        sizes = f"{self.rows}x{self.columns}x{self.depth}-{self.part[0]}x{self.part[1]}"
        return f"{sizes}-{self.stages}-{self.residents}"

    @property
    def uses_tensor_cores(self) -> bool:
        return self.multiply in TENSOR_PATHS

    @property
    def threads(self) -> int:
        parts = self.rows // self.part[0] * (self.columns // self.part[1])
        if not self.uses_tensor_cores:
            return parts
        return 32 * parts + WARPGROUP * (self.multiply == "wgmma")

    def count(self, extent: Extent) -> int:
        return extent.matrices * -(-extent.rows // self.rows) * -(-extent.columns // self.columns)

    def groups(self, tiles: int, units: int) -> int:
        """Only wgmma's work-groups take more than one tile."""
        return min(tiles, units * self.residents) if self.multiply == "wgmma" else tiles

    def workload(self, extent: Extent, units: int) -> list[int]:
        """The launch; the tiles of the busiest unit, their steps, and those again if they gather;
        and the steps of one tile, which nothing can overlap."""
        each, steps = -(-self.count(extent) // units), -(-extent.depth // self.depth)
        return [1, each, each * steps, each * steps * extent.gathers, steps]

    def microseconds(self, extent: Extent, units: int) -> float:
        pairs = zip(self.costs, self.workload(extent, units), strict=True)
        return sum(cost * amount for cost, amount in pairs)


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
