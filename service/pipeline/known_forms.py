"""Safetensors headers that were decoded before, so that the next skips parsing and validation."""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

from gemmserve.engine.compile.plan import Plan
from gemmserve.engine.runtime.job import Job
from gemmserve.engine.runtime.plans import PlanCache
from gemmserve.engine.tensors.safetensors import Bytes, Entry, header_end
from gemmserve.service.wire import safetensors

LONGEST_HEADER = 8192
_MOST_KNOWN = 2048


class _KnownForm(NamedTuple):
    size: int  # of the body
    key: Hashable  # and not the plan, which would keep replaced weights alive
    inputs: list[Entry]


class KnownForms:
    def __init__(self, plans: PlanCache) -> None:
        self._plans = plans
        self._known: dict[tuple[Hashable, bytes], _KnownForm] = {}

    def job(self, runnable: Hashable, body: Bytes) -> Job | None:
        """None if the body's header is new, or what it names has changed."""
        known = self._known.get((runnable, bytes(body[: min(header_end(body), LONGEST_HEADER)])))
        if known and known.size == len(body) and (plan := self._plans.find(known.key)):
            return Job(plan, [entry.view(body) for entry in known.inputs])
        return None

    def add(self, runnable: Hashable, body: Bytes, plan: Plan) -> None:
        """The header must be no longer than LONGEST_HEADER."""
        if (inputs := _plain_inputs(plan, body)) is None:
            return
        if len(self._known) == _MOST_KNOWN:
            del self._known[next(iter(self._known))]
        header = bytes(body[: header_end(body)])
        self._known[runnable, header] = _KnownForm(len(body), plan.form.key(), inputs)


def _plain_inputs(plan: Plan, body: Bytes) -> list[Entry] | None:
    """The plan's inputs, if they are all that the body holds and can be used where they lie."""
    entries = safetensors.read_header(body).entries
    names = [str(place) for place in plan.places]
    if entries.keys() != set(names) or plan.masks:  # a mask's values are checked every time
        return None
    inputs = [entries[name] for name in names]
    as_needed = all(
        (entry.dtype, entry.shape, entry.offset % entry.dtype.itemsize)
        == (info.dtype, info.shape, 0)
        for entry, info in zip(inputs, plan.inputs, strict=True)
    )
    return inputs if as_needed else None
