"""Page-locked memory of the host, which a GPU reads and writes at the full speed of its bus."""

from __future__ import annotations

import threading
import weakref
from contextlib import suppress
from typing import cast

import numpy as np
import pyopencl as cl

from gemmserve.kernels.buffers import UINT8, Array
from gemmserve.kernels.cpu._native import address_of

_HEAP_BYTES, _PAGE = 128 << 20, 4096


def pin(queue: cl.CommandQueue, nbytes: int) -> Array:
    buffer = cl.Buffer(queue.context, cl.mem_flags.ALLOC_HOST_PTR, nbytes)
    access = cast(cl.map_flags, cl.map_flags.READ | cl.map_flags.WRITE)
    return cast(Array, cl.enqueue_map_buffer(queue, buffer, access, 0, (nbytes,), UINT8)[0])


class PinnedHeap:
    """For large inputs, which then reach the device without a further copy.

    Locking pages takes far longer than copying them, so it locks one block, when first asked.
    """

    def __init__(self, context: cl.Context) -> None:
        self._context = context
        self._memory: Array | None = None
        self._addresses = range(0)
        self._taken: dict[int, int] = {}  # from each start to its end
        self._lock = threading.Lock()

    def take(self, nbytes: int) -> Array | None:
        """Bytes that come back with their last view, or None if there is no room."""
        with self._lock:
            if self._memory is None:
                self._memory = np.empty(0, UINT8)
                with suppress(cl.Error):  # a system may limit it
                    self._memory = pin(cl.CommandQueue(self._context), _HEAP_BYTES)
                    self._addresses = range(base := address_of(self._memory), base + _HEAP_BYTES)
            start = 0
            for first, end in sorted(self._taken.copy().items()):  # any thread may free one
                if first - start >= nbytes:
                    break
                start = end
            if start + nbytes > len(self._memory):
                return None
            self._taken[start] = start + -(-nbytes // _PAGE) * _PAGE
        # Views of a mere slice would refer to the whole block, and not keep the slice alive.
        array = np.frombuffer(self._memory[start : start + nbytes].data, UINT8)
        weakref.finalize(array, self._taken.pop, start)
        return array

    def holds(self, array: Array) -> bool:
        return address_of(array) in self._addresses
