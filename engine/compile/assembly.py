"""From a `Term` to the instructions and registers of an `Elementwise` step, and back."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

import numpy as np

from gemmserve.engine.compile.terms import Term, to_bits
from gemmserve.kernels.buffers import FLOAT32, INT32, Array, Buffer, Constant, DType, Shape
from gemmserve.kernels.program import Program
from gemmserve.kernels.reference import evaluate
from gemmserve.kernels.tensor_steps import (
    MOST_INPUTS,
    MOST_INSTRUCTIONS,
    MOST_REGISTERS,
    Elementwise,
    Op,
)

# A value is an input, the bytes of a number, or the index of the instruction that makes it.
_Value = Buffer | bytes | int
_Instruction = tuple[Op, tuple[_Value, ...]]


class Listing:
    """A term as a list of instructions, none of them twice."""

    def __init__(self, term: Term) -> None:
        self.failures: set[tuple[str, str]] = set()
        self._is_float = term.is_float
        self._inputs: dict[tuple[object, Shape], Buffer] = {}
        self._instructions: dict[_Instruction, int] = {}
        self._values: dict[Term, _Value] = {}
        self._visit(term if isinstance(term.source, Op) else to_bits(term) | 0)

    @property
    def inputs(self) -> list[Buffer]:
        return list(self._inputs.values())

    @property
    def shape(self) -> Shape:
        return np.broadcast_shapes(*(buffer.shape for buffer in self.inputs))

    def step(self, output: Buffer) -> Elementwise | None:
        """The step that writes it, broadcast to the output's shape. None if it is too much."""
        assert self._is_float == (output.dtype == FLOAT32), "use to_float or to_int"
        inputs, (code, constants) = self.inputs, self._code()
        if len(inputs) > MOST_INPUTS or len(code) > MOST_INSTRUCTIONS or len(self.failures) > 1:
            return None
        if code[:, 1].max() >= MOST_REGISTERS:
            return None
        output, *inputs = _with_merged_axes([output, *inputs])
        label, complaint = next(iter(self.failures), ("", ""))
        return Elementwise(
            inputs=tuple(inputs),
            code=code,
            constants=constants,
            label=label,
            complaint=complaint,
            output=output,
        )

    def _visit(self, term: Term) -> _Value:
        source = term.source
        if isinstance(source, Buffer):
            return self._inputs.setdefault((source.memory, source.shape), source)
        if isinstance(source, bytes):
            return source
        if term not in self._values:
            instruction = source, tuple(map(self._visit, term.operands))
            self._values[term] = self._instructions.setdefault(instruction, len(self._instructions))
            if term.failure:
                self.failures.add(term.failure)
        return self._values[term]

    def _code(self) -> tuple[Array, Array]:
        """Each result takes the lowest register whose value no later instruction reads."""
        last_uses = {
            value: at for (_, values), at in self._instructions.items() for value in values
        }
        numbers = [value for value in last_uses if isinstance(value, bytes)] or [bytes(4)]
        places: dict[_Value, int] = {buffer: index for index, buffer in enumerate(self.inputs)}
        places |= {number: ~index for index, number in enumerate(numbers)}
        first, busy_until, code = len(self._inputs), list[int](), []
        for (op, values), at in self._instructions.items():
            free = next((i for i, last in enumerate(busy_until) if last <= at), len(busy_until))
            busy_until[free : free + 1] = [last_uses.get(at, at)]
            places[at] = first + free
            operands = [places[value] for value in values]
            code.append([op, places[at], *operands, *operands[:1] * (3 - len(operands))])
        return np.array(code, INT32), np.frombuffer(b"".join(numbers), INT32)


def _with_merged_axes(buffers: Sequence[Buffer]) -> list[Buffer]:
    """Joins neighbouring axes along which the same buffers broadcast. The first is the output."""
    rank = max(len(buffer.shape) for buffer in buffers)
    shapes = ((1,) * (rank - len(buffer.shape)) + buffer.shape for buffer in buffers)
    axes = [lengths for lengths in zip(*shapes, strict=True) if lengths[0] > 1]
    runs = [list(run) for _, run in groupby(axes, lambda lengths: [n > 1 for n in lengths])]
    return [
        buffer.reshape(*([math.prod(lengths[i] for lengths in run) for run in runs] or [1]))
        for i, buffer in enumerate(buffers)
    ]


def disassemble(step: Elementwise, inputs: Sequence[Term]) -> Term:
    """What the step computes, of other terms in place of its inputs."""
    values = dict(enumerate(inputs))
    values |= {~index: Term(False, bits.tobytes()) for index, bits in enumerate(step.constants)}
    for op, target, *sources in step.code.tolist():
        failure = (step.label, step.complaint) if op == Op.REQUIRE else None
        values[target] = Term(False, Op(op), tuple(values[source] for source in sources), failure)
    return replace(values[step.code[-1, 1]], is_float=step.output.dtype == FLOAT32)


def on_host(term: Term, dtype: DType) -> Array:
    """A term of constants, with the bytes that a device would give. It may raise BadValueError."""
    listing = Listing(term)
    output = Buffer(dtype, listing.shape)
    step = listing.step(output)
    assert step and all(isinstance(buffer, Constant) for buffer in step.inputs)
    return evaluate(Program((), (output,), (step,)), [])(output)
