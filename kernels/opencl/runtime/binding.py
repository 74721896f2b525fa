"""A schedule as kernels whose buffers are set, and the commands that launch them."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import pyopencl as cl

from gemmserve.kernels.opencl.runtime import commands
from gemmserve.kernels.opencl.runtime.launch import Launch, Live, Region, Schedule
from gemmserve.kernels.opencl.source.modules import Module

# Sizing a launch takes several times as long as a short one runs, and queries have few lengths.
_SIZES_KEPT = 128


class _Call:
    """One kernel with its own buffers."""

    def __init__(self, program: cl.Program, launch: Launch) -> None:
        self._kernel, self._buffers = cl.Kernel(program, launch.kernel), launch.buffers
        self.handle = commands.handle_of(self._kernel)

    def attach(self, blocks: Mapping[int, cl.Buffer]) -> None:
        for index, memory in enumerate(self._buffers):
            if isinstance(memory, Region):
                self._kernel.set_arg(index, blocks[memory.block])
            else:
                self._kernel.set_arg(index, memory.buffer if memory else None)


class _Sized(NamedTuple):
    """What twins share."""

    launch: Launch
    calls: dict[int, _Call]  # of its kernel, by place in the schedule
    rest: bytes  # of its command


class Sizing:
    """A schedule's launches for some live counts."""

    def __init__(self, parts: list[tuple[_Call, _Sized]], piece_work: float) -> None:
        self.parts = parts
        self.is_long = sum(one.launch.tasks * one.launch.work for _, one in parts) > piece_work
        self.seconds: float | None = None  # that its kernels took last time

    def commands(self, first: int = 0, end: int | None = None) -> bytes:
        return b"".join([call.handle + sized.rest for call, sized in self.parts[first:end]])


class Binding:
    """It is attached to memory, and then sized for live counts. Either lasts until it changes."""

    sizing: Sizing

    def __init__(
        self, schedule: Schedule, programs: Mapping[Module, cl.Program], queue: cl.CommandQueue
    ) -> None:
        self._programs, self._queue = programs, queue
        self._launches, self._tuning = schedule.launches, schedule.tuning
        self._twins = schedule.twins or range(len(schedule.launches))
        # A place may have several kernels, since the live counts decide a product's tile.
        self._calls: dict[tuple[Module, str], dict[int, _Call]] = {}
        self._sizings: dict[tuple[int, ...], Sizing] = {}  # by live counts, the latest last
        self.blocks: dict[int, cl.Buffer] = {}
        self.is_attached = False
        self.nbytes = sum(schedule.blocks.values())

    def attach(self, blocks: dict[int, cl.Buffer]) -> None:
        for calls in self._calls.values():
            for call in calls.values():
                call.attach(blocks)
        self.blocks, self.is_attached = blocks, True

    def detach(self) -> None:
        self.blocks, self.is_attached = {}, False

    def resize(self, live: Live) -> None:
        key = tuple(live.counts.values())
        self.sizing = self._sizings.pop(key) if key in self._sizings else self._size(live)
        self._sizings[key] = self.sizing
        if len(self._sizings) > _SIZES_KEPT:
            del self._sizings[next(iter(self._sizings))]

    def enqueue(self) -> Iterator[cl.Event]:
        """Pauses with an event after the first kernel, each piece's worth of work, and the last."""
        if self.sizing.is_long:
            yield from self._enqueue_in_pieces()
            return
        yield commands.start(self._queue, self.sizing.commands(0, 1))
        if rest := self.sizing.commands(1):
            yield commands.start(self._queue, rest)

    def enqueue_unwatched(self) -> None:
        """With as few events as a run needs between its ends. Each holds up the device too."""
        if self.sizing.is_long:
            list(self._enqueue_in_pieces())
        else:
            commands.enqueue(self._queue, self.sizing.commands())

    def _size(self, live: Live) -> Sizing:
        firsts: dict[int, _Sized] = {}
        parts = []
        for place, twin in enumerate(self._twins):
            if twin == place and (launch := self._launches[place](live)).items(launch.tasks):
                calls = self._calls.setdefault((launch.module, launch.kernel), {})
                firsts[place] = _Sized(launch, calls, commands.covering(launch, 0, launch.tasks))
            if sized := firsts.get(twin):
                if place not in sized.calls:
                    call = _Call(self._programs[sized.launch.module], self._launches[place](live))
                    call.attach(self.blocks)
                    sized.calls[place] = call
                parts.append((sized.calls[place], sized))
        return Sizing(parts, self._tuning.piece_work)

    def _enqueue_in_pieces(self) -> Iterator[cl.Event]:
        unwatched, limit = math.inf, self._tuning.piece_work
        waiting: list[bytes] = []

        def start() -> cl.Event:
            event = commands.start(self._queue, b"".join(waiting))
            waiting.clear()
            return event

        for call, (launch, _, rest) in self.sizing.parts:
            if (work := launch.tasks * launch.work) > limit:
                size = launch.tasks_per_piece(self._tuning)
                for first in range(0, launch.tasks, size):
                    end = min(first + size, launch.tasks)
                    waiting += call.handle, commands.covering(launch, first, end)
                    yield start()
                unwatched = 0.0
            else:
                waiting += call.handle, rest
                if (unwatched := unwatched + work) > limit:
                    yield start()
                    unwatched = 0.0
        if waiting:
            yield start()
