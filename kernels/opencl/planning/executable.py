"""A program, planned for one device."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from gemmserve.kernels.backend import NotFiniteError, Timing, WeightCache
from gemmserve.kernels.buffers import Array
from gemmserve.kernels.opencl.planning.builder import ScheduleBuilder
from gemmserve.kernels.opencl.planning.steps import plan_step
from gemmserve.kernels.opencl.runtime.context import Context
from gemmserve.kernels.opencl.runtime.errors import translated_errors
from gemmserve.kernels.opencl.runtime.streams import NO_FAILURE, Events, seconds_between
from gemmserve.kernels.program import Program


class OpenClExecutable:
    def __init__(self, context: Context, program: Program, cache: WeightCache) -> None:
        with context.streams.making_room():
            builder = ScheduleBuilder(context, program, cache)
            self.kernels = [plan_step(builder, step) for step in program.steps]
            self.schedule = builder.finish()
        self.nbytes = builder.own_bytes
        self._streams, self._labels, self._cached = context.streams, builder.labels, builder.cached
        self._outputs = [(buffer.shape, buffer.dtype) for buffer in program.outputs]

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        return self._run(inputs)[0]

    def run_timed(self, inputs: Sequence[Array]) -> tuple[list[Array], Timing]:
        outputs, events = self._run(inputs)
        with translated_errors():
            transfer = sum(seconds_between(event, event) for event in events.transfers)
        return outputs, Timing(transfer, events.kernel_seconds)

    def _run(self, inputs: Sequence[Array]) -> tuple[list[Array], Events]:
        if not self.schedule.launches:
            return [], Events([], 0.0)
        outputs = [np.empty(shape, dtype) for shape, dtype in self._outputs]
        failure = [np.empty_like(NO_FAILURE)] if self._labels else []
        with self._streams.borrow() as stream:
            events = stream.run(self.schedule, inputs, outputs + failure)
        if failure and (number := failure[0][0]) != NO_FAILURE[0]:
            raise NotFiniteError(self._labels[number])
        return outputs, events
