"""One request on its way through the device manager."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextvars import Context, copy_context
from dataclasses import dataclass, field

import numpy as np

from gemmserve.engine.compile.plan import Plan
from gemmserve.engine.errors import GemmserveError
from gemmserve.engine.tensors.tensor import Tensor
from gemmserve.kernels.buffers import Array

_COMPARED_AT_MOST = 1 << 16  # bytes of an inline bias or the like


@dataclass(eq=False, slots=True)
class Job:
    plan: Plan
    inputs: list[Array]
    deadline: float = math.inf  # by time.perf_counter
    # Called once, on any thread, when `outputs` or `error` is final.
    on_done: Callable[[], object] = lambda: None
    context: Context = field(default_factory=copy_context)  # its owner's, for the log

    done: bool = False
    error: Exception | None = None
    outputs: list[Array] = field(default_factory=list)
    device: str = "none"
    kernel: str = ""
    executions: float = 0.0  # the requests of a batch share one
    # Seconds
    queue: float = 0.0
    prepare: float = 0.0
    transfer: float = 0.0
    run: float = 0.0

    # The manager's own
    cost: float = 0.0  # forecast seconds of what remains
    waiting_since: float = 0.0
    rows_done: int = 0
    dropped: GemmserveError | None = None  # why its results are unwanted
    on_dropped: Callable[[], object] | None = None  # set while it runs
    passed_over: tuple[str, ...] = ()  # devices that could not run it

    def finish(self, error: Exception | None = None) -> None:
        self.error, self.done, self.inputs = error, True, []
        self.on_done()

    def results(self) -> dict[str, Tensor]:
        if self.error is not None:
            raise self.error
        return self.plan.tensors(self.outputs)

    def can_join(self, other: Job) -> bool:
        """Whether the two differ only in their rows."""
        ours, theirs = self.plan, other.plan
        if not ours.row_fields or self.rows_done or other.rows_done:
            return False
        if ours is not theirs and (not theirs.row_fields or ours.family != theirs.family):
            return False
        return all(
            mine.nbytes <= _COMPARED_AT_MOST and mine.tobytes() == other.inputs[index].tobytes()
            for index, mine in enumerate(self.inputs)
            if index not in ours.row_inputs
        )

    def sliced_inputs(self, rows: int) -> list[Array]:
        """The inputs for the next `rows` rows."""
        span, by_rows = slice(self.rows_done, self.rows_done + rows), self.plan.row_inputs
        return [data[span] if i in by_rows else data for i, data in enumerate(self.inputs)]

    def keep_slice(self, outputs: list[Array]) -> None:
        if not self.rows_done:
            self.outputs = [np.empty(info.shape, info.dtype) for info in self.plan.results.values()]
        for whole, part in zip(self.outputs, outputs, strict=True):
            whole[self.rows_done : self.rows_done + len(part)] = part
        self.rows_done += len(outputs[0])


def joined_inputs(jobs: list[Job]) -> list[Array]:
    first = jobs[0]
    return [
        np.concatenate([job.inputs[i] for job in jobs]) if i in first.plan.row_inputs else data
        for i, data in enumerate(first.inputs)
    ]


def share_outputs(jobs: list[Job], outputs: list[Array]) -> None:
    start = 0
    for job in jobs:
        # Copies, so that nobody's result holds on to the rows of others.
        job.outputs = [whole[start : start + job.plan.rows].copy() for whole in outputs]
        start += job.plan.rows
