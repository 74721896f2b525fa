"""Transfers through pinned memory, which a GPU copies at full speed while it computes."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass, field

import numpy as np
import pyopencl as cl

from gemmserve.kernels.buffers import Array
from gemmserve.kernels.opencl.runtime.pinned import PinnedHeap, pin

_HALF_BYTES = 2 << 20
# One core copies at a fraction of the bus's speed, so several share a large array.
_MOST_CHANNELS = min(os.cpu_count() or 1, 3)
_LEAST_SHARE_BYTES = 4 << 20


def downloads_without_waiting(arrays: Sequence[Array]) -> bool:
    """Whether they all fit in one half."""
    return sum(array.nbytes + 64 for array in arrays) <= _HALF_BYTES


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


class _Channel:
    """Two halves take turns: the host fills or empties one while the device works on the other."""

    def __init__(self, queue: cl.CommandQueue) -> None:
        self._queue = queue
        self._halves = [_Half(half) for half in pin(queue, 2 * _HALF_BYTES).reshape(2, -1)]
        self._transfers: list[cl.Event] = []

    def upload(self, buffer: cl.Buffer, data: Array, start: int) -> None:
        for offset, piece, pinned in self._pieces(data, start):
            pinned[:] = piece
            self._note(
                cl.enqueue_copy(self._queue, buffer, pinned, dst_offset=offset, is_blocking=False)
            )

    def upload_pinned(self, buffer: cl.Buffer, array: Array) -> None:
        self._note(cl.enqueue_copy(self._queue, buffer, array, is_blocking=False))

    def download(self, buffer: cl.Buffer, data: Array, start: int) -> None:
        for offset, piece, pinned in self._pieces(data, start):
            self._halves[0].arrivals.append((piece, pinned))
            self._note(
                cl.enqueue_copy(self._queue, pinned, buffer, src_offset=offset, is_blocking=False)
            )

    def download_now(self, buffer: cl.Buffer, data: Array, start: int) -> None:
        self.download(buffer, data, start)
        self._settle()

    def finish(self) -> list[cl.Event]:
        self._settle()
        transfers, self._transfers = self._transfers, []
        return transfers

    def _settle(self) -> None:
        for half in reversed(self._halves):
            half.settle()

    def _note(self, transfer: cl.Event) -> None:
        self._halves[0].last_transfer = transfer
        self._transfers.append(transfer)

    def _pieces(self, data: Array, start: int) -> Iterator[tuple[int, Array, Array]]:
        for offset in range(0, len(data), _HALF_BYTES):
            piece = data[offset : offset + _HALF_BYTES]
            if self._halves[0].used + len(piece) > _HALF_BYTES:
                self._queue.flush()
                self._halves.reverse()
                self._halves[0].settle()
            half = self._halves[0]
            place, half.used = half.used, half.used + (len(piece) + 63) // 64 * 64
            yield start + offset, piece, half.memory[place : place + len(piece)]


_Move = Callable[[_Channel, cl.Buffer, Array, int], None]


class Staging:
    """The transfers of one queue. Channels and their threads are made when first needed."""

    def __init__(self, queue: cl.CommandQueue, heap: PinnedHeap) -> None:
        self._queue, self._heap = queue, heap
        self._channels = [_Channel(queue)]
        self._helpers = ThreadPoolExecutor(_MOST_CHANNELS, "transfer")

    def upload(self, buffer: cl.Buffer, array: Array) -> None:
        if self._heap.holds(array):
            self._channels[0].upload_pinned(buffer, array)
        else:
            self._move(_Channel.upload, _Channel.upload, buffer, array)

    def download(self, array: Array, buffer: cl.Buffer) -> None:
        """The array is filled by the time `finish` returns."""
        self._move(_Channel.download, _Channel.download_now, buffer, array)

    def finish(self) -> list[cl.Event]:
        """Completes all transfers, and returns their events."""
        return [transfer for channel in self._channels for transfer in channel.finish()]

    def _move(self, whole: _Move, part: _Move, buffer: cl.Buffer, array: Array) -> None:
        data = array.reshape(-1).view(np.uint8)
        count = min(len(data) // _LEAST_SHARE_BYTES, _MOST_CHANNELS)
        if count < 2:
            whole(self._channels[0], buffer, data, 0)
            return
        self._channels += [_Channel(self._queue) for _ in range(count - len(self._channels))]
        size = -(-len(data) // (count * 4096)) * 4096
        others = [
            self._helpers.submit(part, channel, buffer, data[start : start + size], start)
            for channel, start in zip(
                self._channels[1:], range(size, len(data), size), strict=False
            )
        ]
        try:
            part(self._channels[0], buffer, data[:size], 0)
        finally:
            wait(others)
        for other in others:
            other.result()
