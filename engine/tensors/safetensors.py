"""The safetensors format, read and written without copying the tensors.

A file is the length of a JSON header as 8 little-endian bytes, that header, and the tensors'
bytes end to end. The reference library copies every tensor and drops the metadata when it reads
from memory, which is the whole cost of a small request.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import orjson

from gemmserve.engine.errors import GemmserveError, invalid, shorten
from gemmserve.kernels.buffers import Array, DType, Shape

Bytes = bytes | bytearray | memoryview

MAX_HEADER_SIZE = 32 << 20
_MAX_CONTAINERS = 1 << 17  # JSON lists and objects, which cost far more to parse than to send
_MAX_VALUES = 1 << 20  # and so do its strings and numbers
_ALIGNMENT = 64
_DTYPES: dict[str, DType] = {
    f"{kind}{bits}": np.dtype(f"<{kind.lower()}{bits // 8}")
    for kind, widths in {"F": (16, 32, 64), "I": (8, 16, 32, 64), "U": (8, 16, 32, 64)}.items()
    for bits in widths
} | {"BOOL": np.dtype(np.bool_)}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
_BFLOAT16 = "BF16"


class Entry(NamedTuple):
    """Where one tensor lies in a file."""

    dtype: DType
    shape: Shape
    offset: int
    bfloat16: bool

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def view(self, file: Bytes) -> Array:
        array: Array = np.ndarray(self.shape, self.dtype, file, self.offset)
        if self.bfloat16:  # the upper half of a float32
            return np.asarray(array.astype(np.uint32) << 16).view(np.float32)
        return array


class Header(NamedTuple):
    entries: dict[str, Entry]
    metadata: dict[str, str]


def header_end(start: Bytes) -> int:
    """Where the tensors begin, from the first 8 bytes."""
    return 8 + int.from_bytes(start[:8], "little")


def read_header(start: Bytes, file_size: int) -> Header:
    """Checks a header, which `start` holds in full, against the size of its file."""
    end = header_end(start)
    if end > file_size:
        raise _unreadable("it ends before its header does")
    if end > _MAX_CONTAINERS:  # a shorter one cannot be too much
        check_header_size(start)
    try:
        header = orjson.loads(start[8:end])
    except orjson.JSONDecodeError:
        raise _unreadable("its header is not JSON") from None
    if not isinstance(header, dict):
        raise _unreadable("its header is not an object")
    metadata = header.pop("__metadata__", None) or {}
    if not isinstance(metadata, dict) or not all(isinstance(v, str) for v in metadata.values()):
        raise _unreadable("its metadata must map strings to strings")
    entries = {name: _read_entry(name, fields, end) for name, fields in header.items()}
    for offset, nbytes in sorted((entry.offset, entry.nbytes) for entry in entries.values()):
        if offset != end:
            raise _unreadable("its tensors overlap or leave gaps, or a name is used twice")
        end += nbytes
    if end != file_size:
        raise _unreadable(f"its header describes {end} bytes, but it has {file_size}")
    return Header(entries, metadata)


def check_header_size(start: Bytes) -> None:
    if (end := header_end(start)) > MAX_HEADER_SIZE:
        raise GemmserveError("a safetensors header may take at most 32 MiB", "too_large")
    text = bytes(start[8:end])
    if text.count(b"[") + text.count(b"{") > _MAX_CONTAINERS or _has_too_many_values(text):
        raise GemmserveError(
            f"a safetensors header may hold at most {_MAX_CONTAINERS} lists and objects, with "
            f"{_MAX_VALUES} values; send fewer tensors, and their data outside the header",
            "too_large",
        )


def _has_too_many_values(text: bytes) -> bool:
    if text.count(b",") <= _MAX_VALUES:
        return False
    text = text.replace(b"\\\\", b"").replace(b'\\"', b"")  # now every quote bounds a string
    return (
        text.count(b'"') > _MAX_VALUES or b"".join(text.split(b'"')[::2]).count(b",") > _MAX_VALUES
    )


def write(arrays: Mapping[str, Array], metadata: Mapping[str, str]) -> list[Bytes]:
    """The pieces of a file, which share memory with `arrays`. Those must be dense."""
    # Wide types go first, so that every tensor is aligned to its element size.
    names = sorted(arrays, key=lambda name: -arrays[name].itemsize)
    header: dict[str, Any] = {"__metadata__": metadata} if metadata else {}
    offset = 0
    for name in names:
        array = arrays[name]
        span = (offset, offset := offset + array.nbytes)
        header[name] = {"dtype": _NAMES[array.dtype], "shape": array.shape, "data_offsets": span}
    text = orjson.dumps(header)
    text += b" " * (-(8 + len(text)) % _ALIGNMENT)
    return [len(text).to_bytes(8, "little") + text, *(raw_bytes(arrays[name]) for name in names)]


def raw_bytes(array: Array) -> memoryview:
    return array.reshape(-1).view(np.uint8).data


def _read_entry(name: str, fields: object, base: int) -> Entry:
    match fields:
        case {
            "dtype": str(code),
            "shape": list(shape),
            "data_offsets": [int(start), int(stop)],
        } if len(shape) <= 32 and all(
            type(length) is int and 0 <= length < 2**31 for length in shape
        ):
            dtype = _DTYPES.get("U16" if code == _BFLOAT16 else code)
            if dtype is None:
                complaint = f"has the type {shorten(code, 16)}, which is not supported"
                raise invalid(name, f"{complaint}; convert it to F32 or to an integer type")
            entry = Entry(dtype, tuple(shape), base + start, code == _BFLOAT16)
            if not entry.nbytes:
                raise GemmserveError(f"{shorten(name)} has a dimension of 0", field=shorten(name))
            if entry.nbytes == stop - start:
                return entry
    raise _unreadable(f"the type, shape and offsets of {shorten(name)} do not agree")


def _unreadable(reason: str) -> GemmserveError:
    return GemmserveError(f"this is not a valid safetensors file: {reason}", "unreadable")
