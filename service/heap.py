"""Keeps the allocator from holding memory that no budget counts."""

from __future__ import annotations

import ctypes

_M_ARENA_MAX = -8
_LIBC = ctypes.CDLL(None)
_new_bytearray = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t)(
    ("PyByteArray_FromStringAndSize", ctypes.pythonapi)
)


def untouched(size: int) -> bytearray:
    """Room to be overwritten. Zeroing it would block, and growing it would leave holes behind."""
    room: bytearray = _new_bytearray(None, size)
    return room


def share_one_arena() -> None:
    """Or each thread would keep what it frees for itself. Call this before any is started."""
    if hasattr(_LIBC, "malloc_trim"):
        _LIBC.mallopt(_M_ARENA_MAX, 1)


def give_back() -> None:
    """Returns free pages to the system. Using them again is slow, so this is for a lull."""
    if hasattr(_LIBC, "malloc_trim"):
        _LIBC.malloc_trim(0)
