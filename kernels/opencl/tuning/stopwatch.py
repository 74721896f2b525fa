"""Times steps by the device's own clock, without the host's share."""

from __future__ import annotations

import statistics
import time
from collections.abc import Sequence

import numpy as np

from gemmserve.kernels.backend import KeepingCache
from gemmserve.kernels.buffers import FLOAT32, Buffer, Constant, DType
from gemmserve.kernels.opencl.planning.executable import OpenClExecutable
from gemmserve.kernels.opencl.runtime.context import Context
from gemmserve.kernels.opencl.runtime.launch import ALL_LIVE
from gemmserve.kernels.program import Program
from gemmserve.kernels.stage import FloatStage
from gemmserve.kernels.steps import Copy, Gemm, Step

_HEAD_START_SECONDS = 5e-4  # in which a slow host enqueues 30 launches


def zeros(dtype: DType, *shape: int) -> Constant:
    return Constant(dtype, shape, ("zeros", dtype, shape), lambda: np.zeros(shape, dtype))


class Stopwatch:
    """What it times is enqueued behind other work, so that the device never waits for the host.

    The time runs from the end of that work to the start of a further kernel.
    """

    def __init__(self, context: Context) -> None:
        self.cache, self._context = KeepingCache(), context
        copy = Copy(input=zeros(FLOAT32, 1), strides=(1,), output=Buffer(FLOAT32, (1,)))
        self._end_mark = self.compile([copy])
        for size in (128, 256, 512, 1024, 1536, 2048, 2560, 3072):
            square = zeros(FLOAT32, 1, size, size)
            output = Buffer(FLOAT32, square.shape)
            step = Gemm(input=square, weights=square, stage=FloatStage(), output=output)
            self._head_start = self.compile([step])
            if min(self._head_start.run_timed([])[1].run for _ in range(2)) > _HEAD_START_SECONDS:
                break

    def compile(self, steps: Sequence[Step], context: Context | None = None) -> OpenClExecutable:
        """Steps on constants. `context` may be its own with other tiles."""
        return OpenClExecutable(context or self._context, Program((), (), tuple(steps)), self.cache)

    def seconds(self, executable: OpenClExecutable, rounds: int, rest: float = 0.0) -> float:
        """The median of that many runs after a first, idle between for `rest` times as long."""
        schedules = self._head_start.schedule, executable.schedule, self._end_mark.schedule
        times = []
        with self._context.streams.borrow() as stream:
            for schedule in schedules:  # the arena grows here, and not between them
                stream.bind(schedule, ALL_LIVE)
            head_start, timed, end_mark = (stream.bind(each, ALL_LIVE) for each in schedules)
            for _ in range(rounds + 1):
                *_, before = head_start.enqueue()
                timed.enqueue_unwatched()
                (after,) = end_mark.enqueue()
                after.wait()
                times.append((after.profile.start - before.profile.end) * 1e-9)
                time.sleep(rest * times[-1])
        return statistics.median(times[1:])
