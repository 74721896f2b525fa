"""Tensors that stay in their file, and take memory only where they are read."""

from __future__ import annotations

import mmap
import os
import re
from contextlib import suppress
from pathlib import Path

from gemmserve.engine.store.record import tensor_digest
from gemmserve.engine.tensors.safetensors import Entry
from gemmserve.engine.tensors.tensor import TensorInfo
from gemmserve.kernels.buffers import Array

_MOUNTS = Path("/proc/self/mountinfo")
_LOCAL = "bcachefs|btrfs|erofs|ext[234]|f2fs|overlay|squashfs|tmpfs|xfs|zfs"


class FileMap(mmap.mmap):
    """A whole file, which all of its members share: each map costs a descriptor."""

    _checked: set[tuple[Entry, str]]

    @classmethod
    def of(cls, descriptor: int) -> FileMap:
        mapped = cls(descriptor, 0, access=mmap.ACCESS_READ)
        mapped._checked = set()
        return mapped

    def view(self, entry: Entry, info: TensorInfo, digest: str) -> Array | None:
        """None unless those bytes have that digest. They are hashed only the first time."""
        if entry.offset + entry.nbytes > min(len(self), self.size()):
            return None
        data = entry.view(memoryview(self))
        if (entry, digest) not in self._checked:
            if tensor_digest(data, info) != digest:
                return None
            start = entry.offset - entry.offset % mmap.PAGESIZE
            self.madvise(mmap.MADV_DONTNEED, start, entry.offset + entry.nbytes - start)
            self._checked.add((entry, digest))
        return data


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
