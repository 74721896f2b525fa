"""Validates a request's form by lowering it to a plan."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from gemmserve.engine.compile.builder import Builder, Resolver, Value
from gemmserve.engine.compile.form import Form, Input, Place, Source, Zeros
from gemmserve.engine.compile.operator import Lowered
from gemmserve.engine.settings import EngineSettings
from gemmserve.engine.store.record import Record
from gemmserve.engine.tensors.dtypes import convert
from gemmserve.engine.tensors.operands import Untyped
from gemmserve.engine.tensors.tensor import Tensor, TensorInfo, along_axis
from gemmserve.kernels.buffers import FLOAT32, Array, Constant
from gemmserve.kernels.program import Program
from gemmserve.kernels.steps import Product, leaves

_BYTES_PER_STEP = 4096  # of Python objects, roughly
_BYTES_PER_LETTER = 16  # of its options and references, which may be padded to any length
_serials = itertools.count()

Resolved = dict[tuple[str, str], tuple[Record, str | None]]


@dataclass(frozen=True, eq=False)
class Plan:
    """A valid form with the stored contents that it names, lowered to a program."""

    form: Form
    program: Program
    results: dict[str, TensorInfo]
    device: str
    resolved: Resolved
    row_fields: tuple[str, ...]
    scratch_bytes: int
    writers: Mapping[object, str]
    serial: int = field(default_factory=lambda: next(_serials))  # its key in the devices' pools

    @cached_property
    def records(self) -> tuple[Record, ...]:
        return tuple({record: None for record, _ in self.resolved.values()})

    @property
    def is_current(self) -> bool:
        return all(record.current for record in self.records)

    @cached_property
    def memo(self) -> dict[Hashable, object]:
        return {}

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
    def rows(self) -> int:
        return self.program.inputs[self.row_inputs[0]].shape[0] if self.row_inputs else 1

    @cached_property
    def family(self) -> Hashable:
        """Equal for plans that differ only in their rows."""
        return self.form.with_rows(self.row_fields, 1).key(), self.records

    @cached_property
    def has_float_sums(self) -> bool:
        steps = self.program.steps
        return any(isinstance(step, Product) and step.input.dtype == FLOAT32 for step in steps)

    @cached_property
    def result_bytes(self) -> int:
        return sum(info.nbytes for info in self.results.values())

    @cached_property
    def io_bytes(self) -> int:
        return self.result_bytes + sum(self.program.inputs[i].nbytes for i in self.row_inputs)

    @cached_property
    def nbytes(self) -> int:
        described = [s.info for s in self.form.sources.values() if not isinstance(s, str)]
        lists = [(info.scale, info.zero_point) for info in (*described, *self.results.values())]
        arrays = leaves((self.program.steps, *lists), np.ndarray)
        # Twice, for the copies in the key and in small constants.
        return (
            2 * sum(array.nbytes for array in arrays)
            + _BYTES_PER_STEP * (len(self.program.steps) + len(described))
            + _BYTES_PER_LETTER * len(str([self.form.options, *self.resolved]))
        )

    def feed(self, arrays: Sequence[Array | None]) -> list[Array]:
        """The request's data in the types that the program reads."""
        return [
            convert(array, buffer.dtype, str(place))
            for array, buffer, place in zip(arrays, self.program.inputs, self.places, strict=True)
            if array is not None
        ]


Planner = object


def lower(form: Form, limits: EngineSettings, resolve: Resolver) -> Plan:
    """Raises what is wrong with the form. `resolve` is asked once for each name."""
    resolved: Resolved = {}

    def resolve_once(kind: str, reference: str, field: str) -> tuple[Record, str | None]:
        if (kind, reference) not in resolved:
            resolved[kind, reference] = resolve(kind, reference, field)
        return resolved[kind, reference]

    builder = Builder(limits, resolve_once)
    fields = dict(form.options)
    for place, source in form.sources.items():
        value = _bind(builder, source, str(place))
        if place.within is None:
            fields[place.field] = value
        elif isinstance(place.within, int):
            fields.setdefault(place.field, []).append(value)
        else:
            fields.setdefault(place.field, {})[place.within] = value
    request = form.operator.parse(form.operator.complete(fields, builder))
    lowered = request.lower(builder)
    results = {name: value.info for name, value in lowered.results.items()}
    program = builder.finish(lowered.results)
    rows, scratch = _row_fields(form, lowered), builder.scratch_bytes
    writers = lowered.writers or {}
    return Plan(form, program, results, request.device, resolved, rows, scratch, writers)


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


def _row_fields(form: Form, lowered: Lowered) -> tuple[str, ...]:
    """Rows can be regrouped only if they arrive with the request and share one quantization."""
    sources = [s for place, s in form.sources.items() if place.field in lowered.row_fields]
    movable = all(isinstance(source, Input) and source.info.axis != 0 for source in sources)
    return lowered.row_fields if sources and movable else ()
