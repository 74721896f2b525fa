"""Gemm and Conv as launches. cl/operands.cl describes the one form that both are put in."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from gemmserve.kernels.buffers import FLOAT32, INT8, INT32, UINT8, Buffer, Constant, DType
from gemmserve.kernels.opencl.planning import fields
from gemmserve.kernels.opencl.planning.builder import ScheduleBuilder
from gemmserve.kernels.opencl.planning.fields import WeightLayout, window_record
from gemmserve.kernels.opencl.planning.stage import (
    Form,
    StageBuffers,
    int32_levels,
    plan_stage,
    quickest_form,
)
from gemmserve.kernels.opencl.runtime.launch import Launch, Memory
from gemmserve.kernels.opencl.source.modules import tiled_module, untiled_module
from gemmserve.kernels.opencl.source.records import CHUNK, TYPE_CODES, ceil_div, divisor, record
from gemmserve.kernels.opencl.source.tiles import ProductShape, Tile, Tuning
from gemmserve.kernels.stage import type_range
from gemmserve.kernels.steps import Conv, Gemm, Pair, Product, Window

_BAND = 16  # as in operands.cl
_SKINNY_ROWS, _SKINNY_COLUMNS = 16, 4
_MAX_FOLDED_CHUNKS = 4
_ONE_TAP = Window((1, 1))


@dataclass(frozen=True)
class _Matrices:
    """A product as a list of matrices whose rows are gathered from an image."""

    count: int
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
        return self.window != _ONE_TAP or self.output_plane != self.image[1:]


@dataclass(frozen=True)
class _Input:
    memory: Memory
    matrices: _Matrices
    zero_point: int
    row_zero_points: Memory | None = None


def plan_gemm(builder: ScheduleBuilder, step: Gemm) -> str:
    count, rows, depth = step.input.shape
    weight_matrices, columns = step.weights.shape[0], step.output.shape[-1]
    if weight_matrices == 1:
        count, rows = 1, count * rows
    dtype = step.weights.dtype
    matrices = _Matrices(
        count, rows, columns, (count * rows, 1, 1), _ONE_TAP, (1, 1), 1, depth, step.input.dtype
    )
    source = _gatherable_input(builder, step, matrices)
    if step.row_zero_point is not None:
        source = replace(source, zero_point=0, row_zero_points=builder.memory(step.row_zero_point))
    layout = WeightLayout(dtype, weight_matrices, columns, 1, depth, not step.transposed)
    return "gemm_" + _plan_product(builder, step, source, layout)


def plan_conv(builder: ScheduleBuilder, step: Conv) -> str:
    images, height, width, channels = step.input.shape
    _, output_height, output_width, filters = step.output.shape
    if step.groups == channels > 1:
        return _plan_depthwise(builder, step)
    matrices = _Matrices(
        count=step.groups,
        rows=images * output_height * output_width,
        columns=filters // step.groups,
        image=(images, height, width),
        window=step.window,
        output_plane=(output_height, output_width),
        groups=step.groups,
        channels=channels // step.groups,
        dtype=step.input.dtype,
    )
    source = _gatherable_input(builder, step, matrices)
    m = source.matrices
    layout = WeightLayout(step.weights.dtype, m.count, m.columns, m.taps, m.channels)
    return "conv_" + _plan_product(builder, step, source, layout)


def _gatherable_input(builder: ScheduleBuilder, step: Product, m: _Matrices) -> _Input:
    """The input as it is if each tap is whole chunks, and otherwise a padded copy."""
    memory = builder.memory(step.input)
    source = _Input(memory, m, step.input_zero_point)
    if m.channels * m.dtype.itemsize % CHUNK == 0:
        return source
    fold, packed = _fold_window_row(m)
    chunks = math.prod(packed.image) * m.groups * packed.chunks_per_tap
    target = builder.scratch(chunks * CHUNK)
    launch = builder.launch(
        "pack_input",
        chunks,
        [memory, target],
        chunks=chunks,
        chunks_per_tap=divisor(packed.chunks_per_tap),
        groups=divisor(m.groups),
        channels=divisor(m.channels),
        fold=window_record(fold, m.image[1:], packed.image[1:]),
        type=TYPE_CODES[step.input.dtype],
        zero_point=step.input_zero_point,
    )
    builder.add(launch)
    return replace(source, memory=target, matrices=packed)


def _fold_window_row(m: _Matrices) -> tuple[Window, _Matrices]:
    """Moves the window's width into the channels, if that at least halves the padded depth."""
    down, across = zip(*vars(m.window).values(), strict=True)
    neutral = (1, 1, 1, 0)
    folded = replace(
        m,
        image=(*m.image[:2], m.output_plane[1]),
        window=Window(*zip(down, neutral, strict=True)),
        channels=m.channels * m.window.size[1],
    )
    # Padding could make the folded image any number of times as wide.
    is_small = folded.chunks_per_tap <= _MAX_FOLDED_CHUNKS and folded.image[2] <= 2 * m.image[2]
    if 2 * folded.depth <= m.depth and is_small:
        return Window(*zip(neutral, across, strict=True)), folded
    return _ONE_TAP, m


