"""Drops steps that nothing reads, and merges a step into its only reader. No byte changes."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import fields, replace
from typing import TypeVar

import numpy as np

from gemmserve.engine.compile.merging import merge_elementwise
from gemmserve.engine.compile.projections import join_projections
from gemmserve.kernels.buffers import Array, Buffer
from gemmserve.kernels.stage import FloatStage, IntegerStage, QuantizedSum, Residual
from gemmserve.kernels.steps import Add, Concat, Curve, Lookup, Pointwise, Product, Step
from gemmserve.kernels.transformer_steps import (
    Normalize,
    QuantizeNormalized,
    QuantizeRotated,
    Rotation,
)

Bounded = TypeVar("Bounded", IntegerStage, QuantizedSum)

# The float operations in the order in which they apply, each with the value that skips it.
_SKIPS = {
    "scale": None,
    "addend": None,
    "bias": None,
    "low": -math.inf,
    "high": math.inf,
    "curve": Curve.IDENTITY,
    "gate": None,
}


def fuse(steps: Sequence[Step], outputs: Sequence[Buffer]) -> tuple[Step, ...]:
    """Tuned steps go first, and then again to take in the tables that merging has made."""
    steps = _into_tuned_steps(steps, outputs)
    if (merged := merge_elementwise(steps, outputs)) != steps:
        steps = _into_tuned_steps(merged, outputs)
    return _with_quantizing_norms(join_projections(steps, outputs))


def _into_tuned_steps(steps: Sequence[Step], outputs: Sequence[Buffer]) -> list[Step]:
    readers, live = Counter(buffer.memory for buffer in outputs), []
    for step in reversed(steps):
        if any(buffer.memory in readers for buffer in step.writes):
            live.append((step, reads := [buffer.memory for buffer in step.reads]))
            readers.update(reads)
    kept: dict[object, tuple[int, Step]] = {}
    for position, (step, reads) in enumerate(reversed(live)):
        # The merged step runs in the reader's place, so the latest writer has least far to move.
        writers = [kept[memory] for memory in reads if readers[memory] == 1 and memory in kept]
        for _, writer in sorted(writers, key=lambda entry: -entry[0]):
            if merged := _merge(writer, step):
                del kept[writer.output.memory]
                step = merged
        kept[step.output.memory] = position, step
    return [step for _, step in kept.values()]


def _with_quantizing_norms(steps: Sequence[Step]) -> tuple[Step, ...]:
    """Unlike the other merged steps, these keep both results, since a residual reads the first."""
    merged: list[Step] = []
    for step in steps:
        norm = merged[-1] if merged else None
        if not (
            isinstance(norm, Normalize)
            and isinstance(step, QuantizeRotated)
            and (step.input.memory, step.input.shape) == (norm.output.memory, norm.output.shape)
            and not step.gelu
        ):
            merged.append(step)
            continue
        shared = {field.name: getattr(step, field.name) for field in fields(Rotation)}
        shared["input"] = norm.input
        merged[-1] = QuantizeNormalized(
            **shared,
            epsilon=norm.epsilon,
            gain=norm.scale,
            bias=norm.bias,
            normalized=norm.output,
        )
    return tuple(merged)


def _merge(first: Step, second: Step) -> Step | None:
    if isinstance(first, Lookup) and isinstance(second, Concat):
        return _table_into_concat(first, second)
    if not isinstance(second, Add | Lookup | Pointwise):
        return None
    output = second.output
    if (output.dtype, output.size) != (first.output.dtype, first.output.size):
        return None
    merged: Step | None = None
    if isinstance(second, Pointwise):
        merged = _floats(first, second) if second.input.memory is first.output.memory else None
    elif output.dtype.itemsize == 1:
        merged = (
            _residual(first, second) if isinstance(second, Add) else _table(first, second.table)
        )
    return merged and replace(merged, output=output.reshape(*merged.output.shape))


def _residual(first: Step, add: Add) -> Step | None:
    if not isinstance(first, Product) or not isinstance(stage := first.stage, IntegerStage):
        return None
    if stage.residual or stage.table is not None:
        return None
    addend_is_a = add.b.memory is first.output.memory
    addend = (add.a if addend_is_a else add.b).reshape(*first.output.shape)
    return replace(first, stage=replace(stage, residual=Residual(addend, add.sum, addend_is_a)))


def _table(first: Step, table: Array) -> Step | None:
    if isinstance(first, Lookup):
        return replace(first, table=table[first.table.view(np.uint8)])
    if isinstance(first, Add):
        return replace(first, sum=total) if (total := _narrowed(first.sum, table)) else None
    if not isinstance(first, Product) or not isinstance(stage := first.stage, IntegerStage):
        return None
    if stage.table is not None:
        return replace(first, stage=replace(stage, table=table[stage.table.view(np.uint8)]))
    if not stage.residual:
        return replace(first, stage=_narrowed(stage, table) or replace(stage, table=table))
    if total := _narrowed(stage.residual.sum, table):
        return replace(first, stage=replace(stage, residual=replace(stage.residual, sum=total)))
    return replace(first, stage=replace(stage, table=table))


def _narrowed(clamp: Bounded, table: Array) -> Bounded | None:
    """The clamp that does the table's work as well, if the table is only a clamp."""
    low, high = int(table.min()), int(table.max())
    if not np.array_equal(table, np.arange(256).astype(table.dtype).clip(low, high)):
        return None
    return replace(clamp, low=min(max(clamp.low, low), high), high=min(max(clamp.high, low), high))


def _table_into_concat(lookup: Lookup, concat: Concat) -> Step | None:
    inputs, tables = list(concat.inputs), list(concat.tables)
    index = [part.memory for part in inputs].index(lookup.output.memory)
    if tables[index] is not None or lookup.output.dtype.itemsize != 1:
        return None
    inputs[index], tables[index] = lookup.input.reshape(*inputs[index].shape), lookup.table
    return replace(concat, inputs=tuple(inputs), tables=tuple(tables))


def _floats(first: Step, second: Pointwise) -> Step | None:
    """Each operation rounds, so two steps merge only if that keeps their order."""
    owner = first.stage if isinstance(first, Product) else first
    if not isinstance(owner, FloatStage | Pointwise):
        return None
    earlier, later, order = _operations(owner), _operations(second), list(_SKIPS)
    if earlier and later and order.index(earlier[-1]) >= order.index(later[0]):
        return None
    if owner.low > second.high:  # one clamp would raise values to `low`, and leave them there
        return None
    shape = first.output.shape
    if {"scale", "bias"} & set(later) and second.output.shape[-1] != shape[-1]:
        return None
    moved = {name: getattr(second, name) for name in later}
    moved |= {name: moved[name].reshape(*shape) for name in ("addend", "gate") if name in moved}
    if isinstance(owner, Pointwise):
        return replace(owner, slope=second.slope or owner.slope, **moved)
    if {"scale", "curve", "gate"} & set(later) or owner.beta != 1:
        return None
    assert isinstance(first, Product)
    return replace(first, stage=replace(owner, **moved))


def _operations(owner: FloatStage | Pointwise) -> list[str]:
    values = {name: getattr(owner, name, skip) for name, skip in _SKIPS.items()}
    return [
        name
        for name, value in values.items()
        if (value is not None if _SKIPS[name] is None else value != _SKIPS[name])
    ]
