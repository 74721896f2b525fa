"""Keeps glibc from holding on to freed memory, which no budget counts."""

from __future__ import annotations

import ctypes

_M_ARENA_MAX = -8
_LIBC = ctypes.CDLL(None)


def share_one_arena() -> None:
    """Or each thread would keep what it frees for itself. Call this before any is started."""
    if hasattr(_LIBC, "malloc_trim"):
        _LIBC.mallopt(_M_ARENA_MAX, 1)


def give_back() -> None:
    """Returns free pages to the system. Using them again is slow, so this is for a lull."""
    if hasattr(_LIBC, "malloc_trim"):
        _LIBC.malloc_trim(0)
