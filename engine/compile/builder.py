"""Collects the steps of a program while an operator checks its operands and lowers itself."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NoReturn

import numpy as np
from numpy.lib.stride_tricks import as_strided

from gemmserve.engine.compile.assembly import Listing, on_host
from gemmserve.engine.compile.fusion import fuse
from gemmserve.engine.compile.terms import Term
from gemmserve.engine.errors import GemmserveError, invalid, too_large
from gemmserve.engine.settings import EngineSettings
from gemmserve.engine.store.record import Member, Record, select
from gemmserve.engine.tensors.dtypes import convert
from gemmserve.engine.tensors.tensor import Tensor, TensorInfo, reshaped, transposed
from gemmserve.kernels.buffers import Array, Buffer, Constant, DType, Shape
from gemmserve.kernels.program import Program, plan_arena
from gemmserve.kernels.steps import Concat, Copy, Step

# From a kind of record, a reference and the field that holds it, to a record and a member's key.
Resolver = Callable[[str, str, str], tuple[Record, str | None]]

_BYTES_PER_ENTRY = 128  # to derive and hold one channel's multiplier, zero points and bounds


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor of a program that is being built: where it will be, and what it means."""

    buffer: Buffer
    info: TensorInfo
    untyped: bool = False  # bare integers in a request; see Builder.as_type
    literal: Array | None = None  # those numbers as they were typed, if they are a constant
    is_zero: bool = False  # described without data, where that stands for real zeros
    is_stored: bool = False  # it was named, not sent

    @classmethod
    def constant(cls, tensor: Tensor) -> Value:
        return cls(Constant.of(tensor.data), tensor.info)

    @classmethod
    def stored(cls, member: Member) -> Value:
        info = member.info
        return cls(
            Constant(info.dtype, info.shape, member.digest, member.load), info, is_stored=True
        )

    @property
    def shape(self) -> Shape:
        return self.info.shape

    @property
    def dtype(self) -> DType:
        return self.info.dtype

    @property
    def rank(self) -> int:
        return len(self.info.shape)

    def reshape(self, shape: Sequence[int], axis: int | None = None) -> Value:
        """The same bytes and quantization. Lists of scales then lie along `axis`."""
        return Value(self.buffer.reshape(*shape), reshaped(self.info, shape, axis))


def _no_store(kind: str, reference: str, field: str) -> NoReturn:
    raise AssertionError("a model names nothing that is stored")


