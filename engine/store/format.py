"""The store's format, in a folder and in a bucket alike. docs/store.md describes it.

Each name is one safetensors file, so one rename or one upload replaces it whole and frees the old
contents: there is no index to keep in step. Earlier models lie in a folder of their own, which a
release that keeps none never looks into.
"""

from __future__ import annotations

import hashlib
import logging
import re
from collections.abc import Mapping
from pathlib import PurePath, PurePosixPath
from typing import Any

import numpy as np
import orjson

from gemmserve.engine.errors import GemmserveError
from gemmserve.engine.store.record import descriptions_digest, record_digest, tensor_digest
from gemmserve.engine.tensors import safetensors
from gemmserve.engine.tensors.tensor import Tensor, quantization_of
from gemmserve.kernels.buffers import Array

FORMAT = 1
MARKER, MARKER_TEXT = "format.json", orjson.dumps({"format": FORMAT})
SUFFIX = ".safetensors"
FILE_NAME = re.compile(r"[0-9a-f]{64}\.safetensors")
DAMAGE = (GemmserveError, KeyError, TypeError, ValueError, AttributeError)
PREFIX_SIZE = 320  # a file's first bytes, which hold its name and its digest
_IDENTITY = re.compile(rb'"name":"([\w.-]+)","digest":"(sha256:[0-9a-f]{64})"')

log = logging.getLogger("gemmserve")


def file_name(name: str) -> str:
    """Users' text never becomes a path, and names that differ only in case stay apart."""
    return hashlib.sha256(name.encode()).hexdigest() + SUFFIX


def history_folder(name: str) -> PurePosixPath:
    return PurePosixPath("history", file_name(name).removesuffix(SUFFIX))


def history_path(name: str, stamp: str) -> PurePosixPath:
    return history_folder(name) / (stamp + SUFFIX)


def check_format(marker: bytes, store: object) -> None:
    try:
        version = orjson.loads(marker)["format"]
    except DAMAGE:
        message = f"{store}/{MARKER} does not mark a gemmserve store"
        raise GemmserveError(message, "corrupt") from None
    if version != FORMAT:
        raise GemmserveError(
            f"the store {store} has format {version}, but this release reads format "
            f"{FORMAT}; upgrade gemmserve",
            "store_format",
        )


def encode(name: str, tensors: Mapping[str, Tensor]) -> tuple[list[safetensors.Bytes], str]:
    """The pieces of a name's file, and its digest."""
    arrays: dict[str, Array] = {}
    members: dict[str, Any] = {}
    for key, tensor in tensors.items():
        arrays[f"data:{key}"] = tensor.data
        for part, values in quantization_of(tensor.info).items():
            arrays[f"{part}:{key}"] = np.asarray(values, "<f4" if part == "scale" else "<i4")
        members[key] = tensor_digest(tensor.data, tensor.info)
    metadata = {
        "name": name,  # this and the digest come first, for `identify`
        "digest": record_digest(members),
        "members": orjson.dumps(members).decode(),
        "descriptions": descriptions_digest({key: one.info for key, one in tensors.items()}),
    }
    pieces = safetensors.write(arrays, metadata)
    safetensors.check_header_size(pieces[0])  # never store what could not be read back
    return pieces, metadata["digest"]


def identify(path: PurePath, prefix: bytes) -> tuple[str, str]:
    """The name and the digest that a file states. Both are empty if it is corrupt."""
    found = _IDENTITY.search(prefix)
    if found and file_name(name := found[1].decode()) in (path.name, path.parent.name + SUFFIX):
        return name, found[2].decode()
    log.error("a stored file is corrupt", extra={"file": str(path)})
    return "", ""
