"""Attention as launches."""

from __future__ import annotations

from collections.abc import Sequence

from gemmserve.kernels.opencl.planning import chains, fields
from gemmserve.kernels.opencl.planning.builder import ScheduleBuilder
from gemmserve.kernels.opencl.runtime.launch import Launch, Live, Memory, scaled
from gemmserve.kernels.opencl.source.modules import TUNED_HEADS, attention_module, steps_module
from gemmserve.kernels.opencl.source.records import ceil_div, divisor, record, record_from
from gemmserve.kernels.transformer_steps import Attention, FloatAttention, IntegerAttention

_QUERIES = 32  # as in attention.cl
_KEYS, _WARP_QUERIES, _WARP = 32, 16, 32  # as in attention_tiles.cl and attention_mma.cl
_SHORT, _LONGEST_FOR_ONE_GROUP = 128, 512  # rows
_TENSOR_SHARE = 1 / 64  # of a plain kernel's time for an operation, or less


def plan_float_attention(builder: ScheduleBuilder, step: FloatAttention) -> None:
    depth, (failure, number) = step.output.shape[2], builder.failure(step.label)
    kernel = f"attention_{depth}" if depth in TUNED_HEADS else "attention"
    _each_query(builder, kernel, step, [builder.memory(step.mask), failure], number)


def plan_integer_attention(builder: ScheduleBuilder, step: IntegerAttention) -> None:
    _, heads, depth = step.output.shape
    if builder.tuning.has_tensor_cores and depth in TUNED_HEADS:
        _on_tensor_cores(builder, step)
        return
    pitch, (failure, number) = 3 * heads * depth, builder.failure(step.label)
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
    step: Attention,
    more: Sequence[Memory | None],
    number: int,
) -> None:
    module, (capacity, heads, _) = steps_module(builder.tuning), step.output.shape
    buffers = [*map(builder.memory, (step.input, step.ends, step.bias, step.output)), *more]
    work, constants = 2 * _QUERIES * step.operations / capacity, _constants(step, number)

    def launch(live: Live) -> Launch:
        rows, _, sized = _sized(constants, step, live)
        tasks = ceil_div(rows, _QUERIES)
        return Launch(module, kernel, tasks, buffers, sized, work, _QUERIES * heads)

    builder.add(launch)


def _on_tensor_cores(builder: ScheduleBuilder, step: IntegerAttention) -> None:
    capacity, heads, depth = step.output.shape
    module, (failure, number) = attention_module(builder.tuning, depth), builder.failure(step.label)
    most_sequences, width = min(step.ends.size, capacity), heads * depth
    tiles = builder.scratch(ceil_div(capacity, _KEYS) * 2 * _KEYS * width)
    ranges = builder.scratch(most_sequences * 16 * width)
    pieces = builder.scratch((capacity // _WARP_QUERIES + most_sequences) * 16)
    x, ends, bias, output = map(builder.memory, (step.input, step.ends, step.bias, step.output))
    shared, constants = [tiles, ranges, failure], _constants(step, number)
    warps, items = module.threads // _WARP, heads * module.threads
    row_work = step.operations / capacity * _TENSOR_SHARE

    def are_short(rows: int, sequences: int) -> bool:
        """On average, and none can be so long that its work-groups would end far behind."""
        is_even = min(rows, step.longest) <= _LONGEST_FOR_ONE_GROUP
        return chains.takes(capacity) or (rows <= _SHORT * sequences and is_even)

    def first(live: Live) -> Launch:
        rows, sequences, sized = _sized(constants, step, live)
        kernel, buffers, work = "quantize_tiles", [x, ends, *shared, pieces], 2.0 * width
        if are_short(rows, sequences):
            kernel, buffers = "quantize_and_attend", [x, ends, bias, output, *shared]
            work += row_work
        return Launch(module, kernel, sequences, buffers, sized, work * rows / sequences, items)

    def second(live: Live) -> Launch:
        rows, sequences, sized = _sized(constants, step, live)
        tasks = (
            0 if are_short(rows, sequences) else ceil_div(rows // _WARP_QUERIES + sequences, warps)
        )
        buffers, work = [x, bias, output, *shared, pieces], warps * _WARP_QUERIES * row_work
        return Launch(module, "attend_to_tiles", tasks, buffers, sized, work, items)

    like = constants, step.output.shape, step.ends.size, step.longest, step.reach
    if not chains.takes(capacity):
        builder.add(first, ("first", like))
        builder.add(second, ("second", like))
        return
    attention, buffers = record_from("Attention", constants), [x, ends, bias, output, tiles, ranges]
    link = chains.Link(chains.Kind.ATTEND, attention, buffers, step.output, heads, step.ends)
    builder.add(first, link=link)


def _constants(step: Attention, number: int) -> bytes:
    _, heads, depth = step.output.shape
    constants = record(
        "Attention",
        heads=divisor(heads),
        depth=depth,
        reach=step.longest if step.reach is None else step.reach,
        bias_middle=step.bias.shape[1] // 2 if step.bias else 0,
        scale=step.scale,
        number=number,
    )
    return bytes(constants)


def _sized(constants: bytes, step: Attention, live: Live) -> tuple[int, int, bytes]:
    """The live rows and sequences, and the record with both."""
    sized = record_from("Attention", constants)
    sized.rows = live.part(step.output, step.output.shape[0])
    sized.sequences = live.part(step.ends, step.ends.size)
    return sized.rows, sized.sequences, bytes(sized)