class Builder:
    """Moving constants about costs no step: it is done when their weights are prepared."""

    def __init__(self, limits: EngineSettings, resolve: Resolver = _no_store) -> None:
        self.limits = limits
        self.resolve = resolve
        self.inputs: list[Buffer] = []
        self.steps: list[Step] = []
        self.varying: list[tuple[set[object], int]] = []  # what `vary` was told
        self.typed: set[str] = set()  # fields whose bare integers were given a type
        self.scratch_bytes = 0  # of the finished program
        self._scales = 0

    def input(self, info: TensorInfo, field: str, untyped: bool = False) -> Value:
        self.inputs.append(self.allocate(info.dtype, info.shape, field))
        return Value(self.inputs[-1], info, untyped)

    def vary(self, *inputs: Value, least_capacity: int = 4) -> None:
        """Declares that the first axes of these inputs are one count, which may be any number.

        The operator must lower alike for every count, so that one program can serve all of them
        up to its capacity. `Lowered.row_fields` says as much of an operator that declares nothing.
        """
        assert least_capacity > 1
        self.varying.append(({value.buffer.memory for value in inputs}, least_capacity))

    def stored(self, reference: str, field: str) -> Value:
        record, key = self.resolve("weights", reference, field)
        member = select(record, key, field)
        if not isinstance(member, Member):
            example = f"{record.name}/{next(iter(member))}"
            raise invalid(field, f"names a group; name one of its tensors, such as {example}")
        check_size(member.info.shape, field)
        return Value.stored(member)

    def as_type(self, value: Value, dtype: DType, field: str) -> Value:
        """Has bare integers read as `dtype`. Any other value is returned as it is."""
        if not value.untyped:
            return value
        self.typed.add(field)
        if value.literal is not None:
            return Value.constant(Tensor(convert(value.literal, dtype, field)))
        buffer = replace(value.buffer, dtype=dtype)
        self.inputs[self.inputs.index(value.buffer)] = buffer
        return Value(buffer, TensorInfo(value.shape, dtype))

    def allocate(self, dtype: DType, shape: Sequence[int], field: str | None = None) -> Buffer:
        check_size(shape, field)
        return Buffer(dtype, tuple(shape))

    def reserve(self, subject: str, nbytes: int, field: str | None = None) -> None:
        """Refuses working memory that is not a buffer, before anything allocates it."""
        if nbytes > self.limits.max_scratch_size:
            raise too_large(
                subject, nbytes, self.limits.max_scratch_size, "max_scratch_size", field
            )

    def reserve_scales(self, entries: int) -> None:
        """Called before a list of scales is made, since a request's shapes alone set its length."""
        self._scales += entries
        self.reserve("a scale for every channel", self._scales * _BYTES_PER_ENTRY)

    def emit(self, step: Step) -> Buffer:
        self.steps.append(step)
        return step.output

    def compute(self, term: Term, dtype: DType, shape: Sequence[int] | None = None) -> Buffer:
        """The term's values, which fit the type. By default they have its operands' shape."""
        listing = Listing(term)
        output = self.allocate(dtype, listing.shape if shape is None else shape)
        step = listing.step(output)
        assert step, "the term is too much for one step"
        constants = [buffer for buffer in step.inputs if isinstance(buffer, Constant)]
        if len(constants) < len(step.inputs) or listing.failures:
            self.emit(step)
            return output
        self.reserve("a computed operand", output.nbytes)
        operands = tuple((constant.key, constant.shape) for constant in constants)
        key = step.code.tobytes(), step.constants.tobytes(), operands, step.output.shape, dtype.char
        return Constant(
            dtype, output.shape, key, lambda: np.broadcast_to(on_host(term, dtype), output.shape)
        )

    def transpose(self, value: Value, order: Sequence[int]) -> Value:
        info, strides = transposed(value.info, order), _strides(value.shape)
        return Value(self.strided(value.buffer, info.shape, [strides[i] for i in order]), info)

    def broadcast(self, buffer: Buffer, shape: Sequence[int]) -> Buffer:
        padded = (1,) * (len(shape) - len(buffer.shape)) + buffer.shape
        strides = [0 if n == 1 else s for n, s in zip(padded, _strides(padded), strict=True)]
        return self.strided(buffer, shape, strides)

    def cut(self, buffer: Buffer, axis: int, span: range) -> Buffer:
        """Keeps the indices of a rising span along one axis."""
        shape, strides = list(buffer.shape), _strides(buffer.shape)
        start = span.start * strides[axis]
        shape[axis], strides[axis] = len(span), strides[axis] * span.step
        return self.strided(buffer, shape, strides, start)

    def strided(
        self, source: Buffer, shape: Sequence[int], strides: Sequence[int], start: int = 0
    ) -> Buffer:
        """`result[i, j, …] = source.flat[start + i·strides[0] + j·strides[1] + …]`."""
        output = self.allocate(source.dtype, shape)
        lengths, steps = _merge_axes(shape, strides)
        if steps == (1,) and lengths == (source.size,):
            return source.reshape(*shape)
        if not isinstance(source, Constant):
            self.emit(
                Copy(input=source, strides=steps, start=start, output=output.reshape(*lengths))
            )
            return output
        if output.size > source.size:
            self.reserve("a broadcast operand", output.nbytes)
        byte_steps = [step * source.dtype.itemsize for step in steps]
        return Constant(
            source.dtype,
            output.shape,
            (source.key, start, lengths, steps),
            lambda: as_strided(source.load().ravel()[start:], lengths, byte_steps),
        )

    def concat(self, parts: Sequence[Buffer], axis: int) -> Buffer:
        """Joins buffers of one type, whose shapes differ at most along `axis`."""
        if len(parts) == 1:
            return parts[0]
        shape = list(parts[0].shape)
        shape[axis] = sum(part.shape[axis] for part in parts)
        output, rows = self.allocate(parts[0].dtype, shape), math.prod(shape[:axis])
        flat = tuple(part.reshape(rows, -1) for part in parts)
        constants = [part for part in flat if isinstance(part, Constant)]
        if len(constants) < len(parts):
            tables = (None,) * len(parts)
            self.emit(Concat(inputs=flat, tables=tables, output=output.reshape(rows, -1)))
            return output
        self.reserve("the joined operands", output.nbytes)
        return Constant(
            output.dtype,
            output.shape,
            (rows, *(part.key for part in constants)),
            lambda: np.concatenate([part.load() for part in constants], axis=1),
        )

    def filled(self, dtype: DType, shape: Sequence[int], value: float) -> Buffer:
        element: Array = np.full(1, value, dtype)
        return self.strided(Constant.of(element), shape, [0] * len(shape))

    def finish(self, results: Mapping[str, Value]) -> Program:
        """The program that computes `results`, if it is within the limits."""
        unclaimed = {buffer.memory for step in self.steps for buffer in step.writes}
        outputs = []
        for value in results.values():
            buffer = value.buffer
            if buffer.memory not in unclaimed:  # an input, a constant, or another result
                copy = Buffer(buffer.dtype, (buffer.size,))
                self.emit(Copy(input=buffer, strides=(1,), output=copy))
                buffer = copy
            unclaimed.discard(buffer.memory)
            outputs.append(buffer.reshape(*value.shape))
        program = Program(tuple(self.inputs), tuple(outputs), fuse(self.steps, outputs))
        check_limits(self.limits, sum(buffer.nbytes for buffer in outputs), program.operations)
        self.scratch_bytes = plan_arena(program).nbytes
        self.reserve("the request's scratch memory", self.scratch_bytes)
        return program


def check_limits(limits: EngineSettings, result_bytes: int, operations: int) -> None:
    if result_bytes > limits.max_output_size:
        raise too_large("the result", result_bytes, limits.max_output_size, "max_output_size")
    if operations > limits.max_operations:
        raise GemmserveError(
            f"the request takes {operations:.3g} operations, over the limit of "
            f"{limits.max_operations:.3g}; send less at once, or raise --max-operations",
            "too_large",
        )


def check_size(shape: Sequence[int], field: str | None = None) -> None:
    if (size := math.prod(shape)) >= 2**31:
        raise GemmserveError(
            f"{field or 'a result'} would have {size:.3g} elements, but a tensor holds under 2^31; "
            "send less at once",
            "too_large",
            field,
        )


def _strides(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def _merge_axes(shape: Sequence[int], strides: Sequence[int]) -> tuple[Shape, tuple[int, ...]]:
    lengths: list[int] = []
    steps: list[int] = []
    for length, stride in zip(shape, strides, strict=True):
        if length == 1:
            continue
        if steps and steps[-1] == length * stride:
            lengths[-1] *= length
            steps[-1] = stride
        else:
            lengths.append(length)
            steps.append(stride)
    return tuple(lengths or [1]), tuple(steps or [1])
