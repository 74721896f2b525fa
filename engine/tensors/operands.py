"""Reads whatever stands where a tensor is expected: a list, an array, an object or a name."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from numpy.typing import ArrayLike, DTypeLike

from gemmserve.engine.errors import GemmserveError, invalid, nested, unknown_field
from gemmserve.engine.tensors.arrays import as_array, check_whole_numbers_survive, is_literal
from gemmserve.engine.tensors.dtypes import convert, is_ready
from gemmserve.engine.tensors.tensor import Tensor, TensorInfo, parse_shape, quantized, tensor_of
from gemmserve.kernels.buffers import FLOAT32, Array

TENSOR_FIELDS = ("dtype", "shape", "data", "scale", "zero_point", "axis")

# An array, nested lists, a tensor object of the HTTP API, or the name of stored weights.
TensorLike = Tensor | ArrayLike | Mapping[str, Any] | str
# A tensor object without data, a description, or only a type.
QuantizationLike = Mapping[str, Any] | TensorInfo | DTypeLike


@dataclass(frozen=True)
class Untyped:
    """Bare numbers, all written as integers. They are float32, unless the field takes integers.

    A list with any other number in it, even 1.0, is a float32 tensor wherever it stands.
    """

    data: Array
    info: TensorInfo


def read_operand(value: object, field: str) -> Tensor | Untyped | TensorInfo | str:
    if isinstance(value, Tensor | TensorInfo | str):
        return value
    if is_ready(value):
        return tensor_of(value, TensorInfo(value.shape, value.dtype))
    if value is None or isinstance(value, bool):
        raise invalid(field, "must be a tensor: a nested list, an object or a stored name")
    try:
        operand = _read_object(lower_keys(value) if isinstance(value, Mapping) else {"data": value})
    except GemmserveError as error:
        raise nested(field, error) from None
    if isinstance(operand, Untyped) and operand.data.dtype.kind == "f":
        return tensor_of(convert(operand.data, FLOAT32, field), operand.info)
    return operand


def read_tensor(value: object, field: str) -> Tensor:
    """An operand that must bring its own data."""
    operand = read_operand(value, field)
    if isinstance(operand, Untyped):
        check_whole_numbers_survive(operand.data, field)
        return Tensor(convert(operand.data, FLOAT32, field))
    if not isinstance(operand, Tensor):
        hint = "; load a file first, as with numpy.load" if isinstance(operand, str) else ""
        raise invalid(field, f"must be a tensor with data{hint}")
    return operand


def read_data(value: object, info: TensorInfo, field: str) -> Array:
    """The data for an input that is known to be as `info` says. Its numbers keep their meaning."""
    if source := quantized(value):
        if source.shape == info.shape and source.info != info:
            raise invalid(field, "was configured with another type or quantization")
        value = source.data
    array = as_array(value, field)
    if array.shape != info.shape:
        complaint = f"has shape {list(array.shape)}, but was configured as {list(info.shape)}"
        raise invalid(field, complaint)
    if array.dtype.kind == "f" and info.dtype != FLOAT32:
        complaint = f"holds floats, but was configured as {info.dtype}"
        raise invalid(field, f"{complaint}; send integers, or quantize it with requantize")
    return convert(array, info.dtype, field)


def lower_keys(fields: Mapping[Any, Any]) -> dict[str, Any]:
    """Field names in any letter case; a null stands for a field left out."""
    lowered: dict[str, Any] = {}
    for key, value in fields.items():
        name = str(key).lower()
        if name in lowered:
            raise invalid(name, "is given twice")
        if value is not None:
            lowered[name] = value
    return lowered


def _read_object(fields: dict[str, Any]) -> Tensor | Untyped | TensorInfo:
    for name in fields:
        if name not in TENSOR_FIELDS:
            raise unknown_field(name, TENSOR_FIELDS)
    data, shape = fields.pop("data", None), fields.pop("shape", None)
    if data is None:
        if shape is None:
            raise invalid("data", "is missing", "missing_field")
        return TensorInfo(shape, **fields)
    if source := quantized(data):
        if shape is not None and parse_shape(shape) != source.shape:
            raise invalid("shape", f"is {list(shape)}, but the data has shape {list(source.shape)}")
        return Tensor(source, **fields)
    array = as_array(data)
    if shape is not None:
        array = _shaped(array, parse_shape(shape))
    if is_literal(data):
        if not fields:
            return Untyped(array, TensorInfo(array.shape))
        if "dtype" not in fields:
            check_whole_numbers_survive(array, "data")
            fields["dtype"] = "float32"
    return Tensor(array, **fields)


def _shaped(array: Array, shape: tuple[int, ...]) -> Array:
    if array.shape != shape and (array.ndim > 1 or array.size != math.prod(shape)):
        raise invalid("shape", f"is {list(shape)}, but the data has shape {list(array.shape)}")
    return array.reshape(shape)
