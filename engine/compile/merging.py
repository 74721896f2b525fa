"""Merges successive elementwise steps into one expression, or one table. No byte changes."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from operator import mul

import numpy as np

from gemmserve.engine.compile import functions
from gemmserve.engine.compile.assembly import Listing, disassemble, on_host
from gemmserve.engine.compile.terms import Term, apply, clamp, equal, require, where
from gemmserve.kernels.backend import NOT_FINITE, BadValueError
from gemmserve.kernels.buffers import Array, Buffer, Constant, Shape
from gemmserve.kernels.steps import Curve, Dequantize, Lookup, Pointwise, Quantize, Step
from gemmserve.kernels.tensor_steps import MOST_INSTRUCTIONS, Elementwise, Op

_HIGHEST_RANK = 8
_MOST_TABLES = 4  # the longest run of tables that `_origin` looks back through
_SHORT = 16  # instructions


def merge_elementwise(steps: Sequence[Step], outputs: Sequence[Buffer]) -> list[Step]:
    """A merge costs as much as both steps are long, so a long chain must not grow step by step.

    The first pass therefore merges only those of like lengths, and the second all that is left.
    """
    readers = Counter(buffer.memory for buffer in outputs)
    for step in steps:
        readers.update(_memories(step))
    writers = {step.output.memory: step for step in steps}
    for is_ready in _are_alike, lambda writer, reader: True:
        for step in list(filter(_is_expression, writers.values())):
            while merged := _with_a_writer(step, writers, readers, is_ready):
                readers.subtract(_memories(step))
                readers.update(_memories(merged))
                for memory in _memories(step):
                    if not readers[memory]:
                        readers.subtract(_memories(writers.pop(memory)))
                step = merged
            writers[step.output.memory] = _as_table(step, writers) or step
    return list(writers.values())


def _memories(step: Step) -> set[object]:
    return {buffer.memory for buffer in step.reads}


def _length(step: Step) -> int:
    return len(step.code) if isinstance(step, Elementwise) else 1


def _are_alike(writer: Step, reader: Step) -> bool:
    return _length(writer) <= max(2 * _length(reader), _SHORT)


def _with_a_writer(
    step: Step,
    writers: dict[object, Step],
    readers: Counter[object],
    is_ready: Callable[[Step, Step], bool],
) -> Step | None:
    """The step with the work of one before it. Dequantizing again is cheaper than its floats."""
    for buffer in step.reads:
        if not (writer := writers.get(buffer.memory)) or not _is_expression(writer):
            continue
        wanted = readers[buffer.memory] == 1 or isinstance(writer, Dequantize)
        # Bytes cost little to store, and what follows them may become a table.
        wanted &= buffer.dtype.itemsize > 1 or not _quantizes(writer)
        if wanted and is_ready(writer, step) and (merged := _merge(writer, step)):
            return merged
    return None


def _quantizes(step: Step) -> bool:
    return isinstance(step, Quantize) or getattr(step, "complaint", "") == NOT_FINITE


def _merge(writer: Step, reader: Step) -> Elementwise | None:
    if _length(writer) + _length(reader) > MOST_INSTRUCTIONS:
        return None
    first, second = _as_expression(writer), _as_expression(reader)
    uses = [buffer for buffer in second.inputs if buffer.memory is first.output.memory]
    shape = _common_shape(first.output.shape, second.output.shape)
    if shape is None or any(buffer.size != second.output.size for buffer in uses):
        return None
    inner = disassemble(first, [_spread(one, first.output, shape) for one in first.inputs])
    inputs = [inner if one in uses else _spread(one, second.output, shape) for one in second.inputs]
    return Listing(disassemble(second, inputs)).step(second.output.reshape(*shape))


def _common_shape(a: Shape, b: Shape) -> Shape | None:
    """The shortest whose axes can be joined to give either."""
    sizes = sorted({1, *accumulate(a, mul), *accumulate(b, mul)})
    if len(sizes) > _HIGHEST_RANK + 1 or any(after % before for before, after in pairwise(sizes)):
        return None
    return tuple(after // before for before, after in pairwise(sizes)) or (1,)


def _spread(operand: Buffer, output: Buffer, shape: Shape) -> Term:
    """The operand, with its axes split as the output's are to give this shape."""
    ends = list(zip(accumulate(output.shape, mul), operand.shape, strict=True))
    lengths = (next(n for end, n in ends if end >= size) for size in accumulate(shape, mul))
    return Term.of(operand.reshape(*(min(a, b) for a, b in zip(shape, lengths, strict=True))))


def _is_expression(step: Step) -> bool:
    if isinstance(step, Dequantize):
        return step.input.dtype.itemsize < 4 and step.bias is None
    if isinstance(step, Quantize):
        return step.output.dtype.itemsize < 4 and not step.ties_away
    return isinstance(step, Elementwise | Pointwise)


def _as_expression(step: Step) -> Elementwise:
    def by_channel(values: Array) -> Term:
        return Term.of(values[:, None])

    match step:
        case Elementwise():
            return step
        case Pointwise():
            term = _pointwise(step)
        case Dequantize():
            parameters = map(by_channel, (step.scale, step.input_zero_point))
            term = functions.dequantize(Term.of(step.input), *parameters)
        case Quantize():
            x, levels = Term.of(step.input), step.levels
            x = require(x, equal(x, x), step.label, NOT_FINITE) if step.label else x
            parameters = map(by_channel, (step.scale, levels.zero_point, levels.low, levels.high))
            term = functions.quantize(x, *parameters)
    expression = Listing(term).step(step.output)
    assert expression
    return expression


def _pointwise(step: Pointwise) -> Term:
    start = Term.of(step.input)
    x = start * Term.of(step.scale) if step.scale else start
    for addend in filter(None, (step.addend, step.bias)):
        x = x + Term.of(addend)
    if (step.low, step.high) != (-math.inf, math.inf):
        x = clamp(x, step.low, step.high)
    if step.curve == Curve.LEAKY_RELU:
        x = x * where(x < 0, float(step.slope), 1.0)
    elif step.curve != Curve.IDENTITY:
        x = apply(Op[step.curve.name], x)
    x = x * Term.of(step.gate) if step.gate else x
    return x * 1 if x is start else x  # even then, NaN becomes the one NaN


def _as_table(step: Step, writers: dict[object, Step]) -> Lookup | None:
    """From 8 bits to 8 bits, all that depends on one tensor has 256 answers."""
    if not isinstance(step, Elementwise) or step.output.dtype.itemsize > 1 or not step.inputs:
        return None
    if any(one.dtype.itemsize > 1 or one.size != step.output.size for one in step.inputs):
        return None
    origins = [_origin(buffer, writers) for buffer in step.inputs]
    source = origins[0][0]
    if any(other.memory is not source.memory for other, _ in origins):
        return None
    columns = [Term.of(Constant.of(values)) for _, values in origins]
    try:
        table = on_host(disassemble(step, columns), step.output.dtype)
    except BadValueError:
        return None
    return Lookup(input=source, table=table, output=replace(step.output, shape=source.shape))


def _origin(buffer: Buffer, writers: dict[object, Step]) -> tuple[Buffer, Array]:
    """What the buffer is a table of, or else itself, and its value for each bit pattern of that."""
    values = np.arange(256).astype(buffer.dtype)
    for _ in range(_MOST_TABLES):
        if isinstance(writer := writers.get(buffer.memory), Lookup):
            buffer, values = writer.input, values[writer.table.view(np.uint8)]
    return buffer, values
