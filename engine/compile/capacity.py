"""One program for many sizes: lower a form once for a capacity, and shrink that plan to fit."""

from __future__ import annotations

import math
import sys
from collections import Counter
from dataclasses import replace

from gemmserve.engine.compile.builder import check_limits
from gemmserve.engine.compile.extents import with_extents
from gemmserve.engine.compile.form import Form
from gemmserve.engine.compile.plan import Plan, lower_like
from gemmserve.engine.errors import GemmserveError
from gemmserve.engine.settings import EngineSettings
from gemmserve.engine.tensors.dtypes import HELD_AS
from gemmserve.engine.tensors.tensor import TensorInfo, reshaped, widened
from gemmserve.kernels.buffers import Shape
from gemmserve.kernels.program import Extent

# From one capacity to the next. Devices pick kernels for the capacity, so it must stay near.
_GROWTH = 4
# A GPU takes the capacity's scratch memory whatever the count, for up to this many runs at once.
_RUNS_AT_ONCE = 3

Counts = tuple[int, ...]  # one for each of a plan's `varying`


def capacities_for(plan: Plan, counts: Counts) -> Counts:
    """Those that a plan of this family should be lowered for, to serve these counts."""
    capacities = []
    for varying, count in zip(plan.varying, counts, strict=True):
        capacity = varying.least_capacity
        while capacity < count:
            capacity *= _GROWTH
        capacities.append(capacity)
    return tuple(capacities)


class CapacityPlan:
    """A family's plan at some capacities. Plans for all smaller counts share its program."""

    def __init__(self, relative: Plan, capacities: Counts, limits: EngineSettings) -> None:
        """`relative` is the plan of any other size of the same form."""
        self._limits = limits
        self._extents = [Extent(capacity) for capacity in capacities]
        self._full = self._lower(relative, capacities)
        self.nbytes = self._full.nbytes if self._full else 0
        self._operations: Counter[Extent | None] = Counter()  # at full capacity
        if self._full:
            extents = self._full.program.extents
            for step in self._full.program.steps:
                largest = max(
                    (*step.writes, *step.reads), key=lambda b: b.size * (b.memory in extents)
                )
                self._operations[extents.get(largest.memory)] += step.operations

    def shrink(self, form: Form, counts: Counts) -> Plan | None:
        """The plan of a form with these counts. None if the family needs exact sizes."""
        full = self._full
        if full is None:
            return None
        program, live = full.program, dict(zip(self._extents, counts, strict=True))
        plan = replace(
            full,
            form=form,
            results={
                name: _resized(info, program.live_shape(output, live))
                for (name, info), output in zip(full.results.items(), program.outputs, strict=True)
            },
            operations=sum(
                operations * live[extent] // extent.capacity if extent else operations
                for extent, operations in self._operations.items()
            ),
            scratch_bytes=max(full.scratch_bytes * n // e.capacity for e, n in live.items()),
        )
        check_limits(self._limits, plan.result_bytes, plan.operations)
        return plan

    def _lower(self, relative: Plan, capacities: Counts) -> Plan | None:
        limits = {
            "max_output_size": sys.maxsize,  # these two are judged on the live counts
            "max_operations": math.inf,
            "max_scratch_size": self._limits.max_scratch_size // _RUNS_AT_ONCE,
        }
        form = relative.form.resized(relative.varying, capacities)
        try:
            plan = lower_like(relative, form, self._limits.model_copy(update=limits))
        except GemmserveError:  # the request itself may well be valid
            return None
        if (plan.varying, plan.row_fields) != (relative.varying, relative.row_fields):
            return None
        memory = {
            place: b.memory for place, b in zip(plan.places, plan.program.inputs, strict=True)
        }
        of_inputs = {
            memory[place]: extent
            for varying, extent in zip(plan.varying, self._extents, strict=True)
            for place in varying.places
        }
        program = with_extents(plan.program, of_inputs)
        # A result's rows lie along its first axis, and share its scales.
        if program is None or any(i.shape[0] == 1 or i.axis == 0 for i in plan.results.values()):
            return None
        return replace(plan, program=program)


def _resized(info: TensorInfo, shape: Shape) -> TensorInfo:
    if info.dtype in HELD_AS:
        return widened(TensorInfo(shape), info.dtype)
    return reshaped(info, shape, info.axis)
