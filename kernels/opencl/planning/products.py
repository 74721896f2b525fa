"""Gemm and Conv as launches. cl/operands.cl describes the one form that both are put in."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from gemmserve.kernels.buffers import FLOAT32, INT8, INT32, UINT8, Buffer, Constant
from gemmserve.kernels.opencl.planning import fields
from gemmserve.kernels.opencl.planning.builder import ScheduleBuilder
from gemmserve.kernels.opencl.planning.fields import WeightLayout, window_record
from gemmserve.kernels.opencl.planning.matrices import (
    ONE_TAP,
    LeftOperand,
    Matrices,
    add_product,
    best_tile,
)
from gemmserve.kernels.opencl.planning.stage import (
    StageBuffers,
    int32_levels,
    plan_stage,
)
from gemmserve.kernels.opencl.runtime.launch import Launch, Live, Memory, scaled
from gemmserve.kernels.opencl.source.modules import untiled_module
from gemmserve.kernels.opencl.source.records import (
    CHUNK,
    TYPE_CODES,
    argument_record,
    ceil_div,
    divisor,
    record,
    record_from,
)
from gemmserve.kernels.stage import type_range
from gemmserve.kernels.steps import Conv, Gemm, Product, Window

_MAX_FOLDED_CHUNKS = 4
_TAP_WORK = 128  # of a depthwise block


def plan_gemm(builder: ScheduleBuilder, step: Gemm) -> str:
    count, rows, depth = step.input.shape
    weight_matrices, columns = step.weights.shape[0], step.output.shape[-1]
    if weight_matrices == 1:
        count, rows = 1, count * rows
    dtype = step.weights.dtype
    matrices = Matrices(
        count, rows, columns, (count * rows, 1, 1), ONE_TAP, (1, 1), 1, depth, step.input.dtype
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
    matrices = Matrices(
        number=step.groups,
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
    layout = WeightLayout(step.weights.dtype, m.number, m.columns, m.taps, m.channels)
    return "conv_" + _plan_product(builder, step, source, layout)


def _gatherable_input(builder: ScheduleBuilder, step: Product, m: Matrices) -> LeftOperand:
    """The input as it is if each tap is whole chunks, and otherwise a padded copy."""
    memory = builder.memory(step.input)
    source = LeftOperand(memory, m, step.output, step.input_zero_point)
    if m.channels * m.dtype.itemsize % CHUNK == 0:
        return source
    fold, packed = _fold_window_row(m)
    chunks = math.prod(packed.image) * m.groups * packed.chunks_per_tap
    target = builder.scratch(chunks * CHUNK)
    launch = fields.one_item_each(
        builder.tuning,
        "pack_input",
        chunks,
        [memory, target],
        chunks_per_tap=divisor(packed.chunks_per_tap),
        groups=divisor(m.groups),
        channels=divisor(m.channels),
        fold=window_record(fold, m.image[1:], packed.image[1:]),
        type=TYPE_CODES[step.input.dtype],
        zero_point=step.input_zero_point,
    )
    builder.add(scaled(launch, step.output))
    return replace(source, memory=target, matrices=packed)


def _fold_window_row(m: Matrices) -> tuple[Window, Matrices]:
    """Moves the window's width into the channels, if that at least halves the padded depth."""
    down, across = zip(*vars(m.window).values(), strict=True)
    neutral = (1, 1, 1, 0)
    folded = m._replace(
        image=(*m.image[:2], m.output_plane[1]),
        window=Window(*zip(down, neutral, strict=True)),
        channels=m.channels * m.window.size[1],
    )
    # Padding could make the folded image any number of times as wide.
    is_small = folded.chunks_per_tap <= _MAX_FOLDED_CHUNKS and folded.image[2] <= 2 * m.image[2]
    if 2 * folded.depth <= m.depth and is_small:
        return Window(*zip(neutral, across, strict=True)), folded
    return ONE_TAP, m


def _plan_product(
    builder: ScheduleBuilder, step: Product, source: LeftOperand, layout: WeightLayout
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
    add_product(builder, source, weights, layout.matrices, buffers, stage, m.groups > 1)
    tile = best_tile(builder.tuning, m)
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
        yield fields.pack_weights(builder.tuning, source, packed, layout)
        if sums is not None:
            yield fields.sum_columns(builder.tuning, source, sums, layout)

    sizes = [layout.nbytes] if layout.dtype == FLOAT32 else [layout.nbytes, 4 * columns]
    packed, *sums = builder.packed(weights, layout, sizes, pack)
    return packed, sums[0] if sums else None


def _row_sums(builder: ScheduleBuilder, source: LeftOperand) -> Memory:
    """The sum of each row less its zero point, which is its product with a column of ones."""
    m = source.matrices._replace(columns=1)
    shape = (m.taps, m.channels)
    ones = Constant(INT8, shape, ("ones", math.prod(shape)), lambda: np.ones(shape, INT8))
    weights, column_sums = _packed_weights(builder, ones, WeightLayout(INT8, 1, 1, *shape))
    sums = builder.scratch(4 * m.number * m.rows)
    stage = record(
        "Stage", type=TYPE_CODES[INT32], pitch=1, levels=int32_levels(0, *type_range(INT32))
    )
    buffers = StageBuffers(sums, column_sums=column_sums)
    add_product(builder, replace(source, matrices=m), weights, 1, buffers, stage, False)
    return sums


def _plan_depthwise(builder: ScheduleBuilder, step: Conv) -> str:
    filters, dtype = step.output.shape[-1], step.weights.dtype
    taps, pixels = math.prod(step.window.size), step.output.size // filters

    def by_tap(source: Memory, packed: Memory) -> Iterator[Launch]:
        yield fields.strided_copy(builder.tuning, source, packed, dtype, (taps, filters), (1, taps))

    (weights,) = builder.packed(step.weights, ("by tap", taps), [step.weights.nbytes], by_tap)
    buffers, stage = plan_stage(builder, step)
    buffers = buffers._replace(weight_zero_points=builder.parameter(step.weight_zero_point))
    constants = argument_record(
        "depthwise",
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
    module, output = untiled_module(builder.tuning, dtype == FLOAT32), step.output
    memories = [builder.memory(step.input), weights, *buffers]

    def launch(live: Live) -> Launch:
        sized = record_from("Depthwise", constants)
        sized.pixels = live.part(output, pixels)
        blocks = ceil_div(sized.pixels, 4) * ceil_div(filters, 4)
        return Launch(module, "depthwise", blocks, memories, bytes(sized), _TAP_WORK * taps)

    builder.add(launch)
    return f"depthwise_{_type_names(step)}_opencl"


def _type_names(step: Product) -> str:
    names = {UINT8: "u8", INT8: "s8"}
    return names.get(step.input.dtype, "f32") + names.get(step.weights.dtype, "")
