"""Transfers through pinned memory, which a GPU copies at full speed while it computes."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import cast

import numpy as np
import pyopencl as cl

from gemmserve.kernels.buffers import UINT8, Array

_HALF_BYTES = 2 << 20


@dataclass
class _Half:
    memory: Array
    used: int = 0
    last_transfer: cl.Event | None = None
    arrivals: list[tuple[Array, Array]] = field(default_factory=list)  # destination, source

    def settle(self) -> None:
        """Waits until the device is done with it, and hands over what was downloaded."""
        if self.last_transfer is not None:
            self.last_transfer.wait()
        for destination, source in self.arrivals:
            destination[:] = source
        self.used, self.last_transfer, self.arrivals = 0, None, []


class Staging:
    """Two halves take turns: the host fills or empties one while the device works on the other."""

    def __init__(self, queue: cl.CommandQueue) -> None:
        self._queue = queue
        buffer = cl.Buffer(queue.context, cl.mem_flags.ALLOC_HOST_PTR, 2 * _HALF_BYTES)
        access = cast(cl.map_flags, cl.map_flags.READ | cl.map_flags.WRITE)
        memory, _ = cl.enqueue_map_buffer(queue, buffer, access, 0, (2, _HALF_BYTES), UINT8)
        self._halves = [_Half(half) for half in memory]
        self._transfers: list[cl.Event] = []

    def has_room(self, nbytes: int) -> bool:
        """Whether that much can be enqueued without waiting for the device."""
        return self._halves[0].used + nbytes <= _HALF_BYTES

    def upload(self, buffer: cl.Buffer, array: Array) -> None:
        for offset, piece, pinned in self._pieces(array):
            pinned[:] = piece
            self._note(
                cl.enqueue_copy(self._queue, buffer, pinned, dst_offset=offset, is_blocking=False)
            )

    def download(self, array: Array, buffer: cl.Buffer) -> None:
        """The array is filled by the time `finish` returns."""
        for offset, piece, pinned in self._pieces(array):
            self._halves[0].arrivals.append((piece, pinned))
            self._note(
                cl.enqueue_copy(self._queue, pinned, buffer, src_offset=offset, is_blocking=False)
            )

    def finish(self) -> list[cl.Event]:
        """Completes all transfers, and returns their events."""
        for half in reversed(self._halves):
            half.settle()
        transfers, self._transfers = self._transfers, []
        return transfers

    def _note(self, transfer: cl.Event) -> None:
        self._halves[0].last_transfer = transfer
        self._transfers.append(transfer)

    def _pieces(self, array: Array) -> Iterator[tuple[int, Array, Array]]:
        data = array.reshape(-1).view(np.uint8)
        for offset in range(0, len(data), _HALF_BYTES):
            piece = data[offset : offset + _HALF_BYTES]
            if not self.has_room(len(piece)):
                self._queue.flush()
                self._halves.reverse()
                self._halves[0].settle()
            half = self._halves[0]
            start, half.used = half.used, half.used + (len(piece) + 63) // 64 * 64
            yield offset, piece, half.memory[start : start + len(piece)]
