"""Lstm as one kernel."""

from __future__ import annotations

import ctypes

import numpy as np

from gemmserve.kernels.buffers import INT8, INT32, Buffer
from gemmserve.kernels.opencl.planning.builder import ScheduleBuilder
from gemmserve.kernels.opencl.planning.fields import WeightLayout, pack_weights
from gemmserve.kernels.opencl.runtime.launch import Launch, Live, Memory
from gemmserve.kernels.opencl.source.modules import steps_module
from gemmserve.kernels.opencl.source.records import CHUNK, argument_record, ceil_div, record
from gemmserve.kernels.stage import Rescale
from gemmserve.kernels.steps import Lstm

_CELL_WORK = 1024  # of its activations in one step


def plan_lstm(builder: ScheduleBuilder, step: Lstm) -> None:
    steps, batch, gates, cells = step.gate_inputs.shape
    outputs = step.output.shape[-1]
    peephole, norm, projection = step.peephole, step.layer_norm, step.projection
    # The output state, the hidden values and the gates of a row.
    scratch_pitch = sum(ceil_div(nbytes, CHUNK) for nbytes in (outputs, cells, 2 * gates * cells))
    buffers = [
        builder.memory(step.gate_inputs),
        _packed(builder, step.weights),
        builder.parameter(_gate_table(step, gates)),
        builder.memory(peephole.weights if peephole else None),
        builder.memory(norm.weights if norm else None),
        builder.memory(norm.bias if norm else None),
        _packed(builder, projection.weights) if projection else None,
        builder.memory(projection.bias if projection else None),
        builder.memory(step.output_state),
        builder.memory(step.cell_state),
        builder.scratch(batch * scratch_pitch * CHUNK),
        *(builder.memory(buffer) for buffer in step.writes),
    ]
    constants = {
        "gates": gates,
        "cells": cells,
        "outputs": outputs,
        "output_zero_point": step.output_zero_point,
        "hidden_zero_point": step.hidden_zero_point,
        "cell_exponent": step.cell_exponent,
        "cell_low": step.cell_low,
        "cell_high": step.cell_high,
        "output_low": projection.low if projection else 0,
        "output_high": projection.high if projection else 0,
        "hidden": _scale(step.hidden_rescale),
        "projection": _scale(projection.rescale) if projection else record("Scale"),
        "scratch_pitch": scratch_pitch,
    }
    tuning, output = builder.tuning, step.output
    row_work = step.operations // (steps * batch) + _CELL_WORK * max(cells, tuning.group)

    def launch(live: Live) -> Launch:
        """A task is a step of time, in which every row's work-group takes part."""
        length = live.part(output, steps) if steps > 1 else 1
        rows = batch if steps > 1 else live.part(output, batch)
        items, work = rows * tuning.group, row_work * max(rows, tuning.compute_units)
        fields = argument_record("lstm", batch=rows, **constants)
        return Launch(
            steps_module(tuning), "lstm", length, buffers, fields, work, items, most_items=items
        )

    builder.add(launch)


def _scale(by: Rescale) -> ctypes.Structure:
    return record("Scale", multiplier=int(by.multiplier[0]), exponent=int(by.exponent[0]))


def _gate_table(step: Lstm, gates: int) -> np.ndarray:
    """One `Gate` of cl/lstm.cl a row."""
    table = np.zeros((gates, 7), INT32)
    for column, part in ((0, step), (2, step.peephole), (4, step.layer_norm)):
        if part is not None:
            table[:, column], table[:, column + 1] = part.rescale.multiplier, part.rescale.exponent
    if step.layer_norm is not None:
        table[:, 6] = step.layer_norm.variance_floor
    return table


def _packed(builder: ScheduleBuilder, weights: Buffer) -> Memory:
    rows, length = weights.shape
    layout = WeightLayout(INT8, 1, rows, 1, length, line=1)
    return builder.packed(
        weights,
        layout,
        [layout.nbytes],
        lambda source, target: [pack_weights(builder.tuning, source, target, layout)],
    )[0]
