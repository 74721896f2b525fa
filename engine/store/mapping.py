"""Tensors that stay in their file, and take memory only where they are read."""

from __future__ import annotations

import mmap
import os
import re
import weakref
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import ClassVar

from gemmserve.engine.store.record import pieces_digest
from gemmserve.engine.tensors.safetensors import Entry
from gemmserve.engine.tensors.tensor import TensorInfo
from gemmserve.kernels.buffers import Array

_MOUNTS = Path("/proc/self/mountinfo")
_LOCAL = "bcachefs|btrfs|erofs|ext[234]|f2fs|overlay|squashfs|tmpfs|xfs|zfs"
_HUGE_PAGE = 2 << 20  # reading one byte may make so many resident


class FileMap(mmap.mmap):
    """A whole file, which all of its members share: each map costs a descriptor."""

    _all: ClassVar[list[weakref.ref[FileMap]]] = []
    _checked: set[tuple[Entry, str]]

    @classmethod
    def of(cls, descriptor: int) -> FileMap:
        mapped = cls(descriptor, 0, access=mmap.ACCESS_READ)
        mapped._checked = set()
        cls._all.append(weakref.ref(mapped, cls._all.remove))
        return mapped

    @classmethod
    def release_all(cls) -> None:
        """What has been read stops being resident. The system's cache keeps it while it can."""
        for reference in cls._all.copy():
            if (mapped := reference()) is not None:
                mapped._release(0, len(mapped))

    def view(self, entry: Entry, info: TensorInfo, digest: str) -> Array | None:
        """None unless those bytes have that digest. They are hashed only the first time."""
        if entry.offset + entry.nbytes > min(len(self), self.size()):
            return None
        start, end = entry.offset, entry.offset + entry.nbytes
        if (entry, digest) not in self._checked:
            if pieces_digest(self._pieces(start, end), info) != digest:
                return None
            self._checked.add((entry, digest))
        data = entry.view(memoryview(self))
        weakref.finalize(data, self._release, start, end)  # most are dropped once they are packed
        return data

    def _pieces(self, start: int, end: int) -> Iterator[memoryview]:
        """Each is resident only until the next is taken."""
        for first in range(start, end, _HUGE_PAGE):
            last = min(first + _HUGE_PAGE, end)
            yield memoryview(self)[first:last]
            self._release(first, last)

    def _release(self, start: int, end: int) -> None:
        start -= start % _HUGE_PAGE
        if start < len(self):
            self.madvise(mmap.MADV_DONTNEED, start, end - start + -end % _HUGE_PAGE)


def can_map(descriptor: int) -> bool:
    """On a network file system, reading a map kills the process if another machine has replaced
    the file.
    """
    with suppress(OSError):
        details = Path(f"/proc/self/fdinfo/{descriptor}").read_bytes()
        mount = int(details.partition(b"mnt_id:")[2].split()[0])
        mounts = os.fsdecode(_MOUNTS.read_bytes())
        return bool(re.search(rf"^{mount} .* - ({_LOCAL}) ", mounts, re.MULTILINE))
    return False
