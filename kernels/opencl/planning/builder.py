"""Collects the launches of a program's steps, and gives every buffer a place."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial
from typing import overload

from gemmserve.kernels.backend import BadValueError, DeviceMemoryError, NotFiniteError, WeightCache
from gemmserve.kernels.buffers import Array, Buffer, Constant
from gemmserve.kernels.opencl.planning.chains import Entry, Link, chained
from gemmserve.kernels.opencl.runtime.context import Context
from gemmserve.kernels.opencl.runtime.launch import (
    FRESH_STATUS,
    Launch,
    LiveLaunch,
    Memory,
    Region,
    Resident,
    Schedule,
    fixed,
)
from gemmserve.kernels.program import Program

# What even a weak device exceeds, in operations and in bytes a second.
_LEAST_OPERATIONS, _LEAST_BYTES = 1e9, 1e7
# A small buffer that lasts must not hold a large block, or each later step might need another.
_MOST_WASTE = 16


class _Packed:
    """Takes its memory only after a cache has counted it, and so has made room or refused."""

    def __init__(self, nbytes: int) -> None:
        self.nbytes = nbytes
        self.parts: Sequence[Resident] = ()
        self._lock = threading.Lock()

    def fill(self, prepare: Callable[[], list[Resident]]) -> Sequence[Resident]:
        with self._lock:
            self.parts = self.parts or prepare()
        return self.parts


class ScheduleBuilder:
    """Each buffer has a block of the arena to itself, from its first use to its last.

    Blocks are separate allocations rather than sub-buffers of one. NVIDIA's driver launches more
    slowly with overlapping sub-buffers, and can crash when they are released.
    """

    def __init__(self, context: Context, program: Program, cache: WeightCache) -> None:
        self.tuning = context.tuning
        self.failures: list[Callable[[], Exception]] = []  # by the number that a step reports
        self.own_bytes = 0
        self.cached: list[object] = []  # a cache counts an entry as in use while it is referred to
        self._context, self._program, self._cache = context, program, cache
        self._entries: list[Entry] = []

        self._step = 0
        self._last_failure: tuple[str, str] | None = None
        self._last_uses = {
            buffer.memory: index
            for index, step in enumerate(program.steps)
            for buffer in step.reads + step.writes
        }
        self._last_uses |= {buffer.memory: len(program.steps) for buffer in program.outputs}
        self._sizes: list[int] = []  # of each block
        self._taken_until: list[int] = []  # the last step that uses it
        self._regions: dict[object, Region] = {}
        self._status = self._take(FRESH_STATUS.nbytes, len(program.steps))
        self._inputs = tuple(
            self._region(buffer) if buffer.memory in self._last_uses else None
            for buffer in program.inputs
        )

    def scratch(self, nbytes: int) -> Region:
        """Memory that lasts until the end of the step."""
        return self._take(nbytes, self._step)

    def end_step(self) -> None:
        self._step += 1

    @overload
    def memory(self, buffer: Buffer) -> Memory: ...
    @overload
    def memory(self, buffer: Buffer | None) -> Memory | None: ...
    def memory(self, buffer: Buffer | None) -> Memory | None:
        if isinstance(buffer, Constant):
            return self._shared(
                buffer, "as is", [buffer.nbytes], lambda: [self._context.upload(buffer.load())]
            )[0]
        return None if buffer is None else self._region(buffer)

    def parameter(self, array: Array | None) -> Resident | None:
        """Puts something derived on the host on the device, for this program alone."""
        if array is None:
            return None
        self.own_bytes += array.nbytes
        return self._context.upload(array)

    def packed(
        self,
        buffer: Buffer,
        packing: Hashable,
        sizes: Sequence[int],
        pack: Callable[..., Iterable[Launch]],
    ) -> Sequence[Memory]:
        """Memories of these sizes, filled by the launches of `pack(source, *memories)`.

        Those run once for a constant, and as part of every run for any other buffer.
        """
        if not isinstance(buffer, Constant):
            regions = [self.scratch(size) for size in sizes]
            for launch in pack(self._region(buffer), *regions):
                self.add(fixed(launch))
            return regions

        def prepare() -> list[Resident]:
            parts = [self._context.allocate(size) for size in sizes]
            self._context.run_now(list(pack(self._context.upload(buffer.load()), *parts)))
            return parts

        return self._shared(buffer, packing, sizes, prepare)

    def failure(self, label: str, complaint: str = "") -> tuple[Region, int]:
        """Where a step reports a value that it refuses, and the number to report.

        Without a complaint, that is a float which it cannot quantize.
        """
        if (label, complaint) != self._last_failure:  # so that layers have equal records
            self._last_failure = label, complaint
            self.failures.append(
                partial(BadValueError, label, complaint)
                if complaint
                else partial(NotFiniteError, label)
            )
        return self._status, len(self.failures) - 1

    def add(self, launch: LiveLaunch, like: Hashable = None, link: Link | None = None) -> None:
        """Both options only save time.

        `like` is all that the launch follows from, but for its buffers and live counts. Layers that
        repeat are then sized once. `link` does the same work as a part of a chain.
        """
        if like is not None:
            step, extents = self._program.steps[self._step], self._program.extents
            like = like, tuple(extents.get(buffer.memory) for buffer in step.reads + step.writes)
        self._entries.append(Entry(launch, like, link))

    def finish(self) -> Schedule:
        if (largest := max(self._sizes)) > self._context.max_bytes:
            raise DeviceMemoryError(f"{largest} bytes are more than the device's largest block")
        seconds = self._program.operations / _LEAST_OPERATIONS + sum(self._sizes) / _LEAST_BYTES
        entries = chained(self._entries, self._program, self.tuning, self._status, self.parameter)
        firsts: dict[Hashable, int] = {}
        return Schedule(
            tuning=self.tuning,
            blocks=dict(sorted(enumerate(self._sizes), key=lambda item: -item[1])),
            inputs=self._inputs,
            launches=tuple(entry.launch for entry in entries),
            outputs=tuple(self._region(buffer) for buffer in self._program.outputs),
            most_seconds=seconds,
            status=self._status if self.failures else None,
            twins=tuple(firsts.setdefault(e.like or i, i) for i, e in enumerate(entries)),
        )

    def _region(self, buffer: Buffer) -> Region:
        if buffer.memory not in self._regions:
            self._regions[buffer.memory] = self._take(buffer.nbytes, self._last_uses[buffer.memory])
        return self._regions[buffer.memory]

    def _take(self, nbytes: int, until: int) -> Region:
        """The free block that has to grow least, and then wastes least; or else a new one."""
        sizes = self._sizes
        free = [block for block, last in enumerate(self._taken_until) if last < self._step]
        if until > self._step + 1:
            free = [block for block in free if sizes[block] <= _MOST_WASTE * nbytes]
        if not free:
            free = [len(sizes)]
            sizes.append(0)
            self._taken_until.append(until)
        block = min(free, key=lambda block: (max(nbytes - sizes[block], 0), sizes[block]))
        sizes[block], self._taken_until[block] = max(sizes[block], nbytes), until
        return Region(block, nbytes)

    def _shared(
        self,
        constant: Constant,
        packing: Hashable,
        sizes: Sequence[int],
        prepare: Callable[[], list[Resident]],
    ) -> Sequence[Memory]:
        key = (constant.key, self._context.token, packing)
        entry = self._cache.get(key, lambda: _Packed(sum(sizes)))
        self.cached.append(entry)
        return entry.fill(prepare)
