"""A job of texts. Its rows are whole texts, and its batches and slices are measured in tokens."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from gemmserve.engine.runtime.device import Device
from gemmserve.engine.runtime.job import TURN, Job, Run
from gemmserve.engine.runtime.plans import PlanCache
from gemmserve.engine.runtime.text_plans import MOST_TEXTS_IN_A_RUN, TextPlans
from gemmserve.engine.text.tokens import Tokens

_LEAST_SLICE = 256  # tokens. With fewer, reading the weights again would cost too much


class TextJob(Job):
    __slots__ = ("_plans", "tokens")

    def __init__(self, plans: TextPlans, inputs: Tokens, device: str = "auto") -> None:
        self._plans = plans
        self.tokens = len(inputs.tokens)
        if self.tokens > plans.budget:
            plans.check_text(int(inputs.lengths.max()))
        super().__init__(plans.get(self.tokens, len(inputs.lengths), device), list(inputs))

    def can_join(self, other: Job) -> bool:
        same_model = isinstance(other, TextJob) and other._plans is self._plans
        return same_model and not (self.rows_done or other.rows_done)

    def batch_share(self, device: Device) -> float:
        return max(self.tokens / self._budget(device), self.plan.rows / MOST_TEXTS_IN_A_RUN)

    def joined(self, jobs: Sequence[Job], device: Device, plans: PlanCache) -> Run:
        return self._run(Tokens.joined([Tokens(*job.inputs) for job in jobs]))

    def next_slice(self, device: Device, plans: PlanCache) -> Run:
        most = self._budget(device)
        if self.tokens > _LEAST_SLICE:
            seconds = device.forecast(self.plan).seconds(self.plan.fill)
            most = min(most, max(int(self.tokens * TURN / seconds), _LEAST_SLICE))
        if self.plan.rows > MOST_TEXTS_IN_A_RUN:  # no text has fewer tokens than one
            most = min(most, MOST_TEXTS_IN_A_RUN)
        if self.tokens <= most and not self.rows_done:
            return Run(self.plan, self.inputs)
        whole, first = Tokens(*self.inputs), self.rows_done
        start = int(np.sum(whole.lengths[:first]))
        rest = Tokens(*(one[start:] for one in whole[:3]), *(one[first:] for one in whole[3:]))
        return self._run(next(rest.split(most)))

    def _budget(self, device: Device) -> int:
        return min(device.token_budget, self._plans.budget)

    def _run(self, inputs: Tokens) -> Run:
        return Run(self._plans.get(len(inputs.tokens), len(inputs.lengths)), list(inputs))
