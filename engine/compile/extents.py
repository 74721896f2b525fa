"""Follows a count, such as of rows, from a program's inputs through all of its steps.

A run with a smaller count works on the start of each buffer that has it. That is right only if
the rows of every such buffer lie one after the other, and each step keeps them apart. Whatever
cannot be shown to do so, a step that is not listed here included, leaves the program without
extents.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from gemmserve.kernels import steps
from gemmserve.kernels import tensor_steps as tensors
from gemmserve.kernels import transformer_steps as transformers
from gemmserve.kernels.buffers import Buffer, Constant
from gemmserve.kernels.program import Extent, Program
from gemmserve.kernels.steps import Step, leaves


class _Rows(NamedTuple):
    """Operands of a kind of step that go together row by row."""

    kind: type[Step]
    paths: tuple[str, ...]
    axes: tuple[int, ...] = (0,)  # those of the first operand along which rows may lie


_IN_OUT = ("input", "output")
_STAGED = (*_IN_OUT, "stage.row_scale", "stage.addend", "stage.residual.addend")
_STATES = ("output_state", "cell_state", "output_state_out", "cell_state_out")
_ANY_AXIS = tuple(range(8))

# A kind has one line for each count that it follows.
_ROWS = (
    _Rows(steps.Gemm, (*_STAGED, "row_zero_point"), (0, 1)),
    _Rows(steps.Conv, _STAGED),
    _Rows(steps.Copy, _IN_OUT, _ANY_AXIS),
    _Rows(steps.Concat, ("inputs", "output")),
    _Rows(steps.Lookup, _IN_OUT, _ANY_AXIS),
    _Rows(steps.Add, ("a", "b", "output"), _ANY_AXIS),
    _Rows(steps.Quantize, _IN_OUT, (0, 2)),
    _Rows(steps.FromIntegers, _IN_OUT, (0, 2)),
    _Rows(steps.QuantizeRows, (*_IN_OUT, "scale")),
    _Rows(steps.Pointwise, (*_IN_OUT, "addend", "gate")),
    _Rows(steps.Reduce, _IN_OUT),
    _Rows(steps.TopK, (*_IN_OUT, "indices")),
    _Rows(steps.Softmax, _IN_OUT),
    _Rows(steps.WindowPool, _IN_OUT),
    _Rows(steps.Lstm, ("gate_inputs", "output", *_STATES), (1,)),
    _Rows(tensors.ReduceAxis, _IN_OUT),
    _Rows(tensors.CumulativeSum, _IN_OUT, (0, 1)),
    _Rows(tensors.Resample, _IN_OUT),
    _Rows(transformers.Normalize, _IN_OUT),
    _Rows(transformers.Rotation, (*_IN_OUT, "scale", "gate", "normalized")),
    _Rows(transformers.Rotary, (*_IN_OUT, "angles")),
    _Rows(transformers.Attention, (*_IN_OUT, "mask")),
    _Rows(transformers.Attention, ("ends",)),
    _Rows(transformers.PoolSequences, ("input",)),
    _Rows(transformers.PoolSequences, ("ends", "skipped", "output")),
)


def with_extents(program: Program, of_inputs: Mapping[object, Extent]) -> Program | None:
    """The program for any live counts, given its inputs' extents by `Buffer.memory`.

    None unless that is sound, and every output has an extent.
    """
    extents, followed = dict(of_inputs), []
    readers = Counter(buffer.memory for step in program.steps for buffer in step.reads)
    for step in program.steps:
        followed.append(step := _in_rows(step, extents))
        if not _follow(step, extents, readers):
            return None
    edges = [*program.outputs, *(one for one in program.inputs if one.memory in extents)]
    if not all(one.memory in extents and _divides(one, extents[one.memory]) for one in edges):
        return None
    return replace(program, steps=tuple(followed), extents=extents)


def _follow(step: Step, extents: dict[object, Extent], readers: Mapping[object, int]) -> bool:
    """Gives what the step writes its extents, if all that it reads allows it."""
    unexplained = [buffer for buffer in step.reads if buffer.memory in extents]
    if not unexplained:
        return True
    written = {buffer.memory for buffer in step.writes}
    for buffers, axes in _groups(step):
        read = [buffer for buffer in buffers if buffer.memory not in written]
        counted = [buffer for buffer in read if buffer.memory in extents]
        if not counted:
            continue
        extent, *others = {extents[buffer.memory] for buffer in counted}
        if others or not all(_divides(buffer, extent) for buffer in buffers):
            return False
        fixed = (buffer for buffer in read if buffer not in counted)
        if not all(readers[one.memory] == 1 and _has_equal_rows(one, extent) for one in fixed):
            return False
        if _first_axis(buffers[0]) not in axes or not _repeats_by_row(step, extent.capacity):
            return False
        for buffer in counted:
            unexplained.remove(buffer)
        extents.update({buffer.memory: extent for buffer in buffers})
    if isinstance(step, transformers.Attention) and isinstance(step.ends, Constant):
        return not unexplained and _follow_even_ends(step, step.ends, extents)
    return not unexplained and written <= extents.keys()


def _follow_even_ends(
    step: transformers.Attention, ends: Constant, extents: dict[object, Extent]
) -> bool:
    """If all sequences have one length, the first few ends are those of fewer sequences."""
    extent = extents.get(step.output.memory)
    if extent is None or ends.size % extent.capacity:
        return False
    extents[ends.memory] = extent
    return bool((np.diff(ends.load(), prepend=0) == step.input.shape[0] // ends.size).all())


def _groups(step: Step) -> Iterator[tuple[list[Buffer], tuple[int, ...]]]:
    """The step's lines of `_ROWS`. For two kinds, the shapes decide what goes together."""
    rows = step.output.shape[:1]
    if isinstance(step, tensors.Gather) and rows == (1,):
        yield [step.output, step.indices], (1,)
    elif isinstance(step, tensors.Gather | tensors.Elementwise):
        yield [step.output, *(one for one in step.reads if one.shape[:1] == rows)], (0,)
    for kind, paths, axes in _ROWS:
        if isinstance(step, kind):
            yield [buffer for path in paths for buffer in _buffers_at(step, path)], axes


