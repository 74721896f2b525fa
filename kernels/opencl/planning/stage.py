"""The arguments of cl/stage.cl."""

from __future__ import annotations

import ctypes
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from gemmserve.kernels.buffers import FLOAT16, FLOAT32, INT8, INT16, INT32, UINT8, DType
from gemmserve.kernels.opencl.planning.builder import ScheduleBuilder
from gemmserve.kernels.opencl.runtime.launch import Memory
from gemmserve.kernels.opencl.source.records import TYPE_CODES, record
from gemmserve.kernels.stage import FloatStage, IntegerStage, Residual, Rule, type_range
from gemmserve.kernels.steps import Product


class StageForm(IntEnum):
    ANY = 0
    INT32 = 1
    FIXED = 2
    FLOAT = 3
    RESIDUAL = 4
    FLOAT16 = 5
    FLOAT32 = 6


class StageBuffers(NamedTuple):
    """In the order of STAGE_ARGUMENTS."""

    output: Memory
    multipliers: Memory | None = None
    exponents: Memory | None = None
    weight_zero_points: Memory | None = None
    column_sums: Memory | None = None
    row_sums: Memory | None = None
    row_zero_points: Memory | None = None
    sum_bias: Memory | None = None
    addend: Memory | None = None
    table: Memory | None = None
    row_scales: Memory | None = None
    bias: Memory | None = None


def plan_stage(builder: ScheduleBuilder, step: Product) -> tuple[StageBuffers, ctypes.Structure]:
    """All but what concerns the operands' zero points, which depends on the kernel."""
    buffers = StageBuffers(builder.memory(step.output))
    fields = record("Stage", type=TYPE_CODES[step.output.dtype], pitch=step.output.shape[-1])
    if step.input.dtype != FLOAT32:
        depth = step.operations // (2 * step.output.size)
        fields.headroom = max(2**31 - 1 - depth * 255 * 255, 0)
    if isinstance(step.stage, IntegerStage):
        return _integer_stage(builder, step.stage, step.output.dtype, buffers, fields), fields
    return _float_stage(builder, step.stage, buffers, fields), fields


def quickest_form(buffers: StageBuffers, stage: ctypes.Structure) -> StageForm:
    """For a product whose columns come in aligned fours. See `assume_form` in cl/stage.cl."""
    if buffers.row_zero_points or buffers.row_sums or buffers.table or stage.is_coarse:
        return StageForm.ANY
    if buffers.row_scales:
        if buffers.sum_bias or (stage.floor, stage.ceiling) != (-np.inf, np.inf):
            return StageForm.ANY
        if stage.type == TYPE_CODES[FLOAT16]:
            return StageForm.FLOAT16
        return StageForm.FLOAT32 if buffers.addend and stage.beta == 1 else StageForm.ANY
    if stage.type not in (TYPE_CODES[UINT8], TYPE_CODES[INT8]):
        return StageForm.INT32 if stage.type == TYPE_CODES[INT32] else StageForm.ANY
    if stage.has_residual:
        is_usual = stage.rule == Rule.FLOAT and not stage.sum_levels.caps
        return StageForm.RESIDUAL if is_usual else StageForm.ANY
    if stage.levels.caps:
        return StageForm.ANY
    return StageForm.FLOAT if stage.rule == Rule.FLOAT else StageForm.FIXED


def int32_levels(zero_point: int, low: int, high: int) -> ctypes.Structure:
    """Such that adding the zero point to a clamped value cannot overflow."""
    least, greatest = type_range(INT32)
    zero_point = min(max(zero_point, low - greatest), high - least)  # further out, nothing changes
    low, high = max(low - zero_point, least), min(high - zero_point, greatest)
    return record("Levels", zero_point=zero_point, low=low, high=high)


def _final_levels(dtype: DType, zero_point: int, low: int, high: int) -> ctypes.Structure:
    shift = 128 * (dtype == INT8)
    zero_point, low, high = zero_point + shift, low + shift, high + shift
    caps = dtype == INT16 or high < 255
    return record("Levels", zero_point=zero_point, low=low, high=high, caps=caps)


def _integer_stage(
    builder: ScheduleBuilder,
    stage: IntegerStage,
    dtype: DType,
    buffers: StageBuffers,
    fields: ctypes.Structure,
) -> StageBuffers:
    buffers = buffers._replace(
        sum_bias=builder.memory(stage.bias), table=builder.parameter(stage.table)
    )
    if (rescale := stage.rescale) is None:
        fields.levels = int32_levels(stage.zero_point, stage.low, stage.high)
        return buffers

    fields.rule, fields.flip = rescale.rule, _flip(dtype)
    buffers = buffers._replace(multipliers=builder.parameter(rescale.multiplier))
    if rescale.rule != Rule.FLOAT:
        # A multiplier of 0 gives 0 with any exponent.
        exponents = np.where(rescale.multiplier == 0, -31, rescale.exponent).astype(INT32)
        fields.is_coarse = bool(exponents.max() > -2)
        buffers = buffers._replace(exponents=builder.parameter(exponents))
    if stage.residual is None:
        fields.levels = _final_levels(dtype, stage.zero_point, stage.low, stage.high)
        return buffers

    fields.levels = record(
        "Levels", zero_point=stage.zero_point, low=stage.low, high=stage.high, caps=True
    )
    _describe_residual(stage.residual, dtype, fields)
    return buffers._replace(addend=builder.memory(stage.residual.addend))


def _describe_residual(residual: Residual, dtype: DType, fields: ctypes.Structure) -> None:
    by, own_type = residual.sum, residual.addend.dtype
    fields.has_residual, fields.residual_flip = True, _flip(own_type)
    fields.residual_origin = 2**23 + 128 * (own_type == INT8)
    fields.sum_offset, fields.sum_levels = by.offset, _final_levels(dtype, 0, by.low, by.high)
    if residual.addend_is_a:
        fields.first_ratio, fields.residual_ratio = by.b_ratio, by.a_ratio
    else:
        fields.residual_ratio, fields.last_ratio = by.b_ratio, by.a_ratio


def _flip(dtype: DType) -> int:
    return 0x80808080 * (dtype == INT8)


def _float_stage(
    builder: ScheduleBuilder, stage: FloatStage, buffers: StageBuffers, fields: ctypes.Structure
) -> StageBuffers:
    fields.beta, fields.floor, fields.ceiling = stage.beta, stage.low, stage.high
    return buffers._replace(
        sum_bias=builder.memory(stage.sum_bias),
        multipliers=builder.parameter(stage.scale),
        row_scales=builder.memory(stage.row_scale),
        addend=builder.memory(stage.addend),
        bias=builder.memory(stage.bias),
    )
