"""A store in a folder, which any number of processes may share."""

from __future__ import annotations

import errno
import fcntl
import logging
import os
import tempfile
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

from gemmserve.engine.errors import GemmserveError
from gemmserve.engine.store.condition import Condition
from gemmserve.engine.store.file import File, FileRecord, file_version, most_held, store_errors
from gemmserve.engine.store.format import (
    FILE_NAME,
    MARKER,
    MARKER_TEXT,
    PREFIX_SIZE,
    SUFFIX,
    check_format,
    encode,
    file_name,
    history_folder,
    history_path,
    identify,
)
from gemmserve.engine.store.history import History
from gemmserve.engine.store.record import Record
from gemmserve.engine.store.storage import Commit
from gemmserve.engine.tensors import safetensors
from gemmserve.engine.tensors.tensor import Tensor

_PARTIAL = ".partial"  # ends the name of a file that is still being written
_LOCK = "lock"
_NO_LINKS = (errno.EPERM, errno.EOPNOTSUPP, errno.ENOSYS, errno.EXDEV, errno.EMLINK)
_PIECE = 8 << 20

log = logging.getLogger("gemmserve")


class Folder:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.incoming = root / "incoming"
        self._durable: set[Path] = set()  # the folders that would survive a crash
        self._kinds: list[Path] = []  # the folder of each kind of record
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

    def storage(self, kind: str, keep: int | None) -> FolderStorage:
        self._kinds.append(self.root / kind)
        return FolderStorage(self, kind, keep)

    def check(self) -> None:
        with store_errors():
            if not self._marker.exists():
                message = f"the store has lost its {MARKER}; mount its folder again"
                raise GemmserveError(message, "store_down")

    def check_writable(self) -> None:
        with store_errors():
            self.incoming.mkdir(exist_ok=True)
            os.close(self._open_lock())  # which also makes it before a full disk can prevent that
            for folder in (self.incoming, *filter(Path.exists, self._kinds)):
                with tempfile.TemporaryFile(buffering=0, dir=folder) as file:
                    file.write(b"\0")

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Every process holds this while it replaces or removes a name."""
        descriptor = self._open_lock()
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield
        finally:
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # closing is not enough after a fork
            os.close(descriptor)

    def write(self, path: Path, pieces: Iterable[safetensors.Bytes], commit: Commit) -> None:
        """When this returns, the file survives a crash; until then, its old contents do."""
        if path.parent not in self._durable:
            path.parent.mkdir(exist_ok=True)
            sync_folder(self.root)
            self._durable.add(path.parent)
        descriptor, temporary = tempfile.mkstemp(_PARTIAL, dir=self.incoming)
        try:
            with open(descriptor, "wb") as file:
                fcntl.flock(file, fcntl.LOCK_EX)  # tells _sweep that the writer is alive
                os.fchmod(descriptor, self._file_mode())
                file.writelines(pieces)
                file.flush()
                os.fsync(descriptor)
                with commit:
                    os.replace(temporary, path)
            sync_folder(path.parent)
        except BaseException:
            Path(temporary).unlink(missing_ok=True)
            raise

    def _open_lock(self) -> int:
        # NFS locks only a file that is open for writing.
        descriptor = os.open(self.root / _LOCK, os.O_RDWR | os.O_CREAT)
        with suppress(OSError):  # another user made it
            os.fchmod(descriptor, self._file_mode())
        return descriptor

    def _file_mode(self) -> int:
        """Whoever may use the folder may use its files."""
        return self.root.stat().st_mode & 0o666

    def _sweep(self) -> None:
        """Removes what writers left when they were killed."""
        for path in self.incoming.glob(f"*{_PARTIAL}"):
            with suppress(OSError), path.open("rb") as file:
                status = os.fstat(file.fileno())
                # A writer locks its file before it writes, so an empty one may be just starting.
                if status.st_size or status.st_mtime < time.time() - 60:
                    fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                    path.unlink()


class FolderStorage:
    def __init__(self, folder: Folder, kind: str, keep: int | None) -> None:
        self._folder = folder
        self._root = folder.root / kind
        self.history = None if keep is None else History(_FolderVersions(folder, self._root), keep)

    def names(self) -> list[str]:
        names = []
        with store_errors(), suppress(FileNotFoundError):
            for path in self._root.iterdir():
                try:
                    if FILE_NAME.fullmatch(path.name) and path.is_file():
                        names.append(_identify(path)[0])
                except FileNotFoundError:
                    continue
                except PermissionError:
                    log.error("a stored file cannot be read", extra={"file": str(path)})
        self._folder.check()
        return [name for name in names if name]

    def read(self, name: str) -> Record | None:
        return _read(self._folder, name, self._root / file_name(name))

    def changed(self, records: Sequence[Record]) -> list[Record]:
        changed = list(records)
        with store_errors(), suppress(FileNotFoundError):
            # Opening the folder makes NFS check what it has cached of it.
            folder = os.open(self._root, os.O_RDONLY)
            try:
                changed = [record for record in records if not _is_in(folder, record)]
            finally:
                os.close(folder)
        if changed:
            self._folder.check()
        return changed

    def write(
        self, name: str, tensors: Mapping[str, Tensor], commit: Commit, condition: Condition | None
    ) -> str:
        path, stale = self._root / file_name(name), list[str]()

        def check_condition() -> None:
            if condition:
                condition.check(name, _identify(path)[1] if path.exists() else None)

        @contextmanager
        def switching() -> Iterator[None]:
            with self._folder.locked():
                check_condition()
                if self.history:
                    stale.extend(self.history.before_replacing(name, digest))
                with commit:
                    yield

        self._folder.check()
        with store_errors():
            with suppress(FileNotFoundError):
                check_condition()  # so as not to write a large file in vain
            pieces, digest = encode(name, tensors)
            self._folder.write(path, pieces, switching())
        if self.history:
            self.history.drop(name, stale)
        return digest

    def remove(self, name: str, commit: Commit, condition: Condition | None) -> bool:
        path = self._root / file_name(name)
        self._folder.check()
        with store_errors(), self._folder.locked():
            if (existed := path.exists()) and condition:
                condition.check(name, _identify(path)[1])
            if self.history:  # first, so that a name remains for as long as any of its files
                self.history.clear(name)
                with suppress(OSError):
                    (self._folder.root / history_folder(name)).rmdir()
            if existed:
                with commit:
                    path.unlink()
                sync_folder(self._root)
        return existed


class _FolderVersions:
    def __init__(self, folder: Folder, current: Path) -> None:
        self._folder = folder
        self._current = current

    def stamps(self, name: str) -> list[str]:
        with store_errors(), suppress(FileNotFoundError):
            paths = (self._folder.root / history_folder(name)).iterdir()
            return [path.stem for path in paths if path.suffix == SUFFIX]
        return []

    def digest(self, name: str, stamp: str | None) -> str | None:
        with store_errors(), suppress(FileNotFoundError):
            return _identify(self._path(name, stamp))[1]
        self._folder.check()
        return None

    def copy(self, name: str, stamp: str) -> None:
        """Files are never changed, so a link will do where the file system has them."""
        source, target = self._path(name, None), self._path(name, stamp)
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            os.link(source, target)
        except OSError as error:
            if error.errno not in _NO_LINKS:
                raise
            with source.open("rb") as file:
                self._folder.write(target, iter(lambda: file.read(_PIECE), b""), nullcontext())
        for folder in target.parents[:3]:
            sync_folder(folder)

    def open(self, name: str, stamp: str) -> Record | None:
        return _read(self._folder, name, self._path(name, stamp))

    def drop(self, name: str, stamp: str) -> None:
        with store_errors():
            self._path(name, stamp).unlink(missing_ok=True)

    def _path(self, name: str, stamp: str | None) -> Path:
        root = self._folder.root
        return root / history_path(name, stamp) if stamp else self._current / file_name(name)


def _read(folder: Folder, name: str, path: Path) -> Record | None:
    file = File(name, path)
    with store_errors(), suppress(FileNotFoundError):
        # Another process gives no warning before it replaces a file.
        if len(File.held) < most_held():
            file.hold()
        return FileRecord(file)
    folder.check()
    return None


def _identify(path: Path) -> tuple[str, str]:
    with path.open("rb", buffering=0) as file:
        return identify(path, file.read(PREFIX_SIZE))


def _is_in(folder: int, record: Record) -> bool:
    try:
        return file_version(os.stat(file_name(record.name), dir_fd=folder)) == record.version
    except FileNotFoundError:
        return False


def sync_folder(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
