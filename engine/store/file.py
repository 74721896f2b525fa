"""A name's file while it is in use: kept open, read or mapped, and checked by digest."""

from __future__ import annotations

import _thread
import errno
import logging
import os
import resource
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import PurePath
from typing import Any, ClassVar

import numpy as np
import orjson

from gemmserve.engine.errors import GemmserveError
from gemmserve.engine.store.format import DAMAGE
from gemmserve.engine.store.mapping import FileMap, can_map
from gemmserve.engine.store.record import (
    Member,
    Record,
    descriptions_digest,
    tensor_digest,
)
from gemmserve.engine.tensors import safetensors
from gemmserve.engine.tensors.tensor import TensorInfo
from gemmserve.kernels.buffers import Array

_QUICKLY_FREED = 16 << 20

log = logging.getLogger("gemmserve")


class File:
    """A record's file. Once it is held, it stays readable whatever becomes of its path."""

    held: ClassVar[weakref.WeakSet[File]] = weakref.WeakSet()

    def __init__(self, name: str, path: PurePath) -> None:
        self.name = name
        self.path = path
        self._lock = threading.Lock()
        self._descriptor: int | None = None
        self._close: Callable[[], object] = lambda: None
        self._mapped: Callable[[], FileMap | None] = lambda: None  # a weak reference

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

    def map(self, key: str, entry: safetensors.Entry, info: TensorInfo, digest: str) -> Array:
        if (mapped := self._mapped()) is None:
            with store_errors(), suppress(FileNotFoundError), self.open() as descriptor:
                if can_map(descriptor):
                    self._mapped = weakref.ref(mapped := FileMap.of(descriptor))
        if mapped is None or (data := mapped.view(entry, info, digest)) is None:
            data = self.load(key, entry, info, digest)  # which also tells what is wrong
            data.flags.writeable = False
        return data

    def version(self, descriptor: int) -> Hashable:
        """By which its storage tells that what is open has been replaced."""
        return file_version(os.fstat(descriptor))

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
        with file.open() as descriptor:
            header = read_header(descriptor)
            members = {}
            for key, digest in orjson.loads(header.metadata["members"]).items():
                info = _read_info(descriptor, header, key)
                stored = key, header.entries[f"data:{key}"], info, digest
                load, map_ = partial(file.load, *stored), partial(file.map, *stored)
                members[key] = Member(info, digest, load, map_)
            super().__init__(file.name, members, file.version(descriptor))
            described = descriptions_digest({key: one.info for key, one in members.items()})
            stated = [header.metadata[part] for part in ("name", "digest", "descriptions")]
            if stated != [file.name, self.digest, described]:
                raise ValueError(file.name)

    def hold(self) -> None:
        with suppress(OSError):
            self._file.hold()


def _close_aside(descriptor: int) -> None:
    """Closing a deleted file frees it, which can take seconds, and its last user may be a server's
    event loop. `threading` takes locks, which a finalizer must not.
    """
    _thread.start_new_thread(os.close, (descriptor,))


def most_held() -> int:
    """The files that a store may keep open. The other descriptors are left to connections."""
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4


def file_version(status: os.stat_result) -> Hashable:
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
        if error.errno == errno.EROFS:
            message = "the store is read-only; send changes to a server that can write to it"
            raise GemmserveError(message, "store_down") from error
        message = f"the store cannot be used: {error.strerror}; check --store"
        raise GemmserveError(message, "store_down") from error
