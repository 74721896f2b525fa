"""What every operator is: a typed record of a request's fields, which can lower itself to steps.

Its route, its schema, `/validate`, every encoding and its Python methods follow from that one
definition.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from enum import Enum
from functools import cache
from typing import Annotated, Any, ClassVar, Self, get_args, get_origin

import numpy as np
from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    InstanceOf,
    ValidationError,
    ValidationInfo,
    WithJsonSchema,
    model_validator,
)

from gemmserve.engine.compile.builder import Builder, Value
from gemmserve.engine.errors import GemmserveError, invalid, nested, unknown_field
from gemmserve.engine.tensors.operands import lower_keys
from gemmserve.engine.tensors.tensor import TensorInfo

TENSOR_SCHEMA = {"x-tensor": True}  # the service describes the forms that a tensor can take


@dataclass(frozen=True)
class Accepts:
    """Marks a field that is parsed from other types, and names those for Python's signatures."""

    annotation: str


# A field that takes a tensor. By the time that pydantic sees it, the data has been set aside.
Operand = Annotated[InstanceOf[Value], WithJsonSchema(TENSOR_SCHEMA), Accepts("TensorLike")]


def cased(change: Callable[[str], str]) -> BeforeValidator:
    """Lets a word be typed in any letter case."""
    return BeforeValidator(lambda word: change(word.strip()) if isinstance(word, str) else word)


class Options(BaseModel):
    """Strict fields: no unknown names, no strings or booleans for numbers, and no NaN."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, strict=True, allow_inf_nan=False, defer_build=True
    )

    @model_validator(mode="before")
    @classmethod
    def _known_names(cls, fields: Any, info: ValidationInfo) -> Any:
        if not isinstance(fields, dict):
            return fields
        try:
            fields = lower_keys(fields)
            for name in fields:
                if name not in cls.model_fields:
                    raise unknown_field(name, cls.model_fields)
        except GemmserveError as error:
            raise nested(info.field_name, error) if info.field_name else error from None
        return fields

    @classmethod
    def parse(cls, fields: dict[str, Any]) -> Self:
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            raise explain(error) from None


class Arity(Enum):
    """How many tensors a field takes."""

    ONE = 1
    LIST = 2
    NAMED = 3


@dataclass(frozen=True)
class Lowered:
    results: dict[str, Value]
    # Fields whose tensors share their first axis with every result, and whose rows along it do
    # not affect each other. Such requests can be joined into batches and cut into slices.
    row_fields: tuple[str, ...] = ()
    writers: Mapping[object, str] | None = None  # by Buffer.memory: the model's node that wrote it
    masks: frozenset[str] = frozenset()  # inputs, such as `inputs.x`, that hold only 0 and 1


class Operator(Options):
    name: ClassVar[str]
    positional: ClassVar[tuple[str, ...]]  # the fields that its Python method takes in order
    # Whether that method returns a dict of results, or the name of the field that makes it do so.
    returns_dict: ClassVar[bool | str] = False
    examples: ClassVar[dict[str, dict[str, Any]]] = {}
    # Tensor fields that may come without data, and then hold real zeros.
    zero_by_default: ClassVar[frozenset[str]] = frozenset()

    device: Annotated[str, cased(str.lower)] = Field(
        "auto", description="`auto`, `cpu`, `opencl`, or an id from `GET /devices`."
    )

    def lower(self, builder: Builder) -> Lowered:
        """Checks the fields against each other, and emits the steps. It sees no tensor's data."""
        raise NotImplementedError

    @classmethod
    def complete(cls, fields: dict[str, Any], builder: Builder) -> dict[str, Any]:
        """A chance to add fields from the store, before they are checked."""
        return fields


@cache
def tensor_fields(operator: type[Operator]) -> dict[str, Arity]:
    containers: dict[object, Arity] = {list: Arity.LIST, dict: Arity.NAMED}
    return {
        name: containers.get(get_origin(field.annotation), Arity.ONE)
        for name, field in operator.model_fields.items()
        if Value in _mentioned(field.annotation)
    }


def _mentioned(annotation: object) -> Iterator[object]:
    yield annotation
    for argument in get_args(annotation):
        yield from _mentioned(argument)


def explain(error: ValidationError) -> GemmserveError:
    """The first of pydantic's complaints, without the input that it would echo."""
    first = error.errors(include_input=False, include_url=False)[0]
    field = ".".join(str(part) for part in first["loc"])
    if first["type"] == "missing":
        return invalid(field, "is missing", "missing_field")
    if first["type"] == "is_instance_of":
        return invalid(field, "must be a tensor with data", "missing_field")
    if first["type"] == "model_type":
        return invalid(field, "must be an object")
    if first["type"] == "bool_type":
        return invalid(field, "must be true or false")
    complaint = first["msg"].removeprefix("Value error, ").replace("Input should", "must")
    return invalid(field, complaint[0].lower() + complaint[1:])


def check_axis(axis: int, rank: int, field: str = "axis") -> int:
    """An axis counted from the front."""
    if not -rank <= axis < rank:
        raise invalid(field, f"is out of range for {rank} dimensions")
    return axis % rank


def conform(value: Value, expected: TensorInfo, field: str) -> Value:
    """Raw integers take the model's quantization. Any other must be the same."""
    info = value.info
    if info.dtype != expected.dtype or expected.axis is not None or expected.scale is None:
        return value
    stated = info.scale is not None or np.any(info.zero_point)
    if info.scale is not None and not np.allclose(info.scale, expected.scale, rtol=1e-5, atol=0):
        raise invalid(f"{field}.scale", f"must be {expected.scale!s}, as the model expects")
    if stated and np.any(info.zero_point != expected.zero_point):
        raise invalid(f"{field}.zero_point", f"must be {expected.zero_point}, as the model expects")
    return Value(
        value.buffer, TensorInfo(info.shape, info.dtype, expected.scale, expected.zero_point)
    )
