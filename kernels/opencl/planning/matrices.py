"""The one form that products are put in, and the tile and launch that suit its live size."""

from __future__ import annotations

import ctypes
import math
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from gemmserve.kernels.buffers import FLOAT32, UINT8, Buffer, DType
from gemmserve.kernels.opencl.planning import chains, fields
from gemmserve.kernels.opencl.planning.builder import ScheduleBuilder
from gemmserve.kernels.opencl.planning.fields import window_record
from gemmserve.kernels.opencl.planning.stage import (
    StageBuffers,
    StageForm,
    quickest_form,
)
from gemmserve.kernels.opencl.runtime.launch import Launch, Live, Memory, Region
from gemmserve.kernels.opencl.source.modules import tiled_module, untiled_module
from gemmserve.kernels.opencl.source.records import (
    CHUNK,
    argument_record,
    ceil_div,
    divisor,
    record,
    record_from,
)
from gemmserve.kernels.opencl.source.tiles import ProductShape, Tile, Tuning
from gemmserve.kernels.steps import Pair, Window

ONE_TAP = Window((1, 1))

_BAND = 16  # as in operands.cl
_SKINNY_ROWS, _SKINNY_COLUMNS = 16, 4
_WARP_CHUNKS, _GROUP_COLUMNS = 32, 128  # as in few_rows.cl
_LINK_TASKS = 64  # with more tasks, fewer would hold their weights in advance
_BRIEF = 7  # microseconds
_FLOAT_SUMS = 16  # of a team in skinny_float.cl
# A GPU's tiled kernels do an operation in this share of a plain kernel's time, or less.
_TILED_SHARE, _TENSOR_SHARE = 1 / 16, 1 / 256


class Matrices(NamedTuple):
    """A product as a list of matrices whose rows are gathered from an image."""

    number: int
    rows: int
    columns: int
    image: tuple[int, int, int]  # images, height, width
    window: Window
    output_plane: Pair
    groups: int
    channels: int  # of one group, in each tap
    dtype: DType

    @property
    def chunks_per_tap(self) -> int:
        return ceil_div(self.channels * self.dtype.itemsize, CHUNK)

    @property
    def taps(self) -> int:
        return math.prod(self.window.size)

    @property
    def depth(self) -> int:
        return self.taps * self.chunks_per_tap

    @property
    def gathers(self) -> bool:
        """Whether a row is anything but the pixel of the same number."""
        return self.window != ONE_TAP or self.output_plane != self.image[1:]

    def live(self, live: Live, output: Buffer) -> Matrices:
        """A batch of GEMMs has fewer matrices, and any other product fewer rows."""
        if self.number > self.groups:
            return self._replace(number=live.part(output, self.number))
        return self._replace(rows=live.part(output, self.rows))


@dataclass(frozen=True)
class LeftOperand:
    memory: Memory
    matrices: Matrices
    output: Buffer  # of the step, whose live part the matrices share
    zero_point: int
    row_zero_points: Memory | None = None


def best_tile(tuning: Tuning, m: Matrices) -> Tile | None:
    """The tile that should finish first, or None for the skinny kernel."""
    shape = ProductShape(m.number, m.rows, m.columns, m.depth, m.gathers)
    units = tuning.compute_units
    tile = min(tuning.tiles(m.dtype), key=lambda tile: tile.microseconds(shape, units))
    # Bulk copies read weights faster than work-items can, if there are tiles for enough units.
    copies_in_bulk = tile.multiply == "wgmma" and 2 * tile.count(shape) > units
    # The skinny float kernel takes as long again for every four rows.
    fills_units = m.dtype == FLOAT32 and m.rows > 4 and tile.count(shape) > 2 * units
    # A query's rows. The skinny kernel takes about this long, however small their product is.
    is_brief = tile.multiply == "wgmma" and m.rows > 2 and tile.microseconds(shape, units) < _BRIEF
    has_few_rows = m.rows <= _SKINNY_ROWS and not (copies_in_bulk or fills_units or is_brief)
    return None if has_few_rows or m.columns <= _SKINNY_COLUMNS else tile


def add_product(
    builder: ScheduleBuilder,
    source: LeftOperand,
    weights: Memory,
    weight_matrices: int,
    buffers: StageBuffers,
    stage: ctypes.Structure,
    side_by_side: bool,
) -> None:
    """The matrices' results lie side by side, or one below the other."""
    tuning, whole = builder.tuning, source.matrices
    buffers = buffers._replace(row_zero_points=source.row_zero_points)
    for_skinny = [source.memory, weights, *buffers]
    for_tiles = [source.memory, weights, _padding(builder, source), *buffers]
    form = quickest_form(buffers, stage) if whole.columns % 4 == 0 else StageForm.ANY

    def launch(live: Live) -> Launch:
        m = whole.live(live, source.output)
        tile, bare = _bare_launch(tuning, m, weight_matrices, side_by_side)
        product = record_from("Product", bare.record)
        product.padding = (source.zero_point & 0xFF) * 0x01010101
        product.stage = stage
        flips = m.dtype == UINT8 and not (tile and tile.uses_tensor_cores)
        product.stage.zero_point_in = source.zero_point - 128 * flips
        if tile is None:
            return bare._replace(buffers=for_skinny, record=bytes(product))
        product.stage.form = form
        kernel = f"tiled_{form.name.lower()}" if tile.multiply == "wgmma" else "tiled"
        return bare._replace(kernel=kernel, buffers=for_tiles, record=bytes(product))

    like = whole, weight_matrices, side_by_side, source.zero_point, form, bytes(stage)
    link = None
    if tuning.has_tensor_cores and form >= StageForm.FLOAT16 and chains.takes(whole.rows):
        link = _as_link(source, weights, buffers, stage, form)
    builder.add(launch, like, link)


