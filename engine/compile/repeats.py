"""Tells from the steps that wrote a buffer whether it only repeats itself along an axis."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from gemmserve.kernels.buffers import Buffer, Constant
from gemmserve.kernels.steps import Copy, FromIntegers, Lookup, Pointwise, Step
from gemmserve.kernels.tensor_steps import Elementwise

_MOST_VISITED = 64


class _Axis(NamedTuple):
    """The middle one, of a buffer seen as [outer, length, inner]."""

    buffer: Buffer
    inner: int


def repeats_along(steps: Sequence[Step], buffer: Buffer, axis: int) -> bool:
    """False if that cannot be shown."""
    length = buffer.shape[axis]
    if length == 1:
        return True
    writers = {step.output.memory: step for step in steps}
    axes = [_Axis(buffer, math.prod(buffer.shape[axis + 1 :]))]
    sources: list[_Axis] | None
    for buffer, inner in axes:
        if isinstance(buffer, Constant):
            values = buffer.load().reshape(-1, length, inner)
            sources = [] if (values == values[:, :1]).all() else None
        else:
            sources = _sources(writers.get(buffer.memory), length, inner)
        if sources is None or len(axes) > _MOST_VISITED:
            return False
        axes += sources
    return True


def _sources(step: Step | None, length: int, inner: int) -> list[_Axis] | None:
    """The axes of the step's operands that must repeat, for this one of its output to."""
    if isinstance(step, Lookup | Pointwise) or (
        isinstance(step, FromIntegers) and step.input.shape[1] == 1
    ):
        whole = [one for one in step.reads if inner % one.size]  # the others start anew each time
        fits = all(one.size % (length * inner) == 0 for one in whole)
        return [_Axis(one, inner) for one in whole] if fits else None
    if not isinstance(step, Copy | Elementwise):
        return None
    shape = step.output.shape
    for axis in range(len(shape)):  # one that takes in all of ours
        after = math.prod(shape[axis + 1 :])
        if inner % after or shape[axis] * after % (length * inner):
            continue
        if isinstance(step, Copy):
            return _copied(step, length, inner) if step.strides[axis] else []
        varying = (one for one in step.inputs if one.shape[axis] > 1)
        return [_Axis(one, math.prod(one.shape[axis + 1 :]) * inner // after) for one in varying]
    return None


def _copied(step: Copy, length: int, inner: int) -> list[_Axis] | None:
    """Whole runs of the axis may be moved. For one row that takes no step, so it must pass too."""
    numbers = step.start, step.input.size, step.output.shape[-1], *step.strides[:-1]
    in_runs = step.strides[-1] == 1 and not any(number % (length * inner) for number in numbers)
    return [_Axis(step.input, inner)] if in_runs else None
