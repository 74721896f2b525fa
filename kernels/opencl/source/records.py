"""The structs that kernels take, laid out as their typedefs in cl/ say."""

from __future__ import annotations

import ctypes
import re
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from gemmserve.kernels.buffers import FLOAT16, FLOAT32, INT8, INT16, INT32, UINT8

_FOLDER = Path(__file__).parents[1] / "cl"

TYPE_CODES = {UINT8: 0, INT8: 1, INT16: 2, INT32: 3, FLOAT32: 4, FLOAT16: 5}
RULE_NONE = 3
CHUNK = 16  # bytes

KERNEL = re.compile(r"^KERNEL\(\w+\)\s+(\w+)\([^)]*?(\w+) p\)", re.MULTILINE)
_STRUCT = re.compile(r"typedef struct \{([^}]*)\} (\w+);")
_SCALARS = {"int": ctypes.c_int32, "uint": ctypes.c_uint32, "float": ctypes.c_float}


def record(name: str, /, **fields: object) -> ctypes.Structure:
    """A struct of the source, with zeros in the fields not given."""
    return _record_type(name)(**fields)


def record_from(name: str, data: bytes) -> ctypes.Structure:
    """A copy whose fields can be changed."""
    return _record_type(name).from_buffer_copy(data)


def argument_record(kernel: str, /, **fields: object) -> bytes:
    """The struct that is a kernel's last argument."""
    return bytes(record(_declarations(KERNEL)[kernel], **fields))


@lru_cache(maxsize=1024)
def divisor(value: int) -> ctypes.Structure:
    shift = (value - 1).bit_length()
    multiplier = (1 << 32 + shift) // value + 1 - (1 << 32)
    return record("Divisor", value=value, multiplier=multiplier, shift=shift)


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


@cache
def read_source(name: str) -> str:
    return (_FOLDER / f"{name}.cl").read_text(encoding="utf-8")


@cache
def _declarations(pattern: re.Pattern[str]) -> dict[str, str]:
    """From each kernel to the name of its record, or from each struct to its members."""
    source = "".join(read_source(path.stem) for path in _FOLDER.glob("*.cl"))
    pairs = pattern.findall(re.sub(r"//.*", "", source))
    return dict(pairs) if pattern is KERNEL else {name: body for body, name in pairs}


@cache
def _record_type(name: str) -> type[ctypes.Structure]:
    """Every scalar is four bytes wide, so host and device agree on the layout."""
    fields = []
    for declaration in _declarations(_STRUCT)[name].split(";")[:-1]:
        type_name, members = declaration.split(maxsplit=1)
        kind: Any = _SCALARS.get(type_name) or _record_type(type_name)
        for member, length in re.findall(r"(\w+)(?:\[(\d+)\])?", members):
            fields.append((member, kind * int(length) if length else kind))
    # Without slots, a misspelt field would silently become an attribute.
    return type(name, (ctypes.Structure,), {"_fields_": fields, "__slots__": ()})
