"""The steps of transformers as launches."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from gemmserve.kernels import transformer_steps as steps
from gemmserve.kernels.opencl.planning import fields
from gemmserve.kernels.opencl.planning.builder import ScheduleBuilder
from gemmserve.kernels.opencl.runtime.launch import Launch, Live, Memory, scaled
from gemmserve.kernels.opencl.source.records import TYPE_CODES, ceil_div, divisor, record
from gemmserve.kernels.steps import Step

# As in transformers.cl and attention.cl
_PARTIAL_SUMS, _STRETCH, _QUERIES = 32, 512, 32
_TUNED_HEADS = (32, 64)


def _each_element(
    builder: ScheduleBuilder, kernel: str, step: Step, *names: str, reads: int = 1, **values: object
) -> None:
    """`names` are the fields that the kernel reads, in order."""
    buffers = [builder.memory(getattr(step, name)) for name in (*names, "output")]
    launch = fields.one_item_each(builder.tuning, kernel, step.output.size, buffers, **values)
    builder.add(scaled(launch._replace(work=launch.work * reads), step.output))


def _gather(builder: ScheduleBuilder, step: steps.Gather) -> None:
    entries, width = step.table.shape
    _each_element(
        builder, "gather", step, "table", "indices", width=divisor(width), last=entries - 1
    )


def _rotary(builder: ScheduleBuilder, step: steps.Rotary) -> None:
    _, heads, depth = step.input.shape
    layout = {"depth": divisor(depth), "heads": divisor(heads), "turned": step.turned}
    layout["type"] = TYPE_CODES[step.input.dtype]
    _each_element(builder, "rotary", step, "input", "angles", reads=1, **layout)


def _pool_sequences(builder: ScheduleBuilder, step: steps.PoolSequences) -> None:
    _each_element(
        builder,
        "pool_sequences",
        step,
        *("input", "ends", "skipped"),
        reads=step.input.size // step.output.size,
        width=divisor(step.input.shape[1]),
        pooling=step.pooling,
    )


def _cumulative_sum(builder: ScheduleBuilder, step: steps.CumulativeSum) -> None:
    tuning, buffers = builder.tuning, [builder.memory(step.input), builder.memory(step.output)]

    def launch(live: Live) -> Launch:
        length = live.part(step.input, step.input.size)
        return fields.one_item_each(tuning, "cumulative_sum", 1, buffers, length=length)

    builder.add(launch)


def _normalize(builder: ScheduleBuilder, step: steps.Normalize) -> None:
    rows, length = step.input.shape
    launch = fields.one_item_each(
        builder.tuning,
        "normalize_rows",
        rows,
        [builder.memory(buffer) for buffer in (step.input, step.scale, step.bias, step.output)],
        teams=record("Teams", length=length, team_bits=_PARTIAL_SUMS.bit_length() - 1),
        epsilon=step.epsilon,
    )
    launch = launch._replace(work=launch.work * length, items_each=_PARTIAL_SUMS)
    builder.add(scaled(launch, step.output))


def _quantize_normalized(builder: ScheduleBuilder, step: steps.QuantizeNormalized) -> None:
    norm = steps.Normalize(
        input=step.input,
        epsilon=step.epsilon,
        scale=step.gain,
        bias=step.bias,
        output=step.normalized,
    )
    _normalize(builder, norm)
    rotation = steps.QuantizeRotated(
        input=step.normalized,
        balance=step.balance,
        block=step.block,
        scale=step.scale,
        label=step.label,
        output=step.output,
    )
    _quantize_rotated(builder, rotation)


def _quantize_rotated(builder: ScheduleBuilder, step: steps.QuantizeRotated) -> None:
    tuning, (rows, length) = builder.tuning, step.input.shape
    rotated, (failure, number) = builder.scratch(4 * step.input.size), builder.failure(step.label)
    sources = [*map(builder.memory, (step.input, step.gate, step.balance)), rotated]
    targets = [rotated, builder.memory(step.output), builder.memory(step.scale), failure]

    def rotate(live: Live) -> Launch:
        size = live.part(step.input, step.input.size)
        layout = {"width": divisor(length), "size": size, "block": step.block}
        layout |= {"type": TYPE_CODES[step.input.dtype], "has_gelu": step.gelu}
        launch = fields.one_item_each(
            tuning, "hadamard", ceil_div(size, _STRETCH), sources, **layout
        )
        return launch._replace(work=launch.work * _STRETCH, items_each=tuning.group)

    def quantize(live: Live) -> Launch:
        shape = live.part(step.input, rows), length
        return fields.one_team_each(tuning, "quantize_rotated", shape, targets, number=number)

    builder.add(rotate)
    builder.add(quantize)


def _float_attention(builder: ScheduleBuilder, step: steps.FloatAttention) -> None:
    depth, (failure, number) = step.output.shape[2], builder.failure(step.label)
    kernel = f"attention_{depth}" if depth in _TUNED_HEADS else "attention"
    _each_query(builder, kernel, step, [failure], number)


def _integer_attention(builder: ScheduleBuilder, step: steps.IntegerAttention) -> None:
    pitch, (failure, number) = (
        3 * step.output.size // step.output.shape[0],
        builder.failure(step.label),
    )
    tasks = step.ends.size * pitch
    quantized = [builder.scratch(step.input.size), builder.scratch(8 * tasks)]
    buffers = [builder.memory(step.input), builder.memory(step.ends), *quantized, failure]
    launch = fields.one_item_each(
        builder.tuning, "quantize_channels", tasks, buffers, pitch=divisor(pitch), number=number
    )
    builder.add(scaled(launch._replace(work=launch.work * step.input.size / tasks), step.ends))
    _each_query(builder, "integer_attention", step, quantized, number)


def _each_query(
    builder: ScheduleBuilder,
    kernel: str,
    step: steps.Attention,
    more: Sequence[Memory],
    number: int,
) -> None:
    tuning, (rows, heads, depth) = builder.tuning, step.output.shape
    buffers = [builder.memory(buffer) for buffer in (step.input, step.ends, step.bias, step.output)]

    def launch(live: Live) -> Launch:
        live_rows = live.part(step.output, rows)
        return fields.one_item_each(
            tuning,
            kernel,
            ceil_div(live_rows, _QUERIES),
            [*buffers, *more],
            heads=divisor(heads),
            rows=live_rows,
            sequences=live.part(step.ends, step.ends.size),
            depth=depth,
            reach=step.longest if step.reach is None else step.reach,
            bias_middle=step.bias.shape[1] // 2 if step.bias else 0,
            scale=step.scale,
            number=number,
        )._replace(work=2 * _QUERIES * step.operations / rows, items_each=_QUERIES * heads)

    builder.add(launch)


TRANSFORMER_STEPS: dict[type[Step], Callable[[ScheduleBuilder, Any], None]] = {
    steps.Gather: _gather,
    steps.CumulativeSum: _cumulative_sum,
    steps.Normalize: _normalize,
    steps.QuantizeRotated: _quantize_rotated,
    steps.QuantizeNormalized: _quantize_normalized,
    steps.Rotary: _rotary,
    steps.FloatAttention: _float_attention,
    steps.IntegerAttention: _integer_attention,
    steps.PoolSequences: _pool_sequences,
}