def _has_equal_rows(buffer: Buffer, extent: Extent) -> bool:
    """Whether this is a constant, such as a border, that was repeated for each of the rows."""
    if not isinstance(buffer, Constant):
        return False
    rows = buffer.load().reshape(extent.capacity, -1).view(np.uint8)
    return bool((rows == rows[0]).all())


def _repeats_by_row(step: Step, capacity: int) -> bool:
    """Whether a step that computes where to read does the same within every row."""
    if isinstance(step, steps.Gemm):
        matrices = step.input.shape[0]
        return matrices == 1 or matrices // capacity % step.weights.shape[0] == 0
    if isinstance(step, steps.FromIntegers) and step.bias:
        return step.input.size // capacity % step.bias.size == 0
    if isinstance(step, steps.Copy):
        axis, lengths = _first_axis(step.output), list(step.output.shape)
        lengths[axis] //= capacity
        reaches = [(n - 1) * stride for n, stride in zip(lengths, step.strides, strict=True)]
        first = step.start + sum(reach for reach in reaches if reach < 0)
        last = step.start + sum(reach for reach in reaches if reach > 0)
        row = step.input.size // capacity
        return lengths[axis] * step.strides[axis] == row and first >= 0 and last < row
    return True


def _in_rows(step: Step, extents: Mapping[object, Extent]) -> Step:
    """Floats that have no channels come as one long row, which must not shrink."""
    if not isinstance(step, steps.Pointwise) or step.scale or step.bias or step.input.shape[0] > 1:
        return step
    extent = extents.get(step.input.memory)
    if extent is None:
        return step
    shape = (extent.capacity, step.input.size // extent.capacity)
    return replace(
        step,
        input=step.input.reshape(*shape),
        addend=step.addend and step.addend.reshape(*shape),
        gate=step.gate and step.gate.reshape(*shape),
        output=step.output.reshape(*shape),
    )


def _buffers_at(step: Step, path: str) -> list[Buffer]:
    part: Any = step
    for name in path.split("."):
        part = getattr(part, name, None)
    return list(leaves(part, Buffer))


def _first_axis(buffer: Buffer) -> int:
    """The first that is longer than 1, which is the one that shrinks."""
    return next(axis for axis, length in enumerate(buffer.shape) if length > 1)


def _divides(buffer: Buffer, extent: Extent) -> bool:
    return buffer.size > 1 and buffer.shape[_first_axis(buffer)] % extent.capacity == 0
