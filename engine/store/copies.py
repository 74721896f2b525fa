"""Local copies of a bucket's files, bounded in bytes and in number.

A copy lets a name be prepared for any shape or device with the bucket down. Dropping one changes no
record and no prepared weights: it is downloaded again if it is read again, and checked by digest.
"""

from __future__ import annotations

import os
import tempfile
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from pathlib import PurePosixPath
from typing import IO
from weakref import ref

from gemmserve.engine.errors import GemmserveError
from gemmserve.engine.settings import GIB
from gemmserve.engine.store.file import File, most_held

MOST_BYTES = 8 * GIB

# Writes the object of a key to a file and gives its version, or None if there is no such object.
Download = Callable[[str, IO[bytes]], Hashable]


class Copies:
    """The least recently read go first. The latest stays, however large it is."""

    def __init__(self, download: Download) -> None:
        self.download = download
        self._sizes: OrderedDict[ref[LocalCopy], int] = OrderedDict()  # oldest first
        self._nbytes = 0
        # Those that went with their records, on any thread and under no lock.
        self._dead: list[ref[LocalCopy]] = []
        self._lock = threading.Lock()

    def note_read(self, copy: LocalCopy, size: int) -> None:
        dropped = []
        with self._lock:
            while self._dead:
                self._nbytes -= self._sizes.pop(self._dead.pop(), 0)
            self._nbytes += size - self._sizes.pop(ref(copy), 0)
            self._sizes[ref(copy, self._dead.append)] = size
            while len(self._sizes) > 1 and (
                self._nbytes > MOST_BYTES or len(self._sizes) > most_held()
            ):
                oldest, its_size = self._sizes.popitem(last=False)
                self._nbytes -= its_size
                dropped.append(oldest())
        for one in filter(None, dropped):
            one.release()


class LocalCopy(File):
    """An object, in a nameless file that a crash cannot leave behind."""

    def __init__(self, name: str, key: str, copies: Copies) -> None:
        super().__init__(name, PurePosixPath(key))
        self._version: Hashable = None  # of the last download
        self._copies = copies

    def hold(self) -> None:
        """By the time that a name is switched, the bucket has lost its old object."""

    @contextmanager
    def open(self) -> Iterator[int]:
        with super().open() as descriptor:
            self._copies.note_read(self, os.fstat(descriptor).st_size)
            yield descriptor

    def version(self, descriptor: int) -> Hashable:
        return self._version

    def _open(self) -> int:
        try:
            with tempfile.TemporaryFile() as file:
                self._version = self._copies.download(str(self.path), file)
                if self._version is not None:
                    file.flush()
                    self._keep(os.dup(file.fileno()))
                    return os.dup(file.fileno())
        except OSError as error:
            reason = f"cannot be copied from the bucket: {error.strerror}; check TMPDIR"
            raise GemmserveError(f"{self.name} {reason}", "store_down") from error
        raise FileNotFoundError(self.path)
