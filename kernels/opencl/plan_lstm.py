"""Lstm as one launch."""

from __future__ import annotations

import ctypes

import numpy as np

from gemmserve.kernels.buffers import INT8, INT32, Buffer
from gemmserve.kernels.opencl.fields import WeightLayout, pack_weights
from gemmserve.kernels.opencl.launch import Memory
from gemmserve.kernels.opencl.library import CHUNK, ceil_div, record
from gemmserve.kernels.opencl.planner import Planner
from gemmserve.kernels.stage import Rescale
from gemmserve.kernels.steps import Lstm


def plan_lstm(planner: Planner, step: Lstm) -> None:
    steps, batch, gates, cells = step.gate_inputs.shape
    outputs = step.output.shape[-1]
    peephole, norm, projection = step.peephole, step.layer_norm, step.projection
    # The output state, the hidden values and the gates of a row.
    scratch_pitch = sum(ceil_div(nbytes, CHUNK) for nbytes in (outputs, cells, 2 * gates * cells))
    buffers = [
        planner.memory(step.gate_inputs),
        _packed(planner, step.weights),
        planner.parameter(_gate_table(step, gates)),
        planner.memory(peephole.weights if peephole else None),
        planner.memory(norm.weights if norm else None),
        planner.memory(norm.bias if norm else None),
        _packed(planner, projection.weights) if projection else None,
        planner.memory(projection.bias if projection else None),
        planner.memory(step.output_state),
        planner.memory(step.cell_state),
        planner.scratch(batch * scratch_pitch * CHUNK),
        *(planner.memory(buffer) for buffer in step.writes),
    ]
    launch = planner.launch(
        "lstm",
        batch * planner.tuning.group,
        buffers,
        steps=steps,
        batch=batch,
        gates=gates,
        cells=cells,
        outputs=outputs,
        output_zero_point=step.output_zero_point,
        hidden_zero_point=step.hidden_zero_point,
        cell_exponent=step.cell_exponent,
        cell_low=step.cell_low,
        cell_high=step.cell_high,
        output_low=projection.low if projection else 0,
        output_high=projection.high if projection else 0,
        hidden=_scale(step.hidden_rescale),
        projection=_scale(projection.rescale) if projection else record("Scale"),
        scratch_pitch=scratch_pitch,
    )
    planner.add(launch)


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


def _packed(planner: Planner, weights: Buffer) -> Memory:
    rows, length = weights.shape
    layout = WeightLayout(INT8, 1, rows, 1, length, line=1)
    return planner.packed(
        weights,
        layout,
        [layout.nbytes],
        lambda source, target: [pack_weights(planner, source, target, layout)],
    )[0]
