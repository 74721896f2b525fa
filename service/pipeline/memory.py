"""The memory that requests may hold, and keeping the allocator from holding more."""

from __future__ import annotations

import ctypes

from gemmserve.engine.store.mapping import FileMap

_M_ARENA_MAX = -8
_LIBC = ctypes.CDLL(None)
_IS_GLIBC = hasattr(_LIBC, "malloc_trim")


class Budget:
    """The bytes that requests in progress may hold. Only the event loop touches it."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.reserved = 0


def share_one_arena() -> None:
    """Or each thread would keep what it frees for itself. Call this before any is started."""
    if _IS_GLIBC:
        _LIBC.mallopt(_M_ARENA_MAX, 1)


def give_back() -> None:
    """Returns free pages to the system. Using them again is slow, so this is for a lull."""
    FileMap.release_all()
    if _IS_GLIBC:
        _LIBC.malloc_trim(0)
