"""How a model travels: as its one file, or as a bundle, a safetensors file of its members."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from gemmserve.engine.errors import GemmserveError
from gemmserve.engine.store.record import ALONE
from gemmserve.engine.tensors import safetensors
from gemmserve.engine.tensors.dtypes import DTYPES
from gemmserve.engine.tensors.safetensors import Bytes
from gemmserve.engine.tensors.tensor import MAX_RANK
from gemmserve.kernels.buffers import UINT8, Array

LARGEST_FILE = 2**31 - 1  # that one member can hold


def is_bundle(start: Bytes) -> bool:
    """It starts with the length of its header in 8 bytes, and then that JSON object."""
    has_header = safetensors.header_end(start) <= safetensors.MAX_HEADER_SIZE
    return has_header and bytes(start[8:9]) == b"{"


def check_file_size(size: int) -> None:
    """Of a model that is not a bundle."""
    if size > LARGEST_FILE:
        cure = "save it with external data, and upload it with gemmserve push"
        raise GemmserveError(
            f"a model of one file must be under 2 GiB; {cure}", "too_large", "model"
        )


def unpack(data: Bytes) -> dict[str, Array]:
    """The members, as views of `data`."""
    if not is_bundle(data):
        check_file_size(len(data))
        return {ALONE: np.frombuffer(data, UINT8)}
    entries = safetensors.read_header(data, len(data)).entries
    members = {key: entry.view(data) for key, entry in entries.items()}
    if ALONE in members or not all(
        array.dtype in DTYPES and array.ndim <= MAX_RANK for array in members.values()
    ):
        message = "this safetensors file is not a model; upload a model with gemmserve push"
        raise GemmserveError(message, "unreadable", "model")
    return members


def pack(members: Mapping[str, Array]) -> list[Bytes]:
    """The pieces of a file, which share memory with the members."""
    if ALONE in members:
        return [safetensors.raw_bytes(members[ALONE])]
    return safetensors.write(dict(sorted(members.items())), {})
