"""Validates a request's form by lowering it to a plan."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from gemmserve.engine.compile.builder import Builder, Resolver, Value
from gemmserve.engine.compile.form import Form, Input, Place, Source, Varying, Zeros
from gemmserve.engine.settings import EngineSettings
from gemmserve.engine.store.record import Record
from gemmserve.engine.tensors.arrays import check_whole_numbers_survive
from gemmserve.engine.tensors.dtypes import BOOL, convert
from gemmserve.engine.tensors.operands import Untyped
from gemmserve.engine.tensors.tensor import Tensor, TensorInfo, along_axis, tensor_of
from gemmserve.kernels.buffers import FLOAT32, Array, Constant
from gemmserve.kernels.cpu import default_float_mode
from gemmserve.kernels.program import Program
from gemmserve.kernels.steps import leaves

_BYTES_PER_PLAN, _BYTES_PER_TENSOR, _BYTES_PER_STEP = 4096, 1536, 4096  # of Python objects
_COPIES_IN_KEYS = 4  # of each list of scales, with the list itself
_BYTES_PER_LETTER = 16  # of its options and references, which may be padded to any length
_serials = itertools.count()

Resolved = dict[tuple[str, str], tuple[Record, str | None]]


@dataclass(frozen=True, eq=False)
class Plan:
    """A valid form with the stored contents that it names, lowered to a program.

    The program may be shaped for a capacity, and shared with the plans of other sizes. All else
    describes this form's own size.
    """

    form: Form
    program: Program
    results: dict[str, TensorInfo]
    device: str
    resolved: Resolved
    row_fields: tuple[str, ...]
    varying: tuple[Varying, ...]
    operations: int
    scratch_bytes: int
    writers: Mapping[object, str]
    masks: frozenset[str]  # inputs that may hold only 0 and 1
    untyped: frozenset[str]  # inputs of bare integers that are float32 for want of another type
    serial: int = field(default_factory=lambda: next(_serials))  # its program's key in the pools

    @cached_property
    def records(self) -> tuple[Record, ...]:
        return tuple({record: None for record, _ in self.resolved.values()})

    @property
    def is_current(self) -> bool:
        return all(record.current for record in self.records)

    @cached_property
    def digests(self) -> dict[str, str]:
        """Of the stored contents that it runs, by name. A model comes first."""
        by_kind = sorted(self.resolved.items(), key=lambda item: item[0][0] != "models")
        return {record.name: record.digest for _, (record, _) in by_kind}

    @cached_property
    def inputs(self) -> list[TensorInfo]:
        """The type and shape in which the program reads each of the request's inputs."""
        sources = [source for source in self.form.sources.values() if isinstance(source, Input)]
        pairs = zip(sources, self.program.inputs, strict=True)
        return [TensorInfo(source.info.shape, buffer.dtype) for source, buffer in pairs]

    @cached_property
    def places(self) -> list[Place]:
        """Where each of the program's inputs stands in the request."""
        return [place for place, source in self.form.sources.items() if isinstance(source, Input)]

    @cached_property
    def row_inputs(self) -> list[int]:
        return [index for index, place in enumerate(self.places) if place.field in self.row_fields]

    @cached_property
    def row_axis(self) -> Varying:
        return _row_axis(self.form, self.row_fields)

    @cached_property
    def rows(self) -> int:
        return self.inputs[self.row_inputs[0]].shape[0] if self.row_inputs else 1

    @cached_property
    def family(self) -> Hashable:
        """Equal for plans that differ only in their rows."""
        return self.form.resized([self.row_axis], [1]).key(), self.records

    @cached_property
    def fill(self) -> float:
        """The share of its program's work that this size needs."""
        return self.operations / self.program.operations

    @cached_property
    def result_bytes(self) -> int:
        return sum(info.nbytes for info in self.results.values())

    @cached_property
    def io_bytes(self) -> int:
        return self.result_bytes + sum(self.inputs[i].nbytes for i in self.row_inputs)

    @cached_property
    def nbytes(self) -> int:
        """About the memory that it holds."""
        steps = self.program.steps
        arrays = {id(array): array.nbytes for array in leaves(steps, np.ndarray)}
        # Twice, for the copies in small constants.
        return self.form_bytes + 2 * sum(arrays.values()) + _BYTES_PER_STEP * len(steps)

    @property
    def form_bytes(self) -> int:
        """The same without its program."""
        described = [s.info for s in self.form.sources.values() if not isinstance(s, str)]
        infos = (*described, *self.results.values())
        lists = leaves(tuple((info.scale, info.zero_point) for info in infos), np.ndarray)
        return (
            _BYTES_PER_PLAN
            + _BYTES_PER_TENSOR * len(infos)
            + _COPIES_IN_KEYS * sum(array.nbytes for array in lists)
            + _BYTES_PER_LETTER * len(str([self.form.options, *self.resolved]))
        )

    def feed(self, arrays: Sequence[Array | None]) -> list[Array]:
        """The request's data in the types that the program reads."""
        inputs = []
        for array, buffer, place in zip(arrays, self.program.inputs, self.places, strict=True):
            if array is not None:
                name = str(place)
                if name in self.untyped:
                    check_whole_numbers_survive(array, name)
                checked = convert(array, BOOL, name) if name in self.masks else array
                inputs.append(convert(checked, buffer.dtype, name))
        return inputs

    def tensors(self, outputs: Sequence[Array]) -> dict[str, Tensor]:
        """The program's outputs as results. Devices hold int64 as int32, and bool as uint8."""
        return {
            name: tensor_of(data.astype(info.dtype, copy=False), info)
            for (name, info), data in zip(self.results.items(), outputs, strict=True)
        }


