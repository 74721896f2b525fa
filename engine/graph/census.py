"""Counts the fields of a file before protobuf parses it, since two bytes can become hundreds."""

from __future__ import annotations

from google.protobuf.descriptor import Descriptor, FieldDescriptor
from google.protobuf.message import DecodeError

from gemmserve.engine.errors import GemmserveError

MAX_FIELDS = 1_000_000

_VARINT, _DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}  # by wire type
_WIDE = (FieldDescriptor.TYPE_INT64, FieldDescriptor.TYPE_UINT64)
_NARROW_BYTES = 128  # of an int32 list count as one field, because weights may be saved so


def check_fields(data: bytes, root: Descriptor) -> None:
    """Raises DecodeError if the fields do not nest."""
    count, messages = 0, [(root, 0, len(data))]
    while messages:
        message, position, end = messages.pop()
        while position < end and count <= MAX_FIELDS:
            tag, position = _varint(data, position)
            count += 1
            if tag & 7 == _VARINT:
                _, position = _varint(data, position)
            elif tag & 7 in _FIXED_BYTES:
                position += _FIXED_BYTES[tag & 7]
            elif tag & 7 == _DELIMITED:
                length, start = _varint(data, position)
                position, field = start + length, message.fields_by_number.get(tag >> 3)
                kind = field.type if field and position <= end else None
                if kind == FieldDescriptor.TYPE_MESSAGE:
                    messages.append((field.message_type, start, position))
                elif kind in _WIDE:
                    count += length
                elif kind == FieldDescriptor.TYPE_INT32:
                    count += length // _NARROW_BYTES
            else:
                raise DecodeError
        if count > MAX_FIELDS:
            complaint = f"a model may hold at most {MAX_FIELDS} names, numbers and other fields"
            raise GemmserveError(f"{complaint}; save tensors as raw data", "too_large", "model")
        if position > end:
            raise DecodeError


def _varint(data: bytes, position: int) -> tuple[int, int]:
    """The number there, and the position after it."""
    number = shift = 0
    for byte in data[position : position + 10]:
        number |= (byte & 127) << shift
        shift += 7
        if byte < 128:
            return number, position + shift // 7
    raise DecodeError