def _plan_product(
    builder: ScheduleBuilder, step: Product, source: _Input, layout: WeightLayout
) -> str:
    m = source.matrices
    weights, column_sums = _packed_weights(builder, step.weights, layout)
    buffers, stage = plan_stage(builder, step)
    buffers = buffers._replace(column_sums=column_sums)
    if column_sums is not None:
        zero_points = np.full(step.output.shape[-1], -128 * (layout.dtype == UINT8), INT32)
        if step.weight_zero_point is not None:
            zero_points += step.weight_zero_point
        if zero_points.any():
            buffers = buffers._replace(
                weight_zero_points=builder.parameter(zero_points),
                row_sums=_row_sums(builder, source),
            )
    side_by_side = m.groups > 1
    tile = _best_tile(builder.tuning, m)
    _multiply(builder, source, weights, layout.matrices, buffers, stage, tile, side_by_side)
    shape = f"{tile.rows}x{tile.columns}" if tile else "skinny"
    if column_sums is None:
        return f"f32_{shape}_opencl"
    return f"{_type_names(step)}_{shape}_{builder.tuning.path}"


def _packed_weights(
    builder: ScheduleBuilder, weights: Buffer, layout: WeightLayout
) -> tuple[Memory, Memory | None]:
    """The packed weights and, for integers, the sum of each column."""
    columns = layout.matrices * layout.columns

    def pack(source: Memory, packed: Memory, sums: Memory | None = None) -> Iterator[Launch]:
        yield fields.pack_weights(builder, source, packed, layout)
        if sums is not None:
            yield fields.sum_columns(builder, source, sums, layout)

    sizes = [layout.nbytes] if layout.dtype == FLOAT32 else [layout.nbytes, 4 * columns]
    packed, *sums = builder.packed(weights, layout, sizes, pack)
    return packed, sums[0] if sums else None


def _row_sums(builder: ScheduleBuilder, source: _Input) -> Memory:
    """The sum of each row less its zero point, which is its product with a column of ones."""
    m = replace(source.matrices, columns=1)
    shape = (m.taps, m.channels)
    ones = Constant(INT8, shape, ("ones", math.prod(shape)), lambda: np.ones(shape, INT8))
    weights, column_sums = _packed_weights(builder, ones, WeightLayout(INT8, 1, 1, *shape))
    sums = builder.scratch(4 * m.count * m.rows)
    stage = record(
        "Stage", type=TYPE_CODES[INT32], pitch=1, levels=int32_levels(0, *type_range(INT32))
    )
    buffers = StageBuffers(sums, column_sums=column_sums)
    _multiply(builder, replace(source, matrices=m), weights, 1, buffers, stage, None, False)
    return sums


def _best_tile(tuning: Tuning, m: _Matrices) -> Tile | None:
    """The tile that should finish first, or None for the skinny kernel."""
    shape, units = (
        ProductShape(m.count, m.rows, m.columns, m.depth, m.gathers),
        tuning.compute_units,
    )
    tile = min(tuning.tiles(m.dtype), key=lambda tile: tile.microseconds(shape, units))
    # Bulk copies read weights faster than work-items can, if there are tiles for enough units.
    streams = tile.multiply == "wgmma" and 2 * tile.count(shape) > units
    if (m.rows <= _SKINNY_ROWS and not streams) or m.columns <= _SKINNY_COLUMNS:
        return None
    return tile


