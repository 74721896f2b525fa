"""Splits a request into its form, which decides the plan, and the data that the plan runs on."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any, NamedTuple

import numpy as np

from gemmserve.engine.compile.operator import Arity, Operator, tensor_fields
from gemmserve.engine.errors import invalid, shorten
from gemmserve.engine.tensors.arrays import as_array, is_quantized
from gemmserve.engine.tensors.operands import Untyped, lower_keys, read_operand
from gemmserve.engine.tensors.tensor import Tensor, TensorInfo, identity, reshaped
from gemmserve.kernels.buffers import Array

MAX_TENSORS = 1024
MAX_NESTING = 16


class Purpose(Enum):
    RUN = 1  # every tensor brings its data
    VALIDATE = 2  # data is optional
    CONFIGURE = 3  # descriptions become inputs, and tensors with data become constants


class Place(NamedTuple):
    """Where a tensor stands in a request: a field, and an index or a name within it."""

    field: str
    within: int | str | None = None

    def __str__(self) -> str:
        return self.field if self.within is None else f"{self.field}.{self.within}"


class Input(NamedTuple):
    """A tensor whose data arrives with each run."""

    info: TensorInfo
    untyped: bool = False


class Zeros(NamedTuple):
    info: TensorInfo


class Varying(NamedTuple):
    """Inputs whose first axes are one count, such as of rows or tokens, that may be any number."""

    places: tuple[Place, ...]
    least_capacity: int = 1


Source = Input | Zeros | str | Tensor | Untyped


@dataclass(frozen=True)
class Form:
    operator: type[Operator]
    options: dict[str, Any]
    sources: dict[Place, Source]

    def key(self) -> Hashable:
        sources = tuple(
            (place, source if isinstance(source, str) else _source_key(source))
            for place, source in self.sources.items()
        )
        return self.operator, sources, _freeze(self.options)

    def outline(self) -> Hashable:
        """Equal for forms that differ only in the lengths of their inputs' first axes."""
        places = tuple(place for place in self.sources if self._resizable(place))
        return self.resized([Varying(places)], [1]).key()

    def counts(self, varying: Sequence[Varying]) -> tuple[int, ...] | None:
        """The length that each group of inputs has in common. None if one has no such length."""
        counts = []
        for group in varying:
            sources = [self._resizable(place) for place in group.places]
            count, *others = {source.info.shape[0] if source else 0 for source in sources} or {0}
            if others or not count:
                return None
            counts.append(count)
        return tuple(counts) or None

    def resized(self, varying: Sequence[Varying], counts: Sequence[int]) -> Form:
        """The same request with other counts."""
        sources = dict(self.sources)
        for group, count in zip(varying, counts, strict=True):
            for place in group.places:
                source = self._resizable(place)
                assert source, place
                info = reshaped(source.info, (count, *source.info.shape[1:]), source.info.axis)
                sources[place] = source._replace(info=info)
        return replace(self, sources=sources)

    def _resizable(self, place: Place) -> Input | None:
        """Rows can come and go only if they arrive with the request and share one quantization."""
        source = self.sources.get(place)
        if isinstance(source, Input) and source.info.shape and source.info.axis != 0:
            return source
        return None


def split(
    operator: type[Operator], fields: Mapping[str, Any], purpose: Purpose = Purpose.RUN
) -> tuple[Form, list[Array | None]]:
    """The form, and the data of each of its inputs in order."""
    arities, options = tensor_fields(operator), {}
    sources: dict[Place, Source] = {}
    arrays: list[Array | None] = []
    for field, value in sorted(lower_keys(fields).items()):
        if field not in arities or (field in operator.zero_by_default and _is_shapeless(value)):
            options[field] = _plain(value, field)
            continue
        for place, item in places(field, arities[field], value):
            operand = read_operand(item, str(place))
            if isinstance(operand, str):
                sources[place] = operand
            elif not isinstance(operand, TensorInfo):
                if purpose == Purpose.CONFIGURE:
                    sources[place] = operand
                else:
                    sources[place] = Input(operand.info, isinstance(operand, Untyped))
                    arrays.append(operand.data)
            elif purpose != Purpose.RUN:
                sources[place] = Input(operand)
                arrays.append(None)
            elif field in operator.zero_by_default:
                sources[place] = Zeros(operand)
            else:
                raise invalid(f"{place}.data", "is missing", "missing_field")
    return Form(operator, options, sources), arrays


def places(field: str, arity: Arity, value: Any) -> Iterator[tuple[Place, Any]]:
    """Each tensor that a field holds."""
    if arity == Arity.ONE:
        yield Place(field), value
        return
    if arity == Arity.LIST and not isinstance(value, list | tuple):
        raise invalid(field, "must be a list of tensors")
    if arity == Arity.NAMED and not isinstance(value, Mapping):
        raise invalid(field, 'must be an object of tensors by name, such as {"x": tensor}')
    check_count(field, len(value))
    if isinstance(value, Mapping):
        yield from ((Place(field, str(name)), value[name]) for name in sorted(value, key=str))
    else:
        yield from ((Place(field, index), item) for index, item in enumerate(value))


def check_count(field: str, count: int) -> None:
    if not 0 < count <= MAX_TENSORS:
        raise invalid(field, f"must hold from 1 to {MAX_TENSORS} tensors")


def _is_shapeless(value: object) -> bool:
    """Whether this states a quantization and nothing more."""
    return isinstance(value, Mapping) and not {"data", "shape"} & lower_keys(value).keys()


def _plain(value: Any, field: str, depth: int = 0) -> Any:
    """An option in the types that JSON would give it. Long arrays, of scales, stay arrays."""
    if depth > MAX_NESTING:
        raise invalid(field, "is nested too deeply")
    if isinstance(value, np.ndarray) and value.size > 8:
        return np.array(value)
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if hasattr(type(value), "__array__") and not is_quantized(value):
        # Such as PyTorch's. `_freeze` would know it only by its rounded text.
        return _plain(as_array(value, field), field, depth)
    if isinstance(value, list | tuple):
        return [_plain(item, field, depth + 1) for item in value]
    if isinstance(value, Mapping):
        return {shorten(str(key)): _plain(item, field, depth + 1) for key, item in value.items()}
    return value


def _freeze(value: Any) -> Hashable:
    if isinstance(value, dict):
        return dict, tuple((key, _freeze(item)) for key, item in value.items())
    if isinstance(value, list):
        return tuple(_freeze(item) for item in value)
    if isinstance(value, np.ndarray):
        return value.dtype.str, value.shape, value.tobytes()
    # With its type, since True, 1 and 1.0 are equal but not equally valid. And -0.0 is not 0.0.
    return type(value).__name__, value if isinstance(value, str | TensorInfo) else repr(value)


def _source_key(source: Source) -> Hashable:
    assert isinstance(source, Input | Zeros), "forms with constants are not cached"
    return identity(source.info), source.untyped if isinstance(source, Input) else None
