"""The terms in which a device's tiles are described."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from gemmserve.kernels.buffers import FLOAT32, DType
from gemmserve.kernels.opencl.source.paths import TENSOR_PATHS

WARPGROUP = 128  # the work-items that share a wgmma

# Work is counted in the operations of a plain kernel. These are cautious guesses of how many one
# compute unit does in a second. They decide only how a long run is cut into pieces.
_GPU_RATE, _CPU_RATE = 5e9, 1e9
_PIECE_SECONDS = 0.03


class ProductShape(NamedTuple):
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

    def count(self, shape: ProductShape) -> int:
        return shape.matrices * -(-shape.rows // self.rows) * -(-shape.columns // self.columns)

    def workload(self, shape: ProductShape, units: int) -> list[int]:
        """The launch; the tiles of the busiest unit, their steps, and those again if they gather;
        and the steps of one tile, which nothing can overlap."""
        each, steps = -(-self.count(shape) // units), -(-shape.depth // self.depth)
        return [1, each, each * steps, each * steps * shape.gathers, steps]

    def microseconds(self, shape: ProductShape, units: int) -> float:
        pairs = zip(self.costs, self.workload(shape, units), strict=True)
        return sum(cost * amount for cost, amount in pairs)


@dataclass(frozen=True)
class Tuning:
    group: int  # the work-items in a group of every kernel but the tiled one: 32 or more
    float_tiles: tuple[Tile, ...]
    integer_tiles: tuple[Tile, ...]
    path: str = "portable"
    is_gpu: bool = True
    compute_units: int = 1

    def __hash__(self) -> int:
        """Without the tiles, since runs look things up by it."""
        return hash((self.group, self.path, self.compute_units))

    @property
    def has_tensor_cores(self) -> bool:
        return self.path in TENSOR_PATHS

    @property
    def piece_work(self) -> float:
        """How much work is enqueued between two looks at a run's `StopFlag`."""
        return _PIECE_SECONDS * self.compute_units * (_GPU_RATE if self.is_gpu else _CPU_RATE)

    def tiles(self, dtype: DType) -> tuple[Tile, ...]:
        return self.float_tiles if dtype == FLOAT32 else self.integer_tiles
