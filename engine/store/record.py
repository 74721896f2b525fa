"""What a name holds: one tensor, or a group of them, identified by a digest of all of it."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
import orjson

from gemmserve.engine.errors import GemmserveError, shorten, suggest
from gemmserve.engine.tensors.safetensors import Bytes, raw_bytes
from gemmserve.engine.tensors.tensor import Tensor, TensorInfo, tensor_of
from gemmserve.kernels.buffers import Array

ALONE = ""  # the key of a tensor that is not part of a group


@dataclass(frozen=True)
class Member:
    """Both ways to its data check the bytes against the digest."""

    info: TensorInfo
    digest: str
    load: Callable[[], Array]  # reads all of it into memory
    map: Callable[[], Array]  # read-only, and resident only where it is read

    def tensor(self) -> Tensor:
        return tensor_of(self.load(), self.info)


class Record:
    """Immutable contents. They stay readable after their name has moved on."""

    def __init__(self, name: str, members: Mapping[str, Member], version: Hashable = None) -> None:
        self.name = name
        self.members = members
        self.version = version  # by which its storage tells that it has been replaced
        self.digest = record_digest({key: member.digest for key, member in members.items()})
        self.current = True  # until the name is replaced or deleted
        self.derived: Any = None  # what its owner worked out from the contents, such as a graph

    @property
    def is_group(self) -> bool:
        return ALONE not in self.members

    @property
    def nbytes(self) -> int:
        return sum(member.info.nbytes for member in self.members.values())

    @cached_property
    def file_digest(self) -> str | None:
        """What `sha256sum` gives for the bytes of a lone tensor, such as an ONNX file."""
        if self.is_group:
            return None
        return f"sha256:{hashlib.sha256(raw_bytes(self.members[ALONE].map())).hexdigest()}"

    def hold(self) -> None:
        """Keeps the contents within reach. Called just before their name loses them."""


def tensor_digest(data: Array, info: TensorInfo) -> str:
    return pieces_digest([raw_bytes(data)], info)


def pieces_digest(data: Iterable[Bytes], info: TensorInfo) -> str:
    """Part of the store's format: it must never change."""
    scale = np.array([] if info.scale is None else info.scale, "<f4")
    zero_point = np.array(info.zero_point, "<i4")
    layout = [info.dtype.name, info.shape, info.axis, scale.size, zero_point.size]
    digest = hashlib.sha256(orjson.dumps(layout))
    for piece in chain([raw_bytes(scale), raw_bytes(zero_point)], data):
        digest.update(piece)
    return f"sha256:{digest.hexdigest()}"


def descriptions_digest(infos: Mapping[str, TensorInfo]) -> str:
    """Vouches for shapes and quantization alone, which are used before any data is read."""
    nothing = np.empty(0, np.uint8)
    return record_digest({key: tensor_digest(nothing, info) for key, info in infos.items()})


def record_digest(digests: Mapping[str, str]) -> str:
    if ALONE in digests:
        return digests[ALONE]
    return f"sha256:{hashlib.sha256(orjson.dumps(sorted(digests.items()))).hexdigest()}"


def select(record: Record, key: str | None, field: str = "name") -> Member | Mapping[str, Member]:
    if key is None:
        return record.members if record.is_group else record.members[ALONE]
    if not record.is_group or key not in record.members:
        cure = suggest(key, record.members) if record.is_group else "it is a single tensor"
        message = f"{record.name} has no member {shorten(key)}; {cure}"
        raise GemmserveError(message, "not_found", field)
    return record.members[key]
