"""Norms and rotations of rows as launches: one where warps can do it, and otherwise up to three."""

from __future__ import annotations

from collections.abc import Sequence

from gemmserve.kernels import transformer_steps as steps
from gemmserve.kernels.buffers import Buffer
from gemmserve.kernels.opencl.planning import chains, fields
from gemmserve.kernels.opencl.planning.builder import ScheduleBuilder
from gemmserve.kernels.opencl.runtime.launch import Launch, Live, Memory, scaled
from gemmserve.kernels.opencl.source.modules import rotation_module
from gemmserve.kernels.opencl.source.records import (
    TYPE_CODES,
    argument_record,
    ceil_div,
    divisor,
    record,
)
from gemmserve.kernels.tensor_steps import PARTIAL_SUMS

_STRETCH = 512  # as in transformers.cl
_LINK_VALUES = 2048  # of a task in a chain
_BLOCK, _VALUES_EACH = 128, 16  # as in rotation_warps.cl


def plan_normalize(builder: ScheduleBuilder, step: steps.Normalize) -> None:
    rows, length = step.input.shape
    buffers = [builder.memory(b) for b in (step.input, step.scale, step.bias, step.output)]
    if _suits_warps(builder, step.input):
        buffers += [None] * 4
        _in_warps(builder, "normalize_in_warps", step.input, buffers, epsilon=step.epsilon)
        return
    teams = record("Teams", length=length, team_bits=PARTIAL_SUMS.bit_length() - 1)
    launch = fields.one_item_each(
        builder.tuning, "normalize_rows", rows, buffers, teams=teams, epsilon=step.epsilon
    )
    launch = launch._replace(work=launch.work * length, items_each=PARTIAL_SUMS)
    builder.add(scaled(launch, step.output))


def plan_normalized(builder: ScheduleBuilder, step: steps.QuantizeNormalized) -> None:
    if step.block == _BLOCK and _suits_warps(builder, step.input):
        failure, number = builder.failure(step.label)
        norm = step.input, step.gain, step.bias, step.normalized
        buffers = [*map(builder.memory, (*norm, step.balance, step.output, step.scale)), failure]
        values = {"epsilon": step.epsilon, "number": number}
        _in_warps(builder, "normalize_in_warps", step.input, buffers, **values)
        return
    first = steps.Normalize(
        input=step.input,
        epsilon=step.epsilon,
        scale=step.gain,
        bias=step.bias,
        output=step.normalized,
    )
    plan_normalize(builder, first)
    _rotate(builder, step, step.normalized, None, has_gelu=False)


def plan_rotated(builder: ScheduleBuilder, step: steps.QuantizeRotated) -> None:
    _rotate(builder, step, step.input, step.gate, step.gelu)


def _rotate(
    builder: ScheduleBuilder, step: steps.Rotation, x: Buffer, gate: Buffer | None, has_gelu: bool
) -> None:
    tuning, (rows, length) = builder.tuning, x.shape
    failure, number = builder.failure(step.label)
    sources = [builder.memory(buffer) for buffer in (x, gate, step.balance)]
    targets = [builder.memory(step.output), builder.memory(step.scale), failure]
    reading = {"type": TYPE_CODES[x.dtype], "has_gelu": has_gelu}
    if step.block == _BLOCK and _suits_warps(builder, x):
        _in_warps(builder, "rotate_in_warps", x, [*sources, *targets], number=number, **reading)
        return
    rotated = builder.scratch(4 * x.size)

    def rotate(live: Live) -> Launch:
        size = live.part(x, x.size)
        layout = {"width": divisor(length), "size": size, "block": step.block}
        launch = fields.one_item_each(
            tuning, "hadamard", ceil_div(size, _STRETCH), [*sources, rotated], **layout, **reading
        )
        return launch._replace(work=launch.work * _STRETCH, items_each=tuning.group)

    def quantize(live: Live) -> Launch:
        shape, buffers = (live.part(x, rows), length), [rotated, *targets]
        return fields.one_team_each(tuning, "quantize_rotated", shape, buffers, number=number)

    builder.add(rotate)
    builder.add(quantize)


def _suits_warps(builder: ScheduleBuilder, x: Buffer) -> bool:
    tuning, length = builder.tuning, x.shape[1]
    fits = length % _BLOCK == 0 and length <= _VALUES_EACH * rotation_module(tuning).threads
    return tuning.has_tensor_cores and fits


def _in_warps(
    builder: ScheduleBuilder,
    kernel: str,
    x: Buffer,
    buffers: Sequence[Memory | None],
    **values: object,
) -> None:
    module, (capacity, length) = rotation_module(builder.tuning), x.shape
    held = _VALUES_EACH * module.threads
    values |= {"blocks": divisor(length // _BLOCK), "rows_per_task": held // length}

    def launch(live: Live) -> Launch:
        rows = live.part(x, capacity)
        tasks, sized = ceil_div(rows, held // length), argument_record(kernel, rows=rows, **values)
        return Launch(module, kernel, tasks, buffers, sized, held, module.threads)

    rotation, link = record("Rotation", **values), None
    like = kernel, x.shape, bytes(rotation)
    if chains.takes(capacity):  # the fewer warps share a unit, the sooner they are done
        rotation.rows_per_task = max(_LINK_VALUES // length, 1)
        kind = chains.Kind.ROTATE if kernel == "rotate_in_warps" else chains.Kind.NORMALIZE
        link = chains.Link(kind, rotation, buffers, x, 1)
    builder.add(launch, like, link)
