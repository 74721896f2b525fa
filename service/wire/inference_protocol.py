"""The Open Inference Protocol's request and its tensors, as they are over HTTP and gRPC alike."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gemmserve.engine.errors import GemmserveError, invalid, nested
from gemmserve.engine.tensors.safetensors import Bytes, raw_bytes
from gemmserve.engine.tensors.tensor import is_whole, parse_shape
from gemmserve.engine.text.requests import MOST_TEXTS
from gemmserve.kernels.buffers import Array, DType, Shape

VERSION = "1"  # a name holds one model at a time
BYTES: DType = np.dtype(object)  # its elements are bytes, or strings if they came as JSON
BFLOAT16: DType = np.dtype("V2")  # which NumPy lacks. It is read as float32, and never written

_DTYPES: dict[str, DType] = {
    f"{name}{bits}": np.dtype(f"<{name[0].lower()}{bits // 8}")
    for name, widths in {
        "FP": (16, 32, 64),
        "INT": (8, 16, 32, 64),
        "UINT": (8, 16, 32, 64),
    }.items()
    for bits in widths
} | {"BOOL": np.dtype(np.bool_), "BYTES": BYTES, "BF16": BFLOAT16}
DATATYPES = {dtype: name for name, dtype in _DTYPES.items()}

_MOST_CLASSES = 100_000
_MOST_STRINGS = 2 * MOST_TEXTS  # as pairs

Parameters = dict[str, Any]


@dataclass(slots=True)
class Request:
    """Parameters that we do not know are ignored, as the protocol says."""

    id: str | None = None
    parameters: Parameters = field(default_factory=dict)
    # An array, or for numbers that are yet to be given their type, a tensor object.
    inputs: dict[str, Any] = field(default_factory=dict)
    outputs: dict[str, Parameters] = field(default_factory=dict)  # if empty, the model's own
    # If two requests have the same, they differ only in their ids and data.
    key: bytes | None = None

    def check_input(self, name: str, parameters: Parameters) -> None:
        """Before its data is read."""
        _check_member(name, parameters, self.inputs, "inputs")

    def add_output(self, name: str, parameters: Parameters) -> None:
        _check_member(name, parameters, self.outputs, "outputs")
        if not (is_whole(count := parameters.get("classification", 0)) and count >= 0):
            raise invalid(f"outputs.{name}.parameters.classification", "must be a whole number")
        self.outputs[name] = parameters


def read_type(datatype: object, shape: object, field: str) -> tuple[DType, Shape]:
    dtype = _DTYPES.get(datatype.upper()) if isinstance(datatype, str) else None
    if dtype is None:
        raise invalid(f"{field}.datatype", "must be BYTES, BOOL or a type of numbers, such as FP32")
    try:
        checked = parse_shape(shape)
    except GemmserveError as error:
        raise nested(field, error) from None
    if dtype is BYTES and (count := math.prod(checked)) > _MOST_STRINGS:
        complaint = f"holds {count} strings, over the limit of {_MOST_STRINGS}; send fewer at once"
        raise invalid(field, complaint, "too_large")
    return dtype, checked


def from_raw(data: Bytes, dtype: DType, shape: Shape, field: str) -> Array:
    """The data stays where it lies. `field` is what stated the size of the data."""
    if dtype is BYTES:
        return strings(_split(memoryview(data), math.prod(shape), field), shape, field)
    if len(data) != (needed := math.prod(shape) * dtype.itemsize):
        complaint = f"gives {len(data)} bytes, but {DATATYPES[dtype]} {list(shape)} takes {needed}"
        raise invalid(field, complaint)
    return np.ndarray(shape, dtype, data)


def widened(data: Array) -> Array:
    """BF16 is the upper half of FP32."""
    bits = data.view("<u2").astype(np.uint32)
    bits <<= 16
    return bits.view(np.float32)


def to_raw(data: Array) -> Bytes:
    if data.dtype != BYTES:
        return raw_bytes(data)
    encoded = (text.encode() for text in data.flat)
    return b"".join(len(one).to_bytes(4, "little") + one for one in encoded)


def strings(items: Sequence[Bytes | str], shape: Shape, field: str) -> Array:
    check_length(len(items), shape, field)
    return np.fromiter(items, BYTES, len(items)).reshape(shape)


def check_length(length: int, shape: Shape, field: str) -> None:
    if length != (needed := math.prod(shape)):
        raise invalid(field, f"holds {length} values, but the shape {list(shape)} has {needed}")


def best_classes(scores: Array, count: int, batched: bool, labels: Sequence[str] = ()) -> Array:
    """Triton's classification extension: `score:index`, or with `:label`, for each of the best.

    Without batching, the whole tensor is one sample.
    """
    batched &= scores.ndim > 0
    rows = scores.reshape(len(scores) if batched else 1, -1)
    if len(rows) * min(count, rows.shape[1]) > _MOST_CLASSES:
        raise GemmserveError(f"classification gives at most {_MOST_CLASSES} results", "too_large")
    best = np.argsort(-rows.astype(np.float64), kind="stable")[:, :count]
    names = [
        [f"{row[i]!s}:{i}" + (f":{labels[i]}" if i < len(labels) else "") for i in each]
        for row, each in zip(rows, best, strict=True)
    ]
    return np.array(names if batched else names[0], BYTES)


def _split(data: memoryview, count: int, field: str) -> list[Bytes]:
    """Each element follows its length, in four bytes."""
    items, end = list[Bytes](), 0
    while end < len(data) and len(items) < count:
        start = end + 4
        end = start + int.from_bytes(data[end:start], "little")
        items.append(data[start:end])
    if end != len(data) or len(items) < count:
        raise invalid(field, f"must cover {count} strings, each after its length in four bytes")
    return items


def _check_member(name: str, parameters: Parameters, others: Iterable[str], field: str) -> None:
    if name in others:
        raise invalid(f"{field}.{name}", "is given twice")
    if "shared_memory_region" in parameters:
        complaint = "asks for shared memory, which is not supported; send the data itself"
        raise invalid(f"{field}.{name}.parameters", complaint)
