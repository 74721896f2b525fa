"""The store's format, in a folder and in a bucket alike. docs/operations.md describes it.

Each name is one safetensors file, so one rename or one upload replaces it whole and frees the old
contents: there is no index to keep in step and no garbage to collect.
"""

from __future__ import annotations

import _thread
import errno
import hashlib
import logging
import os
import resource
import threading
import time
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import PurePath
from typing import Any, ClassVar

import numpy as np
import orjson

from gemmserve.engine.errors import GemmserveError
from gemmserve.engine.store.record import (
    Member,
    Record,
    descriptions_digest,
    record_digest,
    tensor_digest,
)
from gemmserve.engine.tensors import safetensors
from gemmserve.engine.tensors.tensor import Tensor, TensorInfo, quantization_of
from gemmserve.kernels.buffers import Array

FORMAT = 1
MARKER, MARKER_TEXT = "format.json", orjson.dumps({"format": FORMAT})
SUFFIX = ".safetensors"
DAMAGE = (GemmserveError, KeyError, TypeError, ValueError, AttributeError)
_QUICKLY_FREED = 16 << 20

log = logging.getLogger("gemmserve")


def file_name(name: str) -> str:
    """Users' text never becomes a path, and names that differ only in case stay apart."""
    return hashlib.sha256(name.encode()).hexdigest() + SUFFIX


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
        "name": name,  # first, so that a bucket's listing can find it
        "digest": record_digest(members),
        "members": orjson.dumps(members).decode(),
        "descriptions": descriptions_digest({key: one.info for key, one in tensors.items()}),
    }
    pieces = safetensors.write(arrays, metadata)
    safetensors.check_header_size(pieces[0])  # never store what could not be read back
    return pieces, metadata["digest"]


class File:
    """A record's file. Once it is held, it stays readable whatever becomes of its path."""

    held: ClassVar[weakref.WeakSet[File]] = weakref.WeakSet()

    def __init__(self, name: str, path: PurePath) -> None:
        self.name = name
        self.path = path
        self._lock = threading.Lock()
        self._descriptor: int | None = None
        self._close: Callable[[], object] = lambda: None

    def hold(self) -> None:
        with self._lock:
            if self._descriptor is None:
                self._keep(self._open())

    def release(self) -> None:
        """Whoever has it open can go on reading."""
        with self._lock:
            self._close()
            self._descriptor = None
            File.held.discard(self)

    @contextmanager
    def open(self) -> Iterator[int]:
        with self._lock:
            descriptor = self._open() if self._descriptor is None else os.dup(self._descriptor)
        try:
            yield descriptor
        except DAMAGE:
            log.error("a stored file is corrupt", extra={"file": str(self.path), "of": self.name})
            raise GemmserveError(
                f"the stored file of {self.name} ({self.path.name}) is corrupt; upload it again",
                "corrupt",
            ) from None
        finally:
            os.close(descriptor)

    def load(self, key: str, entry: safetensors.Entry, info: TensorInfo, digest: str) -> Array:
        with store_errors(), suppress(FileNotFoundError), self.open() as descriptor:
            if (data := _read_intact(descriptor, entry, info, digest)) is not None:
                return data
            # Either it is damaged, or another process has put a new file in its place.
            header = read_header(descriptor)
            stated = orjson.loads(header.metadata["members"]).get(key)
            if stated == digest and header.entries[f"data:{key}"] == entry:
                raise ValueError(digest)
        raise GemmserveError(f"{self.name} was changed by another process; try again", "replaced")

    def version(self, descriptor: int) -> Hashable:
        """By which its shelf tells that what is open has been replaced."""
        return stamp(os.fstat(descriptor))

    def _open(self) -> int:
        return os.open(self.path, os.O_RDONLY)

    def _keep(self, descriptor: int) -> None:
        large = os.fstat(descriptor).st_size > _QUICKLY_FREED
        close = weakref.finalize(self, _close_aside if large else os.close, descriptor)
        close.atexit = False
        self._descriptor, self._close = descriptor, close
        File.held.add(self)


