"""NumPy's .npy files, and .npz archives of them. Nothing is ever unpickled."""

from __future__ import annotations

import io
import math
import warnings
import zipfile
from collections.abc import Mapping
from tokenize import TokenError

import numpy as np
from numpy.lib import format as npy_format

from gemmserve.engine.errors import GemmserveError, shorten
from gemmserve.engine.safetensors import Bytes, raw_bytes
from gemmserve.kernels.buffers import Array
from gemmserve.service.wire import media

_MAX_HEADER_SIZE = 10_000
_OTHER_FORMATS = {
    media.NPZ: "it is a .npz or PyTorch archive; save each array with numpy.save",
    media.SAFETENSORS: "it is a safetensors file",
    media.JSON: "save the array with numpy.save",
}


def decode(file: Bytes, field: str) -> Array:
    """A view of the file's bytes, in whatever order and byte order it has."""
    if (kind := media.sniff(file)) != media.NPY:
        raise _unreadable(field, _OTHER_FORMATS[kind])
    start = io.BytesIO(file[: _MAX_HEADER_SIZE + 12])
    try:
        with warnings.catch_warnings(action="ignore"):  # about headers from Python 2
            # Version 3 differs from 2 only in the names of fields, which numbers do not have.
            older = npy_format.read_magic(start) == (1, 0)
            read = npy_format.read_array_header_1_0 if older else npy_format.read_array_header_2_0
            shape, fortran_order, dtype = read(start)
    except (ValueError, TypeError, SyntaxError, TokenError, MemoryError, RecursionError):
        raise _unreadable(
            field, "its header is damaged (curl -d does that; use -F or -T)"
        ) from None
    if (
        dtype.kind not in "fiu"
        or not all(type(n) is int and n > 0 for n in shape)
        or len(shape) > 32
    ):
        complaint = "must hold numbers, in at most 8 dimensions of which none is 0"
        raise GemmserveError(f"{shorten(field)} {complaint}", field=shorten(field))
    size, expected = len(file) - start.tell(), math.prod(shape) * dtype.itemsize
    if size != expected:
        raise _unreadable(field, f"its header does not describe its {size} bytes of data")
    return np.ndarray(shape, dtype, file, start.tell(), order="F" if fortran_order else "C")


def encode(array: Array) -> list[Bytes]:
    header = io.BytesIO()
    npy_format.write_array_header_1_0(header, npy_format.header_data_from_array_1_0(array))
    return [header.getvalue(), raw_bytes(array)]


def encode_archive(arrays: Mapping[str, Array]) -> list[Bytes]:
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as members:
        for name, array in arrays.items():
            with members.open(f"{name}.npy", "w", force_zip64=True) as member:
                member.writelines(encode(array))
    return [archive.getbuffer()]


def _unreadable(field: str, reason: str) -> GemmserveError:
    field = shorten(field)
    return GemmserveError(f"{field} is not a valid .npy file: {reason}", "unreadable", field)
