"""The device memory of one stream, which all schedules that run on it share."""

from __future__ import annotations

import time
from collections.abc import Mapping

import pyopencl as cl

_LEAST_BLOCK_BYTES = 1 << 16


class Arena:
    """Its largest block serves a schedule's largest, and so on down."""

    def __init__(self, context: cl.Context) -> None:
        self._context = context
        self._blocks: list[cl.Buffer] = []
        self.nbytes = 0
        self.needed_at = 0.0  # when a run last used a fair share of it

    def provide(self, sizes: Mapping[int, int]) -> tuple[dict[int, cl.Buffer], bool]:
        """The blocks, and whether any had to be replaced by a larger one."""
        replaced = False
        for rank, nbytes in enumerate(sizes.values()):
            if rank == len(self._blocks):
                self._blocks.append(self._allocate(nbytes))
            elif self._blocks[rank].size < nbytes:
                self._blocks[rank], replaced = self._allocate(nbytes), True
        self.nbytes = sum(block.size for block in self._blocks)
        return dict(zip(sizes, self._blocks, strict=False)), replaced

    def note_use(self, nbytes: int) -> None:
        if 4 * nbytes > self.nbytes:
            self.needed_at = time.monotonic()

    def clear(self) -> None:
        self._blocks, self.nbytes = [], 0

    def _allocate(self, nbytes: int) -> cl.Buffer:
        size = with_headroom(nbytes, self._context.devices[0].max_mem_alloc_size)
        return cl.Buffer(self._context, cl.mem_flags.READ_WRITE, size)


def with_headroom(nbytes: int, limit: int) -> int:
    """Growing is slow, so sizes come in steps of up to a quarter."""
    step = max(1 << nbytes.bit_length() >> 3, _LEAST_BLOCK_BYTES)
    return max(nbytes, min(-(-nbytes // step) * step, limit))