def _multiply(
    builder: ScheduleBuilder,
    source: _Input,
    weights: Memory,
    weight_matrices: int,
    buffers: StageBuffers,
    stage: ctypes.Structure,
    tile: Tile | None,
    side_by_side: bool,
) -> None:
    """Adds the launch. The matrices' results lie side by side, or one below the other."""
    m, tuning = source.matrices, builder.tuning
    height, width = (tile.rows, tile.columns) if tile else (4, 4)
    down, across = ceil_div(m.rows, height), ceil_div(m.columns, width)
    per_matrix = down * across
    tiles = m.count * per_matrix
    operands: list[Memory | None] = [source.memory, weights]
    if tile:
        module, kernel = tiled_module(tuning, m.dtype, tile), "tiled"
        operands.append(_padding(builder, source, tile))
        team_bits, items = 0, tile.groups(tiles, tuning.compute_units) * tile.threads
    else:
        module, kernel = untiled_module(tuning, m.dtype == FLOAT32), "skinny"
        team_bits = fields.team_bits(tuning, tiles, m.depth, coalescing=8)
        items = tiles << team_bits
    flips = m.dtype == UINT8 and not (tile and tile.uses_tensor_cores)
    stage.zero_point_in = source.zero_point - 128 * flips
    buffers = buffers._replace(row_zero_points=source.row_zero_points)
    if tile and m.columns % 4 == 0:
        stage.form = quickest_form(buffers, stage)
    if tile and tile.multiply == "wgmma":
        kernel += "_" + Form(stage.form).name.lower()
    launch = Launch.of(
        module,
        kernel,
        items,
        [*operands, *buffers],
        rows=m.rows,
        columns=m.columns,
        depth=m.depth,
        tiles=tiles,
        tiles_per_matrix=divisor(per_matrix),
        tiles_per_band=divisor(_BAND * across),
        whole_bands=down // _BAND,
        last_band=divisor(down % _BAND or _BAND),
        weight_matrices=divisor(weight_matrices),
        input_step=m.chunks_per_tap * (1 if m.groups > 1 else m.rows),
        row_step=0 if side_by_side else m.rows,
        channel_step=m.columns if side_by_side else 0,
        pixel_pitch=m.groups * m.chunks_per_tap,
        gathers=m.gathers,
        is_list=m.count > 1,
        window=window_record(m.window, m.image[1:], m.output_plane),
        chunks_per_tap=divisor(m.chunks_per_tap),
        taps_per_row=divisor(m.window.size[1]),
        padding=(source.zero_point & 0xFF) * 0x01010101,
        is_unsigned=m.dtype == UINT8,
        team_bits=team_bits,
        stage=stage,
    )
    builder.add(launch)


def _padding(builder: ScheduleBuilder, source: _Input, tile: Tile) -> Memory | None:
    if not (tile.uses_tensor_cores and source.matrices.gathers):
        return None
    return builder.parameter(np.full(tile.threads * CHUNK, source.zero_point & 0xFF, UINT8))


def _plan_depthwise(builder: ScheduleBuilder, step: Conv) -> str:
    filters, dtype = step.output.shape[-1], step.weights.dtype
    taps, pixels = math.prod(step.window.size), step.output.size // filters

    def by_tap(source: Memory, packed: Memory) -> Iterator[Launch]:
        yield fields.strided_copy(builder, source, packed, dtype, (taps, filters), (1, taps))

    (weights,) = builder.packed(step.weights, ("by tap", taps), [step.weights.nbytes], by_tap)
    buffers, stage = plan_stage(builder, step)
    buffers = buffers._replace(weight_zero_points=builder.parameter(step.weight_zero_point))
    blocks = ceil_div(pixels, 4) * ceil_div(filters, 4)
    launch = Launch.of(
        untiled_module(builder.tuning, dtype == FLOAT32),
        "depthwise",
        blocks,
        [builder.memory(step.input), weights, *buffers],
        blocks=blocks,
        pixels=pixels,
        channels=filters,
        blocks_across=divisor(ceil_div(filters, 4)),
        multiplier=divisor(filters // step.groups),
        window=window_record(step.window, step.input.shape[1:3], step.output.shape[1:3]),
        input_channels=step.groups,
        input_type=TYPE_CODES[step.input.dtype],
        weight_type=TYPE_CODES[dtype],
        input_zero_point=step.input_zero_point,
        stage=stage,
    )
    builder.add(launch)
    return f"depthwise_{_type_names(step)}_opencl"


def _type_names(step: Product) -> str:
    names = {UINT8: "u8", INT8: "s8"}
    return names.get(step.input.dtype, "f32") + names.get(step.weights.dtype, "")
