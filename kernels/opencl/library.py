"""The source in cl/: how it is put together into modules, and the records its kernels take."""

from __future__ import annotations

import ctypes
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from gemmserve.kernels.buffers import FLOAT32, INT8, INT16, INT32, UINT8
from gemmserve.kernels.opencl.tuning import Tile, Tuning

_FOLDER = Path(__file__).parent / "cl"

TYPE_CODES = {UINT8: 0, INT8: 1, INT16: 2, INT32: 3, FLOAT32: 4}
RULE_NONE = 3
CHUNK = 16  # bytes

_KERNEL = re.compile(r"^KERNEL\(\w+\)\s+(\w+)\([^)]*?(\w+) p\)", re.MULTILINE)
_STRUCT = re.compile(r"typedef struct \{([^}]*)\} (\w+);")
_SCALARS = {"int": ctypes.c_int32, "uint": ctypes.c_uint32, "float": ctypes.c_float}


@dataclass(frozen=True)
class Module:
    """What is built into one OpenCL program."""

    files: tuple[str, ...]
    macros: tuple[str, ...]  # NAME=value
    threads: int  # in a work-group of each of its kernels

    @property
    def source(self) -> str:
        definitions = [f"#define {macro.replace('=', ' ', 1)}\n" for macro in self.macros]
        texts = [f'#line 1 "{name}.cl"\n{_read(name)}' for name in self.files]
        return "".join(definitions + texts)

    @property
    def kernels(self) -> list[str]:
        return [name for name, _ in _KERNEL.findall(self.source)]


def _module(tuning: Tuning, floats: bool, threads: int, files: str, *macros: str) -> Module:
    shared = (f"UNROLLS={tuning.unrolls:d}", f"FLOAT_SUMS={floats:d}", f"THREADS={threads}")
    dot = () if floats else (f"DOT_{tuning.path.upper()}=1",)
    return Module(("common", "dot", *files.split()), shared + dot + macros, threads)


def steps_module(tuning: Tuning) -> Module:
    return _module(tuning, False, tuning.group, "curves elementwise reductions lstm pack")


def untiled_module(tuning: Tuning, floats: bool) -> Module:
    return _module(tuning, floats, tuning.group, "stage operands skinny depthwise")


def tiled_module(tuning: Tuning, floats: bool, tile: Tile) -> Module:
    sizes = (f"TILE_M={tile.rows}", f"TILE_N={tile.columns}", f"TILE_K={tile.depth}")
    part = (f"PART_M={tile.part_rows}", f"PART_N={tile.part_columns}")
    files = "stage operands multiply_portable tiled"
    return _module(tuning, floats, tile.threads, files, *sizes, *part)


def all_modules(tuning: Tuning) -> Iterator[Module]:
    yield steps_module(tuning)
    for floats, tiles in ((False, tuning.integer_tiles), (True, tuning.float_tiles)):
        yield untiled_module(tuning, floats)
        for tile in tiles:
            yield tiled_module(tuning, floats, tile)


def record(name: str, /, **fields: object) -> ctypes.Structure:
    """A struct of the source, with zeros in the fields not given."""
    return _record_type(name)(**fields)


def argument_record(kernel: str, /, **fields: object) -> bytes:
    """The struct that is a kernel's last argument."""
    return bytes(record(_declarations(_KERNEL)[kernel], **fields))


def divisor(value: int) -> ctypes.Structure:
    shift = (value - 1).bit_length()
    multiplier = (1 << 32 + shift) // value + 1 - (1 << 32)
    return record("Divisor", value=value, multiplier=multiplier, shift=shift)


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


@cache
def _read(name: str) -> str:
    return (_FOLDER / f"{name}.cl").read_text(encoding="utf-8")


@cache
def _declarations(pattern: re.Pattern[str]) -> dict[str, str]:
    """From each kernel to the name of its record, or from each struct to its members."""
    source = "".join(_read(path.stem) for path in _FOLDER.glob("*.cl"))
    pairs = pattern.findall(re.sub(r"//.*", "", source))
    return dict(pairs) if pattern is _KERNEL else {name: body for body, name in pairs}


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
