"""Each step as launches.

A step takes its memory once, for the capacity. It adds each launch as a function of the live
counts, which is called whenever those change. `scaled` makes that function for most kernels.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gemmserve.kernels import steps
from gemmserve.kernels.buffers import INT32, Array, Buffer
from gemmserve.kernels.opencl.planning import fields
from gemmserve.kernels.opencl.planning.builder import ScheduleBuilder
from gemmserve.kernels.opencl.planning.lstm import plan_lstm
from gemmserve.kernels.opencl.planning.products import plan_conv, plan_gemm
from gemmserve.kernels.opencl.planning.tensors import TENSOR_STEPS
from gemmserve.kernels.opencl.planning.transformers import TRANSFORMER_STEPS
from gemmserve.kernels.opencl.runtime.launch import Launch, Live, Memory, scaled
from gemmserve.kernels.opencl.source.records import RULE_NONE, TYPE_CODES, ceil_div, divisor
from gemmserve.kernels.stage import type_range

_FAN_IN = 16  # as in reductions.cl
_CHANNEL_FIELDS = ("input_zero_point", "multiplier", "exponent", "zero_point", "low", "high")


def plan_step(builder: ScheduleBuilder, step: steps.Step) -> str:
    """Adds the step's launches, and returns the name of its kernel."""
    name = _BY_KIND[type(step)](builder, step)
    builder.end_step()
    return name or f"{type(step).__name__.lower()}_opencl"


def _one_item_each(
    builder: ScheduleBuilder,
    kernel: str,
    tasks: int,
    output: Buffer,
    buffers: Sequence[Buffer | Memory | None],
    /,
    reads: int = 1,
    **record: object,
) -> None:
    """The tasks shrink with `output`. Each makes about that many reads."""
    memories = [builder.memory(b) if isinstance(b, Buffer) else b for b in buffers]
    launch = fields.one_item_each(builder.tuning, kernel, tasks, memories, **record)
    builder.add(scaled(launch._replace(work=launch.work * reads), output))


def _copy(builder: ScheduleBuilder, step: steps.Copy) -> None:
    source, target = builder.memory(step.input), builder.memory(step.output)
    dtype, shape = step.output.dtype, step.output.shape
    launch = fields.strided_copy(
        builder.tuning, source, target, dtype, shape, step.strides, step.start
    )
    builder.add(scaled(launch, step.output))


def _place(
    builder: ScheduleBuilder, part: Buffer, table: Array | None, whole: Buffer, start: int
) -> None:
    _one_item_each(
        builder,
        "place",
        part.size,
        whole,
        [part, builder.parameter(table), whole],
        type=TYPE_CODES[whole.dtype],
        width=divisor(part.shape[1]),
        start=start,
        pitch=whole.shape[1],
    )


def _concat(builder: ScheduleBuilder, step: steps.Concat) -> None:
    start = 0
    for part, table in zip(step.inputs, step.tables, strict=True):
        _place(builder, part, table, step.output, start)
        start += part.shape[1]


def _lookup(builder: ScheduleBuilder, step: steps.Lookup) -> None:
    _place(builder, step.input.reshape(1, -1), step.table, step.output.reshape(1, -1), 0)


def _convert(
    builder: ScheduleBuilder,
    step: steps.Quantize | steps.FromIntegers,
    by_channel: dict[str, Array],
    failure: Memory | None = None,
    **record: Any,
) -> None:
    _, channels, inner = step.input.shape
    bias = None
    if isinstance(step, steps.FromIntegers):
        bias, by_channel = step.bias, by_channel | {"input_zero_point": step.input_zero_point}
    table = np.zeros((channels, len(_CHANNEL_FIELDS)), INT32)
    for name, values in by_channel.items():
        table[:, _CHANNEL_FIELDS.index(name)] = values.view(INT32)
    _one_item_each(
        builder,
        "convert",
        step.input.size,
        step.output,
        [step.input, builder.parameter(table), bias, step.output, failure],
        input_type=TYPE_CODES[step.input.dtype],
        output_type=TYPE_CODES[step.output.dtype],
        inner=divisor(inner),
        channels=divisor(channels),
        bias_length=divisor(bias.size if bias else 1),
        **record,
    )


def _quantize(builder: ScheduleBuilder, step: steps.Quantize) -> None:
    failure, number = builder.failure(step.label) if step.label else (None, 0)
    by_channel = {"multiplier": step.scale, **vars(step.levels)}
    _convert(builder, step, by_channel, failure, ties_away=step.ties_away, number=number)


def _dequantize(builder: ScheduleBuilder, step: steps.Dequantize) -> None:
    _convert(builder, step, {"multiplier": step.scale})


def _requantize(builder: ScheduleBuilder, step: steps.Requantize) -> None:
    by = step.rescale
    scaling = {"multiplier": by.multiplier, "exponent": by.exponent} if by else {}
    _convert(builder, step, scaling | vars(step.levels), rule=by.rule if by else RULE_NONE)


