"""Keeps the allocator from holding memory that no budget counts."""

from __future__ import annotations

import ctypes

import numpy as np

_M_ARENA_MAX = -8
_LIBC = ctypes.CDLL(None)


def untouched(size: int) -> memoryview:
    """Room to be overwritten. Zeroing it would block, and growing it would leave holes behind."""
    return np.empty(size, np.uint8).data


def share_one_arena() -> None:
    """Or each thread would keep what it frees for itself. Call this before any is started."""
    if hasattr(_LIBC, "malloc_trim"):
        _LIBC.mallopt(_M_ARENA_MAX, 1)


def give_back() -> None:
    """Returns free pages to the system. Using them again is slow, so this is for a lull."""
    if hasattr(_LIBC, "malloc_trim"):
        _LIBC.malloc_trim(0)
