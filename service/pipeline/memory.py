"""The memory that requests may hold, and keeping the allocator from holding more."""

from __future__ import annotations

import ctypes

from gemmserve.engine.store.mapping import FileMap
from gemmserve.kernels.host import default_threads

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8
_MOST_ARENAS = 16
_LIBC = ctypes.CDLL(None)
_IS_GLIBC = hasattr(_LIBC, "malloc_trim")


class Budget:
    """The bytes that requests in progress may hold. Only the event loop touches it."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.reserved = 0
        self.unused = 0  # of those, by gRPC streams for messages that may never come


def share_arenas() -> None:
    """Or each thread would keep what it frees for itself. Call this before any is started.

    With fewer, the threads of a tokenizer would queue for them, and be several times as slow.
    """
    if _IS_GLIBC:
        _LIBC.mallopt(_M_ARENA_MAX, max(min(default_threads() - 1, _MOST_ARENAS), 1))


def keep_freed() -> None:
    """Until a lull. New pages for a large body take longer than a GPU does to compute on it."""
    if _IS_GLIBC:
        _LIBC.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        _LIBC.mallopt(_M_TRIM_THRESHOLD, 256 << 20)


def give_back() -> None:
    """Returns free pages to the system. Using them again is slow, so this is for a lull."""
    FileMap.release_all()
    trim_heap()


def trim_heap() -> None:
    if _IS_GLIBC:
        _LIBC.malloc_trim(0)
