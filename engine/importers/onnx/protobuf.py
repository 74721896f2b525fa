"""Parses an ONNX file, but leaves its weights where they lie.

Its fields are counted first, since protobuf can turn two bytes into hundreds.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import onnx
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import DecodeError, Message

from gemmserve.engine.errors import GemmserveError

MAX_FIELDS = 1_000_000

_VARINT, _DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}  # by wire type
_WIDE = (FieldDescriptor.TYPE_INT64, FieldDescriptor.TYPE_UINT64)
_NARROW_BYTES = 128  # of an int32 list count as one field, because weights may be saved so


class Parsed(NamedTuple):
    model: onnx.ModelProto  # whose initializers lack their `raw_data`
    raw_data: list[memoryview | None]  # of each of them, within the file


class _Field(NamedTuple):
    number: int
    whole: memoryview
    body: memoryview | None  # if it is a message, a string or a packed list


def parse(data: memoryview) -> Parsed:
    model, raw_data = onnx.ModelProto(), []
    try:
        _check_count(data)
        for graph in _merge_all_but(model, "graph", data):
            for tensor in _merge_all_but(model.graph, "initializer", graph):
                raw = _merge_all_but(model.graph.initializer.add(), "raw_data", tensor)
                raw_data.append(raw[-1] if raw else None)
    except (DecodeError, UnicodeDecodeError):
        model.Clear()
    if not model.graph.output or not model.opset_import:
        complaint = (
            "the model is not a whole ONNX file, nor a .tflite one; it may be of another format, "
            "cut short, or damaged (curl -d does that; use -T)"
        )
        raise GemmserveError(complaint, "unreadable", "model")
    return Parsed(model, raw_data)


def _merge_all_but(message: Message, name: str, data: memoryview) -> list[memoryview]:
    """Parses the other fields into `message`, and returns the bodies of the named one."""
    number, bodies, others = message.DESCRIPTOR.fields_by_name[name].number, [], bytearray()
    for field in _fields(data):
        if field.number == number and field.body is not None:
            bodies.append(field.body)
        else:
            others += field.whole
    message.MergeFromString(bytes(others))
    return bodies


def _check_count(data: memoryview) -> None:
    count, messages = 0, [(onnx.ModelProto.DESCRIPTOR, data)]
    while messages:
        message, encoded = messages.pop()
        for number, _, body in _fields(encoded):
            count += 1
            if body is not None and (known := message.fields_by_number.get(number)):
                if known.type == FieldDescriptor.TYPE_MESSAGE:
                    messages.append((known.message_type, body))
                elif known.type in _WIDE:
                    count += len(body)
                elif known.type == FieldDescriptor.TYPE_INT32:
                    count += len(body) // _NARROW_BYTES
            if count > MAX_FIELDS:
                complaint = f"a model may hold at most {MAX_FIELDS} names, numbers and other fields"
                raise GemmserveError(f"{complaint}; save tensors as raw data", "too_large", "model")


def _fields(data: memoryview) -> Iterator[_Field]:
    end = 0
    while (start := end) < len(data):
        (tag, end), body = _varint(data, start), None
        if tag & 7 == _VARINT:
            _, end = _varint(data, end)
        elif tag & 7 in _FIXED_BYTES:
            end += _FIXED_BYTES[tag & 7]
        elif tag & 7 == _DELIMITED:
            length, first = _varint(data, end)
            body = data[first : (end := first + length)]
        else:
            raise DecodeError
        if end > len(data):
            raise DecodeError
        yield _Field(tag >> 3, data[start:end], body)


def _varint(data: memoryview, position: int) -> tuple[int, int]:
    """The number there, and the position after it."""
    number = shift = 0
    for byte in data[position : position + 10]:
        number |= (byte & 127) << shift
        shift += 7
        if byte < 128:
            return number, position + shift // 7
    raise DecodeError
