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
from gemmserve.kernels.opencl.runtime.launch import FRESH_STATUS, NO_FAILURE, Live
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
        return self.run_timed(inputs)[0]

    def run_timed(
        self, inputs: Sequence[Array], stop: StopFlag | None = None
    ) -> tuple[list[Array], Timing]:
        if stop is not None and stop.is_set():
            raise StoppedError
        if not self.schedule.launches:
            return [], Timing(0.0, 0.0)
        program = self._program
        live = Live(program.extents, program.live_counts(inputs))
        outputs = [np.empty(program.live_shape(b, live.counts), b.dtype) for b in program.outputs]
        status = [np.empty_like(FRESH_STATUS)] if self.schedule.status else []
        with self._streams.borrow() as stream:
            timing = stream.run(self.schedule, live, inputs, outputs + status, stop)
        if timing is None:
            raise StoppedError
        if status and (number := status[0][0]) != NO_FAILURE:
            raise self._failures[number]()
        return outputs, timing