def _as_link(
    source: LeftOperand,
    weights: Memory,
    b: StageBuffers,
    stage: ctypes.Structure,
    form: StageForm,
) -> chains.Link | None:
    """See cl/few_rows.cl."""
    m, early = source.matrices, (weights, b.multipliers, b.column_sums, b.bias)
    splits = [split for split in (1, 2, 4, 8) if split * _WARP_CHUNKS >= m.depth]
    is_plain = m.number == 1 and m.dtype == UINT8 and not m.gathers
    if not (is_plain and splits) or any(isinstance(memory, Region) for memory in early):
        return None
    tasks = {split: ceil_div(m.columns * split, _GROUP_COLUMNS) for split in splits}
    split = max((one for one in splits if tasks[one] <= _LINK_TASKS), default=splits[0])
    product = record("Product", columns=m.columns, depth=m.depth, stage=stage)
    product.pixel_pitch, product.team_bits = m.depth, split.bit_length() - 1
    product.stage.zero_point_in, product.stage.form = source.zero_point, form
    buffers = source.memory, *early, b.output, b.row_scales, b.addend
    rows = source.output.reshape(m.rows, -1)
    return chains.Link(chains.Kind.PRODUCT, product, buffers, rows, tasks[split])


@lru_cache(maxsize=2048)  # a model repeats its shapes, from layer to layer and run to run
def _bare_launch(
    tuning: Tuning, m: Matrices, weight_matrices: int, side_by_side: bool
) -> tuple[Tile | None, Launch]:
    """All that follows from the shape: a launch without buffers, zero point or stage."""
    tile, is_float = best_tile(tuning, m), m.dtype == FLOAT32
    height, width = (tile.rows, tile.columns) if tile else (4, 4)
    down, across = ceil_div(m.rows, height), ceil_div(m.columns, width)
    tiles = m.number * down * across
    team_bits = _skinny_team_bits(tuning, m, tiles)
    product = argument_record(
        "tiled",
        rows=m.rows,
        columns=m.columns,
        depth=m.depth,
        tiles_per_matrix=divisor(down * across),
        tiles_per_band=divisor(_BAND * across),
        whole_bands=down // _BAND,
        last_band=divisor(down % _BAND or _BAND),
        weight_matrices=divisor(weight_matrices),
        input_step=m.chunks_per_tap * (1 if m.groups > 1 else m.rows),
        row_step=0 if side_by_side else m.rows,
        channel_step=m.columns if side_by_side else 0,
        pixel_pitch=m.groups * m.chunks_per_tap,
        gathers=m.gathers,
        is_list=m.number > 1,
        window=window_record(m.window, m.image[1:], m.output_plane),
        chunks_per_tap=divisor(m.chunks_per_tap),
        taps_per_row=divisor(m.window.size[1]),
        is_unsigned=m.dtype == UINT8,
        team_bits=team_bits,
    )
    # The stage costs about as much as a further line of depth.
    work: float = 2 * height * width * (m.depth + 8) * CHUNK // m.dtype.itemsize
    if tile is None:
        module = untiled_module(tuning, is_float)
        return None, Launch(module, "skinny", tiles, (), product, work, 1 << team_bits)
    if tuning.is_gpu:
        work *= _TENSOR_SHARE if tile.uses_tensor_cores else _TILED_SHARE
    module = tiled_module(tuning, m.dtype, tile)
    launch = Launch(module, "tiled", tiles, (), product, work, tile.threads)
    if tile.multiply == "wgmma":  # its work-groups stay, and take tiles in turn
        launch = launch._replace(most_items=tuning.compute_units * tile.residents * tile.threads)
    return tile, launch


def _skinny_team_bits(tuning: Tuning, m: Matrices, tiles: int) -> int:
    if m.dtype != FLOAT32:
        return fields.team_bits(tuning, tiles, m.depth, coalescing=8)
    # More members take fewer steps, but only help while each unit has no more than two groups.
    threads = untiled_module(tuning, True).threads
    team = min(2 * threads * tuning.compute_units // tiles, threads)
    return max(team, _FLOAT_SUMS).bit_length() - 1


def _padding(builder: ScheduleBuilder, source: LeftOperand) -> Memory | None:
    """A chunk of the zero point for each work-item of any tile that copies to tensor cores."""
    tiles = builder.tuning.tiles(source.matrices.dtype)
    threads = [tile.threads for tile in tiles if tile.uses_tensor_cores]
    if not (threads and source.matrices.gathers):
        return None
    return builder.parameter(np.full(max(threads) * CHUNK, source.zero_point & 0xFF, UINT8))