def _pointwise(builder: ScheduleBuilder, step: steps.Pointwise) -> None:
    _one_item_each(
        builder,
        "pointwise",
        step.input.size,
        step.output,
        [step.input, step.scale, step.addend, step.bias, step.gate, step.output],
        channels=divisor(step.input.shape[-1]),
        low=step.low,
        high=step.high,
        curve=step.curve,
        slope=step.slope,
    )


def _add(builder: ScheduleBuilder, step: steps.Add) -> None:
    _one_item_each(
        builder,
        "add",
        step.output.size,
        step.output,
        [step.a, step.b, step.output],
        a_type=TYPE_CODES[step.a.dtype],
        b_type=TYPE_CODES[step.b.dtype],
        sum=fields.sum_record(step.sum),
    )


def _reduce(builder: ScheduleBuilder, step: steps.Reduce) -> None:
    tuning, source, target = builder.tuning, builder.memory(step.input), builder.memory(step.output)
    outer, length, inner = step.input.shape

    def launch(live: Live) -> Launch:
        shape = live.part(step.output, outer), length, inner
        return fields.sum_along(tuning, source, target, step.input.dtype, shape, step.multiplier)

    builder.add(launch)


def _team_each_row(
    builder: ScheduleBuilder, kernel: str, step: steps.Step, *more: Memory, **record: Any
) -> None:
    tuning, (rows, length) = builder.tuning, step.output.shape
    buffers = [*(builder.memory(buffer) for buffer in step.reads + step.writes), *more]

    def launch(live: Live) -> Launch:
        shape = live.part(step.output, rows), length
        return fields.one_team_each(tuning, kernel, shape, buffers, **record)

    builder.add(launch)


def _quantize_rows(builder: ScheduleBuilder, step: steps.QuantizeRows) -> None:
    failure, number = builder.failure(step.label)
    _team_each_row(builder, "quantize_rows", step, failure, number=number)


def _softmax(builder: ScheduleBuilder, step: steps.Softmax) -> None:
    _team_each_row(builder, "softmax", step, unit=2.0 ** (62 - step.input.shape[1].bit_length()))


def _top_k(builder: ScheduleBuilder, step: steps.TopK) -> None:
    (rows, length), k = step.input.shape, step.output.shape[1]
    span, keys = 1, None
    while True:
        merged_span = span * _FAN_IN
        run, merged_run = min(span, k), min(merged_span, k)
        runs, merged_runs = ceil_div(length, span), ceil_div(length, merged_span)
        merged = builder.scratch(8 * rows * merged_runs * merged_run) if merged_runs > 1 else None
        _one_item_each(
            builder,
            "top_k",
            rows * runs * run,
            step.output,
            [step.input, keys, merged, step.output, step.indices],
            reads=_FAN_IN * run.bit_length(),
            type=TYPE_CODES[step.input.dtype],
            length=length,
            k=k,
            covered=span,
            run=divisor(run),
            runs=divisor(runs),
            merged_run=merged_run,
            merged_runs=merged_runs,
        )
        if merged is None:
            return
        span, keys = merged_span, merged


def _pool(
    builder: ScheduleBuilder,
    step: steps.WindowPool,
    factors: Array | None = None,
    **zero_points: int,
) -> None:
    images, height, width, channels = step.output.shape
    low, high = type_range(step.output.dtype)
    quads = ceil_div(channels, 4)
    _one_item_each(
        builder,
        "pool",
        images * height * width * quads,
        step.output,
        [step.input, builder.parameter(factors), step.output],
        reads=math.prod(step.window.size),
        type=TYPE_CODES[step.output.dtype],
        channels=channels,
        quads=divisor(quads),
        plane=divisor(height * width),
        window=fields.window_record(step.window, step.input.shape[1:3], (height, width)),
        low=low,
        high=high,
        **zero_points,
    )


def _average_pool(builder: ScheduleBuilder, step: steps.AveragePool) -> None:
    _pool(
        builder,
        step,
        step.factor,
        input_zero_point=step.input_zero_point,
        output_zero_point=step.output_zero_point,
    )


_BY_KIND: dict[type[steps.Step], Callable[[ScheduleBuilder, Any], str | None]] = {
    steps.Gemm: plan_gemm,
    steps.Conv: plan_conv,
    steps.Copy: _copy,
    steps.Concat: _concat,
    steps.Lookup: _lookup,
    steps.Quantize: _quantize,
    steps.QuantizeRows: _quantize_rows,
    steps.Dequantize: _dequantize,
    steps.Requantize: _requantize,
    steps.Pointwise: _pointwise,
    steps.Add: _add,
    steps.Reduce: _reduce,
    steps.TopK: _top_k,
    steps.Softmax: _softmax,
    steps.MaxPool: _pool,
    steps.AveragePool: _average_pool,
    steps.Lstm: plan_lstm,
    **TENSOR_STEPS,
    **TRANSFORMER_STEPS,
}
