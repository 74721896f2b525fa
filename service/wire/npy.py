"""NumPy's .npy files, and .npz archives of them. Nothing is ever unpickled."""

from __future__ import annotations

import io
import math
import re
import zipfile
from collections.abc import Mapping

import numpy as np
from numpy.lib import format as npy_format

from gemmserve.engine.errors import GemmserveError, shorten
from gemmserve.engine.tensors.safetensors import Bytes, raw_bytes
from gemmserve.kernels.buffers import Array
from gemmserve.service.wire import media

_MAX_HEADER_SIZE = 10_000
_VERSIONS = (b"\1\0", b"\2\0", b"\3\0")
# NumPy reads a header as Python source, and its warnings cannot be silenced for one thread.
_DESCR = re.compile(rb"""['"]descr['"]\s*:\s*(?:['"]([<>|=]?(?:b1|[iu][1248]|f[248]|f16))['"])?""")
_ORDER = re.compile(rb"""['"]fortran_order['"]\s*:\s*(True|False)""")
_SHAPE = re.compile(rb"""['"]shape['"]\s*:\s*\(((?:\s*-?\d{1,20}L?\s*(?:,|(?=\))))*)\s*\)""")
_OTHER_FORMATS = {
    media.NPZ: "it is a .npz or PyTorch archive; save each array with numpy.save",
    media.SAFETENSORS: "it is a safetensors file",
    media.JSON: "save the array with numpy.save",
}


def decode(file: Bytes, field: str) -> Array:
    """A view of the file's bytes, in whatever order and byte order it has."""
    if (kind := media.sniff(file)) != media.NPY:
        raise _unreadable(field, _OTHER_FORMATS[kind])
    width = 2 if bytes(file[6:7]) == b"\1" else 4  # of the header's length, by the version
    end = 8 + width + int.from_bytes(file[8 : 8 + width], "little")
    header = bytes(file[8 + width : end]) if end <= min(len(file), _MAX_HEADER_SIZE) else b""
    descr, order, dimensions = (part.search(header) for part in (_DESCR, _ORDER, _SHAPE))
    if not (descr and order and dimensions and bytes(file[6:8]) in _VERSIONS):
        raise _unreadable(field, "its header is damaged (curl -d does that; use -F or -T)")
    shape = [int(digits) for digits in re.findall(rb"-?\d+", dimensions[1])]
    if not descr[1] or min(shape, default=1) < 1 or len(shape) > 32:
        complaint = "must hold numbers, in at most 8 dimensions of which none is 0"
        raise GemmserveError(f"{shorten(field)} {complaint}", field=shorten(field))
    dtype = np.dtype(descr[1].decode())
    size, expected = len(file) - end, math.prod(shape) * dtype.itemsize
    if size != expected:
        raise _unreadable(field, f"its header does not describe its {size} bytes of data")
    return np.ndarray(shape, dtype, file, end, order="F" if order[1] == b"True" else "C")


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
