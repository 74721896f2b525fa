"""A program, planned for one device."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from gemmserve.kernels.backend import StopFlag, StoppedError, Timing, WeightCache
from gemmserve.kernels.buffers import Array
from gemmserve.kernels.opencl.planning.builder import ScheduleBuilder
from gemmserve.kernels.opencl.planning.steps import plan_step
from gemmserve.kernels.opencl.runtime.context import Context
from gemmserve.kernels.opencl.runtime.errors import translated_errors
from gemmserve.kernels.opencl.runtime.launch import Live
from gemmserve.kernels.opencl.runtime.streams import NO_FAILURE, Events, seconds_between
from gemmserve.kernels.program import Program

_BYTES_PER_LAUNCH = 12 << 10  # its kernel and arguments on the host, as measured with PoCL


class OpenClExecutable:
    def __init__(self, context: Context, program: Program, cache: WeightCache) -> None:
        with context.streams.making_room():
            builder = ScheduleBuilder(context, program, cache)
            self.kernels = [plan_step(builder, step) for step in program.steps]
            self.schedule = builder.finish()
        self.nbytes = builder.own_bytes + _BYTES_PER_LAUNCH * len(self.schedule.launches)
        self._streams, self._cached = context.streams, builder.cached
        self._failures = builder.failures
        self._program = replace(program, steps=())  # the steps may hold weights

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        return self._run(inputs, None)[0]

    def run_timed(
        self, inputs: Sequence[Array], stop: StopFlag | None = None
    ) -> tuple[list[Array], Timing]:
        outputs, events = self._run(inputs, stop)
        with translated_errors():
            transfer = sum(seconds_between(event, event) for event in events.transfers)
        return outputs, Timing(transfer, events.kernel_seconds)

    def _run(self, inputs: Sequence[Array], stop: StopFlag | None) -> tuple[list[Array], Events]:
        if stop is not None and stop.is_set():
            raise StoppedError
        if not self.schedule.launches:
            return [], Events([], 0.0)
        program = self._program
        live = Live(program.extents, program.live_counts(inputs))
        outputs = [np.empty(program.live_shape(b, live.counts), b.dtype) for b in program.outputs]
        failure = [np.empty_like(NO_FAILURE)] if self._failures else []
        with self._streams.borrow() as stream:
            events = stream.run(self.schedule, live, inputs, outputs + failure, stop)
        if events is None:
            raise StoppedError
        if failure and (number := failure[0][0]) != NO_FAILURE[0]:
            raise self._failures[number]()
        return outputs, events