class FileRecord(Record):
    def __init__(self, file: File) -> None:
        self._file = file
        self._file_name = file.path.name
        self.seen_in: Hashable = None  # the epoch of its folder in which it was last found there
        self.seen_at = time.monotonic()
        with file.open() as descriptor:
            # While a file is held, no other can be given its number.
            self._inode = os.fstat(descriptor).st_ino if file in File.held else None
            header = read_header(descriptor)
            members = {}
            for key, digest in orjson.loads(header.metadata["members"]).items():
                info = _read_info(descriptor, header, key)
                load = partial(file.load, key, header.entries[f"data:{key}"], info, digest)
                members[key] = Member(info, digest, load)
            super().__init__(file.name, members, file.version(descriptor))
            described = descriptions_digest({key: one.info for key, one in members.items()})
            stated = [header.metadata[part] for part in ("name", "digest", "descriptions")]
            if stated != [file.name, self.digest, described]:
                raise ValueError(file.name)

    def hold(self) -> None:
        with suppress(OSError):
            self._file.hold()

    def is_in(self, folder: int, epoch: Hashable) -> bool:
        try:
            found = stamp(os.stat(self._file_name, dir_fd=folder)) == self.version
        except FileNotFoundError:
            return False
        if found:
            self.seen_in, self.seen_at = epoch, time.monotonic()
        return found

    def is_among(self, inodes: Mapping[str, int]) -> bool:
        """Whether a listing proves that it has not been replaced. It may have been overwritten."""
        return inodes.get(self._file_name, -1) == self._inode


def _close_aside(descriptor: int) -> None:
    """Closing a deleted file frees it, which can take seconds, and its last user may be a server's
    event loop. `threading` takes locks, which a finalizer must not.
    """
    _thread.start_new_thread(os.close, (descriptor,))


def most_held() -> int:
    """The files that a store may keep open. The other descriptors are left to connections."""
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4


def stamp(status: os.stat_result) -> Hashable:
    return status.st_ino, status.st_mtime_ns, status.st_size


def read_header(descriptor: int) -> safetensors.Header:
    end = min(safetensors.header_end(os.pread(descriptor, 8, 0)), safetensors.MAX_HEADER_SIZE)
    return safetensors.read_header(os.pread(descriptor, end, 0), os.fstat(descriptor).st_size)


def _read_info(descriptor: int, header: safetensors.Header, key: str) -> TensorInfo:
    data = header.entries[f"data:{key}"]
    parts: dict[str, Any] = {
        part: _read_array(descriptor, entry)[()]
        for part in ("scale", "zero_point", "axis")
        if (entry := header.entries.get(f"{part}:{key}"))
    }
    return TensorInfo(data.shape, data.dtype, **parts)


def _read_intact(
    descriptor: int, entry: safetensors.Entry, info: TensorInfo, digest: str
) -> Array | None:
    if entry.offset + entry.nbytes > os.fstat(descriptor).st_size:
        return None
    data = _read_array(descriptor, entry)
    return data if tensor_digest(data, info) == digest else None


def _read_array(descriptor: int, entry: safetensors.Entry) -> Array:
    array = np.empty(entry.shape, entry.dtype)
    rest, offset = safetensors.raw_bytes(array), entry.offset
    while rest:
        count = os.preadv(descriptor, [rest], offset)
        if not count:
            raise ValueError("the file is cut short")
        rest, offset = rest[count:], offset + count
    return array


@contextmanager
def store_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            message = "the store is full; delete weights or models, or give it more space"
            raise GemmserveError(message, "store_full") from error
        if error.errno == errno.ESTALE:  # NFS does not keep a file for those who hold it open
            message = "a stored file was changed by another machine; try again"
            raise GemmserveError(message, "replaced") from error
        message = f"the store cannot be used: {error.strerror}; check --store"
        raise GemmserveError(message, "store_down") from error
