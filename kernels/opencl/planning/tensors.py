"""The steps of tensor_steps.py as launches."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from gemmserve.kernels import tensor_steps as steps
from gemmserve.kernels.buffers import INT32, Buffer
from gemmserve.kernels.opencl.planning import fields
from gemmserve.kernels.opencl.planning.builder import ScheduleBuilder
from gemmserve.kernels.opencl.runtime.launch import Launch, Live, scaled
from gemmserve.kernels.opencl.source.records import TYPE_CODES, ceil_div, divisor, record
from gemmserve.kernels.steps import Step
from gemmserve.kernels.tensor_steps import PARTIAL_SUMS


def _elementwise(builder: ScheduleBuilder, step: steps.Elementwise) -> None:
    failure, number = builder.failure(step.label, step.complaint) if step.complaint else (None, 0)
    strides = np.array([_strides(buffer)[::-1] for buffer in step.inputs] or [[0]], INT32)
    inputs = [*step.inputs, *[None] * (steps.MOST_INPUTS - len(step.inputs))]
    parameters = map(builder.parameter, (strides, step.code, step.constants))
    launch = fields.one_item_each(
        builder.tuning,
        "elementwise",
        step.output.size,
        [*map(builder.memory, inputs), *parameters, builder.memory(step.output), failure],
        type=TYPE_CODES[step.output.dtype],
        rank=len(step.output.shape),
        inputs=len(step.inputs),
        instructions=len(step.code),
        types=tuple(TYPE_CODES[buffer.dtype] for buffer in step.inputs),
        lengths=tuple(map(divisor, reversed(step.output.shape))),
        number=number,
    )
    builder.add(scaled(launch._replace(work=launch.work * len(step.code)), step.output))


def _strides(buffer: Buffer) -> list[int]:
    shape = buffer.shape
    return [math.prod(shape[axis + 1 :]) if n > 1 else 0 for axis, n in enumerate(shape)]


def _reduce_axis(builder: ScheduleBuilder, step: steps.ReduceAxis) -> None:
    tuning, (_, length, inner) = builder.tuning, step.input.shape
    buffers = [builder.memory(step.input), builder.memory(step.output)]
    values: dict[str, Any] = {"inner": divisor(inner), "type": TYPE_CODES[step.input.dtype]}
    values["reducer"] = step.reducer

    def launch(live: Live) -> Launch:
        lines = live.part(step.output, step.output.size)
        if step.reducer > steps.Reducer.PRODUCT:
            shape = lines, length
            return fields.one_team_each(tuning, "extreme", shape, buffers, inner == 1, **values)
        teams = record("Teams", length=length, team_bits=PARTIAL_SUMS.bit_length() - 1)
        made = fields.one_item_each(tuning, "accumulate", lines, buffers, teams=teams, **values)
        return made._replace(work=made.work * max(length, PARTIAL_SUMS), items_each=PARTIAL_SUMS)

    builder.add(launch)


def _cumulative_sum(builder: ScheduleBuilder, step: steps.CumulativeSum) -> None:
    tuning, (outer, length, inner) = builder.tuning, step.input.shape
    buffers = [builder.memory(step.input), builder.memory(step.output)]
    values = {"inner": divisor(inner), "type": TYPE_CODES[step.input.dtype]}

    def launch(live: Live) -> Launch:
        size = live.part(step.input, outer * length)
        rows, each = (1, size) if outer == 1 else (size // length, length)
        made = fields.one_item_each(
            tuning, "cumulative_sum", rows * inner, buffers, length=each, **values
        )
        return made._replace(work=made.work * each)

    builder.add(launch)


def _gather(builder: ScheduleBuilder, step: steps.Gather) -> None:
    outer, count, inner = step.output.shape
    quads = ceil_div(inner, 4)
    launch = fields.one_item_each(
        builder.tuning,
        "gather",
        outer * count * quads,
        [builder.memory(buffer) for buffer in (step.table, step.indices, step.output)],
        quads=divisor(quads),
        count=divisor(count),
        type=TYPE_CODES[step.table.dtype],
        inner=inner,
        length=step.table.shape[1],
        is_shared=step.indices.shape[0] == 1,
    )
    builder.add(scaled(launch, step.output))


def _resample(builder: ScheduleBuilder, step: steps.Resample) -> None:
    (count, taps), (_, length, inner) = step.taps.shape, step.input.shape
    parameters = map(builder.parameter, (step.taps, step.weights))
    launch = fields.one_item_each(
        builder.tuning,
        "resample",
        step.output.size,
        [builder.memory(step.input), *parameters, builder.memory(step.output)],
        inner=divisor(inner),
        count=divisor(count),
        length=length,
        taps=taps,
    )
    builder.add(scaled(launch._replace(work=launch.work * taps), step.output))


TENSOR_STEPS: dict[type[Step], Callable[[ScheduleBuilder, Any], None]] = {
    steps.Elementwise: _elementwise,
    steps.ReduceAxis: _reduce_axis,
    steps.CumulativeSum: _cumulative_sum,
    steps.Gather: _gather,
    steps.Resample: _resample,
}
