"""A store in a folder. docs/operations.md describes the format.

Each name is one safetensors file, so one rename replaces it whole and frees the old contents:
there is no index to keep in step and no garbage to collect.
"""

from __future__ import annotations

import errno
import fcntl
import hashlib
import logging
import os
import tempfile
import threading
import time
import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import orjson

from gemmserve.engine import safetensors
from gemmserve.engine.errors import GemmserveError
from gemmserve.engine.store.record import (
    Member,
    Record,
    descriptions_digest,
    record_digest,
    tensor_digest,
)
from gemmserve.engine.tensor import Tensor, TensorInfo, quantization_of
from gemmserve.kernels.buffers import Array

FORMAT = 1
_PARTIAL = ".partial"  # ends the name of a file that is still being written
_DAMAGE = (GemmserveError, KeyError, TypeError, ValueError, AttributeError)

log = logging.getLogger("gemmserve")


class Folder:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.incoming = root / "incoming"
        self._durable: set[Path] = set()  # the folders that would survive a crash
        marker = root / "format.json"
        with store_errors():
            if marker.exists():
                _check_format(marker)
            # A store that is mounted read-only still serves what it holds.
            if not marker.exists() or os.access(root, os.W_OK):
                self.incoming.mkdir(parents=True, exist_ok=True)
                self._sweep()
            if not marker.exists():
                self.write(marker, [orjson.dumps({"format": FORMAT})], nullcontext())
                sync_folder(root.parent)

    def write(
        self,
        path: Path,
        pieces: Iterable[safetensors.Bytes],
        commit: AbstractContextManager[object],
    ) -> None:
        """When this returns, the file survives a crash; until then, its old contents do."""
        if path.parent not in self._durable:
            path.parent.mkdir(exist_ok=True)
            sync_folder(self.root)
            self._durable.add(path.parent)
        descriptor, temporary = tempfile.mkstemp(_PARTIAL, dir=self.incoming)
        try:
            with open(descriptor, "wb") as file:
                fcntl.flock(file, fcntl.LOCK_EX)  # tells _sweep that the writer is alive
                os.fchmod(descriptor, self.root.stat().st_mode & 0o666)
                file.writelines(pieces)
                file.flush()
                os.fsync(descriptor)
                with commit:
                    os.replace(temporary, path)
            sync_folder(path.parent)
        except BaseException:
            Path(temporary).unlink(missing_ok=True)
            raise

    def _sweep(self) -> None:
        """Removes what writers left when they were killed."""
        for path in self.incoming.glob(f"*{_PARTIAL}"):
            with suppress(OSError), path.open("rb") as file:
                status = os.fstat(file.fileno())
                # A writer locks its file before it writes, so an empty one may be just starting.
                if status.st_size or status.st_mtime < time.time() - 60:
                    fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                    path.unlink()


class FolderShelf:
    def __init__(self, folder: Folder, kind: str) -> None:
        self._folder = folder
        self._root = folder.root / kind

    def names(self) -> list[str]:
        names = []
        with store_errors():
            for path in self._root.glob("*.safetensors"):
                try:
                    with path.open("rb", buffering=0) as file:
                        name = _read_header(file.fileno()).metadata["name"]
                    if path != self._path(name):
                        raise ValueError(name)
                    names.append(name)
                except FileNotFoundError:
                    continue
                except (*_DAMAGE, IsADirectoryError, PermissionError):
                    log.error("a stored file is corrupt", extra={"file": str(path)})
        return names

    def read(self, name: str) -> Record | None:
        with store_errors():
            try:
                return _FileRecord(name, self._path(name))
            except FileNotFoundError:
                return None

    def write(
        self, name: str, tensors: Mapping[str, Tensor], commit: AbstractContextManager[object]
    ) -> str:
        arrays: dict[str, Array] = {}
        members: dict[str, Any] = {}
        for key, tensor in tensors.items():
            arrays[f"data:{key}"] = tensor.data
            for part, values in quantization_of(tensor.info).items():
                arrays[f"{part}:{key}"] = np.asarray(values, "<f4" if part == "scale" else "<i4")
            members[key] = tensor_digest(tensor.data, tensor.info)
        metadata = {
            "name": name,
            "digest": record_digest(members),
            "members": orjson.dumps(members).decode(),
            "descriptions": descriptions_digest({key: one.info for key, one in tensors.items()}),
        }
        pieces = safetensors.write(arrays, metadata)
        safetensors.check_header_size(pieces[0])  # never store what could not be read back
        with store_errors():
            self._folder.write(self._path(name), pieces, commit)
        return metadata["digest"]

    def remove(self, name: str) -> bool:
        with store_errors():
            try:
                self._path(name).unlink()
            except FileNotFoundError:
                return False
            sync_folder(self._root)
        return True

    def _path(self, name: str) -> Path:
        # Users' text never becomes a path, and names that differ only in case stay apart.
        return self._root / f"{hashlib.sha256(name.encode()).hexdigest()}.safetensors"


class _File:
    """A record's file. It is open only while it is read, or once its path is about to be reused."""

    def __init__(self, name: str, path: Path) -> None:
        self.name = name
        self.path = path
        self._lock = threading.Lock()
        self._held: int | None = None

    def hold(self) -> None:
        with self._lock, suppress(OSError):
            if self._held is None:
                self._held = os.open(self.path, os.O_RDONLY)
                weakref.finalize(self, os.close, self._held)

    @contextmanager
    def open(self) -> Iterator[int]:
        with self._lock:
            descriptor = (
                os.open(self.path, os.O_RDONLY) if self._held is None else os.dup(self._held)
            )
        try:
            yield descriptor
        except _DAMAGE:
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
            header = _read_header(descriptor)
            stated = orjson.loads(header.metadata["members"]).get(key)
            if stated == digest and header.entries[f"data:{key}"] == entry:
                raise ValueError(digest)
        raise GemmserveError(f"{self.name} was changed by another process; try again", "replaced")


class _FileRecord(Record):
    def __init__(self, name: str, path: Path) -> None:
        self._file = file = _File(name, path)
        with file.open() as descriptor:
            header = _read_header(descriptor)
            members = {}
            for key, digest in orjson.loads(header.metadata["members"]).items():
                info = _read_info(descriptor, header, key)
                load = partial(file.load, key, header.entries[f"data:{key}"], info, digest)
                members[key] = Member(info, digest, load)
            super().__init__(name, members)
            described = descriptions_digest({key: one.info for key, one in members.items()})
            stated = [header.metadata[part] for part in ("name", "digest", "descriptions")]
            if stated != [name, self.digest, described]:
                raise ValueError(name)

    def hold(self) -> None:
        self._file.hold()


def _read_header(descriptor: int) -> safetensors.Header:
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


def _check_format(marker: Path) -> None:
    try:
        version = orjson.loads(marker.read_bytes())["format"]
    except _DAMAGE:
        raise GemmserveError(f"{marker} does not mark a gemmserve store", "corrupt") from None
    if version != FORMAT:
        raise GemmserveError(
            f"the store {marker.parent} has format {version}, but this release reads format "
            f"{FORMAT}; upgrade gemmserve",
            "store_format",
        )


def sync_folder(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def store_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            message = "the store is full; delete weights or models, or give it more space"
            raise GemmserveError(message, "store_full") from error
        message = f"the store cannot be used: {error.strerror}; check --store"
        raise GemmserveError(message, "store_down") from error
