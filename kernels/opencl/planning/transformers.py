"""The steps of transformers as launches."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from gemmserve.kernels import transformer_steps as steps
from gemmserve.kernels.opencl.planning import attention, fields, rotations
from gemmserve.kernels.opencl.planning.builder import ScheduleBuilder
from gemmserve.kernels.opencl.runtime.launch import scaled
from gemmserve.kernels.opencl.source.records import TYPE_CODES, divisor
from gemmserve.kernels.steps import Step


def _each_element(
    builder: ScheduleBuilder, kernel: str, step: Step, *names: str, reads: int = 1, **values: object
) -> None:
    """`names` are the fields that the kernel reads, in order."""
    buffers = [builder.memory(getattr(step, name)) for name in (*names, "output")]
    launch = fields.one_item_each(builder.tuning, kernel, step.output.size, buffers, **values)
    builder.add(scaled(launch._replace(work=launch.work * reads), step.output))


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


TRANSFORMER_STEPS: dict[type[Step], Callable[[ScheduleBuilder, Any], None]] = {
    steps.Normalize: rotations.plan_normalize,
    steps.QuantizeRotated: rotations.plan_rotated,
    steps.QuantizeNormalized: rotations.plan_normalized,
    steps.Rotary: _rotary,
    steps.FloatAttention: attention.plan_float_attention,
    steps.IntegerAttention: attention.plan_integer_attention,
    steps.PoolSequences: _pool_sequences,
}
