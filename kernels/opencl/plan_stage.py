"""The arguments of cl/stage.cl."""

from __future__ import annotations

import ctypes
from typing import NamedTuple

from gemmserve.kernels.buffers import FLOAT32
from gemmserve.kernels.opencl.fields import sum_record
from gemmserve.kernels.opencl.launch import Memory
from gemmserve.kernels.opencl.library import TYPE_CODES, record
from gemmserve.kernels.opencl.planner import Planner
from gemmserve.kernels.stage import FloatStage, IntegerStage
from gemmserve.kernels.steps import Product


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


def plan_stage(planner: Planner, step: Product) -> tuple[StageBuffers, ctypes.Structure]:
    """All but what concerns the operands' zero points, which depends on the kernel."""
    buffers = StageBuffers(planner.memory(step.output))
    fields = record("Stage", type=TYPE_CODES[step.output.dtype], pitch=step.output.shape[-1])
    if step.input.dtype != FLOAT32:
        depth = step.operations // (2 * step.output.size)
        fields.headroom = max(2**31 - 1 - depth * 255 * 255, 0)
    if isinstance(step.stage, IntegerStage):
        return _integer_stage(planner, step.stage, buffers, fields), fields
    return _float_stage(planner, step.stage, buffers, fields), fields


def _integer_stage(
    planner: Planner, stage: IntegerStage, buffers: StageBuffers, fields: ctypes.Structure
) -> StageBuffers:
    fields.low, fields.high = stage.low, stage.high
    # Further out, every result is the same bound, and `to_level` would overflow.
    fields.zero_point = min(max(stage.zero_point, stage.low - 2**31 + 1), stage.high + 2**31)
    if rescale := stage.rescale:
        fields.rule, fields.shifts_left = rescale.rule, bool(rescale.exponent.max() > 0)
        buffers = buffers._replace(
            multipliers=planner.parameter(rescale.multiplier),
            exponents=planner.parameter(rescale.exponent if rescale.exponent.any() else None),
        )
    if residual := stage.residual:
        fields.addend_type = TYPE_CODES[residual.addend.dtype]
        fields.addend_is_a, fields.sum = residual.addend_is_a, sum_record(residual.sum)
        buffers = buffers._replace(addend=planner.memory(residual.addend))
    return buffers._replace(
        sum_bias=planner.memory(stage.bias), table=planner.parameter(stage.table)
    )


def _float_stage(
    planner: Planner, stage: FloatStage, buffers: StageBuffers, fields: ctypes.Structure
) -> StageBuffers:
    fields.beta, fields.float_low, fields.float_high = stage.beta, stage.low, stage.high
    return buffers._replace(
        sum_bias=planner.memory(stage.sum_bias),
        multipliers=planner.parameter(stage.scale),
        row_scales=planner.memory(stage.row_scale),
        addend=planner.memory(stage.addend),
        bias=planner.memory(stage.bias),
    )
