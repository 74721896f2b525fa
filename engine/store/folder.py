"""A store in a folder, which any number of processes may share."""

from __future__ import annotations

import fcntl
import logging
import os
import tempfile
import time
from collections.abc import Hashable, Iterable, Mapping, Sequence
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import cast

from gemmserve.engine.errors import GemmserveError
from gemmserve.engine.store.file import (
    DAMAGE,
    MARKER,
    MARKER_TEXT,
    SUFFIX,
    File,
    FileRecord,
    check_format,
    encode,
    file_name,
    most_held,
    read_header,
    stamp,
    store_errors,
)
from gemmserve.engine.store.record import Record
from gemmserve.engine.store.shelf import Commit
from gemmserve.engine.tensors import safetensors
from gemmserve.engine.tensors.tensor import Tensor

_PARTIAL = ".partial"  # ends the name of a file that is still being written
_COARSEST_CLOCK = 2.0  # seconds within which two changes may leave a folder with the same time
_TRUSTED = 30.0  # seconds; a folder's time does not show a file that was overwritten by hand
_MANY = 64  # names in use

log = logging.getLogger("gemmserve")


class Folder:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.incoming = root / "incoming"
        self._durable: set[Path] = set()  # the folders that would survive a crash
        self._marker = marker = root / MARKER
        with store_errors():
            if marker.exists():
                check_format(marker.read_bytes(), root)
            # A store that is mounted read-only still serves what it holds.
            if not marker.exists() or os.access(root, os.W_OK):
                self.incoming.mkdir(parents=True, exist_ok=True)
                self._sweep()
            if not marker.exists():
                self.write(marker, [MARKER_TEXT], nullcontext())
                sync_folder(root.parent)

    def shelf(self, kind: str) -> FolderShelf:
        return FolderShelf(self, kind)

    def check(self) -> None:
        with store_errors():
            if not self._marker.exists():
                message = f"the store has lost its {MARKER}; mount its folder again"
                raise GemmserveError(message, "store_down")

    def write(
        self,
        path: Path,
        pieces: Iterable[safetensors.Bytes],
        commit: Commit,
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
        self._last_change: tuple[Hashable, float] = None, 0.0  # its stamp, and when we first saw it
        self._size = 0  # files, at the last listing

    def names(self) -> list[str]:
        names = []
        with store_errors():
            for path in self._root.glob(f"*{SUFFIX}"):
                try:
                    with path.open("rb", buffering=0) as file:
                        name = read_header(file.fileno()).metadata["name"]
                    if path.name != file_name(name):
                        raise ValueError(name)
                    names.append(name)
                except FileNotFoundError:
                    continue
                except (*DAMAGE, IsADirectoryError, PermissionError):
                    log.error("a stored file is corrupt", extra={"file": str(path)})
        self._folder.check()
        return names

    def read(self, name: str) -> Record | None:
        file = File(name, self._root / file_name(name))
        with store_errors(), suppress(FileNotFoundError):
            # Another process gives no warning before it replaces a file.
            if len(File.held) < most_held():
                file.hold()
            return FileRecord(file)
        self._folder.check()
        return None

    def changed(self, records: Sequence[Record]) -> list[Record]:
        changed = list(records)
        with store_errors(), suppress(FileNotFoundError):
            # Opening the folder makes NFS check what it has cached of it.
            folder = os.open(self._root, os.O_RDONLY)
            try:
                epoch, files = self._epoch(folder), cast(Sequence[FileRecord], records)
                if epoch is None:
                    epoch, files = object(), self._not_listed(folder, files)
                changed = [
                    one for one in files if one.seen_in != epoch and not one.is_in(folder, epoch)
                ]
            finally:
                os.close(folder)
        if changed:
            self._folder.check()
        return changed

    def write(self, name: str, tensors: Mapping[str, Tensor], commit: Commit) -> str:
        pieces, digest = encode(name, tensors)
        self._folder.check()
        with store_errors():
            self._folder.write(self._root / file_name(name), pieces, commit)
        return digest

    def remove(self, name: str, commit: Commit) -> bool:
        with store_errors(), suppress(FileNotFoundError):
            with commit:
                (self._root / file_name(name)).unlink()
            sync_folder(self._root)
            return True
        self._folder.check()
        return False

    def _epoch(self, folder: int) -> Hashable:
        """Stays the same while no file is renamed or removed, so none need be looked at again.

        None while the folder is changing.
        """
        current, (last, since), now = stamp(os.fstat(folder)), self._last_change, time.monotonic()
        if current != last:
            self._last_change = _, since = current, now
        return (since, (now - since) // _TRUSTED) if now - since > _COARSEST_CLOCK else None

    def _not_listed(self, folder: int, files: Sequence[FileRecord]) -> Sequence[FileRecord]:
        """Those that need a look of their own, which costs far more than a line of a listing."""
        if len(files) < max(_MANY, self._size // 4):
            return files
        with os.scandir(folder) as entries:
            inodes = {entry.name: entry.inode() for entry in entries}
        self._size, stale = len(inodes), time.monotonic() - _TRUSTED
        return [one for one in files if one.seen_at < stale or not one.is_among(inodes)]


def sync_folder(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
