"""One request on its way through the device manager."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextvars import Context, copy_context
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from gemmserve.engine.compile.plan import Plan
from gemmserve.engine.errors import GemmserveError
from gemmserve.engine.runtime.device import Device
from gemmserve.engine.runtime.plans import PlanCache
from gemmserve.engine.tensors.tensor import Tensor
from gemmserve.kernels.buffers import Array
from gemmserve.kernels.cpu import concatenate

TURN = 0.1  # seconds: the most that a batch, or one slice of a long job, should take
_SLICE_OVERHEAD = 0.05  # the share of a long job that slicing it may add
_COMPARED_AT_MOST = 1 << 16  # bytes of an inline bias or the like


class Run(NamedTuple):
    """What a device is given: a job, a slice of one, or a batch of several."""

    plan: Plan
    inputs: list[Array]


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

    @property
    def turn_cost(self) -> float:
        """About how long it would hold up a shorter job."""
        rows = self.plan.rows - self.rows_done
        return min(self.cost, max(TURN, self.cost / max(rows, 1)))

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

    def batch_share(self, device: Device) -> float:
        """The share of a batch that it takes."""
        return device.batch_share(self.plan)

    def joined(self, jobs: Sequence[Job], device: Device, plans: PlanCache) -> Run:
        """A batch, of which this job is the first."""
        inputs = [
            _stacked([job.inputs[i] for job in jobs], device) if i in self.plan.row_inputs else data
            for i, data in enumerate(self.inputs)
        ]
        return Run(plans.resized(self.plan, sum(job.plan.rows for job in jobs)), inputs)

    def next_slice(self, device: Device, plans: PlanCache) -> Run:
        """The rows for one turn, which may be all of them."""
        plan, left = self.plan, self.plan.rows - self.rows_done
        # A job that never waited runs on its owner's thread, which has nothing else to do.
        rows = min(left, _rows_per_turn(device, plan)) if self.waiting_since else left
        if rows == plan.rows:
            return Run(plan, self.inputs)
        span = slice(self.rows_done, self.rows_done + rows)
        inputs = [
            data[span] if i in plan.row_inputs else data for i, data in enumerate(self.inputs)
        ]
        return Run(plans.resized(plan, rows), inputs)

    def keep_slice(self, outputs: list[Array]) -> None:
        if not self.rows_done:
            self.outputs = [np.empty(info.shape, info.dtype) for info in self.plan.results.values()]
        for whole, part in zip(self.outputs, outputs, strict=True):
            whole[self.rows_done : self.rows_done + len(part)] = part
        self.rows_done += len(outputs[0])


def _stacked(parts: list[Array], device: Device) -> Array:
    concatenate(parts, whole := device.allocate(sum(part.nbytes for part in parts)))
    return whole.view(parts[0].dtype).reshape(-1, *parts[0].shape[1:])


def _copy(array: Array) -> Array:
    """NumPy would let go of the interpreter lock, and on a busy server wait long to get it back."""
    copy = np.empty_like(array)
    copy.data.cast("B")[:] = array.data.cast("B")
    return copy


def _rows_per_turn(device: Device, plan: Plan) -> int:
    forecast = device.forecast(plan)
    seconds = forecast.seconds(plan.fill)
    if seconds < 2 * TURN or not plan.row_fields:
        return plan.rows
    turn = max(TURN, forecast.fixed / _SLICE_OVERHEAD)
    return math.ceil(plan.rows / math.ceil(seconds / turn))


def share_outputs(jobs: list[Job], outputs: list[Array]) -> None:
    start = 0
    for job in jobs:
        # Copies, so that nobody's result holds on to the rows of others.
        job.outputs = [_copy(whole[start : start + job.plan.rows]) for whole in outputs]
        start += job.plan.rows