def lower(form: Form, limits: EngineSettings, resolve: Resolver) -> Plan:
    """Raises what is wrong with the form. `resolve` is asked once for each name."""
    with default_float_mode():  # a caller's flush-to-zero mode must not change derived scales
        return _lower(form, limits, resolve)


def _lower(form: Form, limits: EngineSettings, resolve: Resolver) -> Plan:
    resolved: Resolved = {}

    def resolve_once(kind: str, reference: str, field: str) -> tuple[Record, str | None]:
        if (kind, reference) not in resolved:
            resolved[kind, reference] = resolve(kind, reference, field)
        return resolved[kind, reference]

    builder = Builder(limits, resolve_once)
    fields = dict(form.options)
    memory: dict[Place, object] = {}
    for place, source in form.sources.items():
        value = _bind(builder, source, str(place))
        memory[place] = value.buffer.memory
        if place.within is None:
            fields[place.field] = value
        elif isinstance(place.within, int):
            fields.setdefault(place.field, []).append(value)
        else:
            fields.setdefault(place.field, {})[place.within] = value
    request = form.operator.parse(form.operator.complete(fields, builder))
    lowered = request.lower(builder)
    program = builder.finish(lowered.results)
    rows = _row_axis(form, lowered.row_fields)
    row_fields = lowered.row_fields if form.counts([rows]) else ()
    varying = [
        Varying(tuple(place for place in memory if memory[place] in memories), least_capacity)
        for memories, least_capacity in builder.varying
    ] or [rows] * bool(row_fields)
    return Plan(
        form=form,
        program=program,
        results={name: value.info for name, value in lowered.results.items()},
        device=request.device,
        resolved=resolved,
        row_fields=row_fields,
        varying=tuple(varying) if form.counts(varying) else (),
        operations=program.operations,
        scratch_bytes=builder.scratch_bytes,
        writers=lowered.writers or {},
        masks=lowered.masks,
        untyped=_left_untyped(form, builder.typed),
    )


def _left_untyped(form: Form, typed: set[str]) -> frozenset[str]:
    """Constants are checked here, and inputs as their data comes."""
    inputs = set()
    for place, source in form.sources.items():
        if isinstance(source, Untyped) and str(place) not in typed:
            check_whole_numbers_survive(source.data, str(place))
        elif isinstance(source, Input) and source.untyped:
            inputs.add(str(place))
    return frozenset(inputs - typed)


def lower_like(plan: Plan, form: Form, limits: EngineSettings) -> Plan:
    """Lowers another size of a plan's form, with the very same stored contents."""
    return lower(form, limits, lambda kind, reference, _: plan.resolved[kind, reference])


def _bind(builder: Builder, source: Source, field: str) -> Value:
    if isinstance(source, str):
        return builder.stored(source, field)
    if isinstance(source, Input):
        return builder.input(source.info, field, source.untyped)
    if isinstance(source, Zeros):
        info = source.info
        zero = Constant.of(along_axis(info, info.zero_point).astype(info.dtype))
        return Value(builder.broadcast(zero, info.shape), info, is_zero=True)
    if isinstance(source, Untyped):
        floats = Constant.of(convert(source.data, FLOAT32, field).copy())
        return Value(floats, source.info, untyped=True, literal=source.data)
    assert isinstance(source, Tensor)
    return Value(Constant.of(source.data.copy()), source.info)


def _row_axis(form: Form, fields: tuple[str, ...]) -> Varying:
    return Varying(tuple(place for place in form.sources if place.field in fields))
