"""Safetensors headers that were decoded before, so that the next skips parsing and validation."""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

from gemmserve.engine.compile.plan import Plan, Planner
from gemmserve.engine.runtime.job import Job
from gemmserve.engine.tensors.safetensors import Bytes, Entry, header_end
from gemmserve.service.wire import safetensors

LONGEST_HEADER = 8192
_MOST_KNOWN = 2048


class KnownForm(NamedTuple):
    header: bytes
    size: int  # of the body
    key: Hashable  # and not the plan, which would keep replaced weights alive
    inputs: list[Entry]

    def job(self, planner: Planner, body: Bytes) -> Job | None:
        """None if the body has another form, or what it names has changed."""
        if len(body) != self.size or body[: len(self.header)] != self.header:
            return None
        plan = planner.find(self.key)
        return Job(plan, [entry.view(body) for entry in self.inputs]) if plan else None


class KnownForms:
    def __init__(self) -> None:
        self._known: dict[tuple[str, bytes], KnownForm] = {}

    def find(self, path: str, body: Bytes) -> KnownForm | None:
        return self._known.get((path, bytes(body[: min(header_end(body), LONGEST_HEADER)])))

    def add(self, path: str, body: Bytes, plan: Plan) -> None:
        end = header_end(body)
        if end > LONGEST_HEADER or (inputs := _plain_inputs(plan, body)) is None:
            return
        if len(self._known) == _MOST_KNOWN:
            del self._known[next(iter(self._known))]
        header = bytes(body[:end])
        self._known[path, header] = KnownForm(header, len(body), plan.form.key(), inputs)


def _plain_inputs(plan: Plan, body: Bytes) -> list[Entry] | None:
    """The plan's inputs, if they are all that the body holds and can be used where they lie."""
    entries = safetensors.read_header(body).entries
    names = [str(place) for place in plan.places]
    if entries.keys() != set(names):
        return None
    inputs = [entries[name] for name in names]
    as_needed = all(
        (entry.dtype, entry.shape, entry.offset % entry.dtype.itemsize)
        == (buffer.dtype, buffer.shape, 0)
        for entry, buffer in zip(inputs, plan.program.inputs, strict=True)
    )
    return inputs if as_needed else None
