"""A text model's plans. A handful of programs serve every count of tokens and of texts."""

from __future__ import annotations

import math
import sys
import threading
from dataclasses import replace

from gemmserve.engine.compile.builder import Builder
from gemmserve.engine.compile.capacity import CapacityPlan
from gemmserve.engine.compile.form import Form, Input, Place
from gemmserve.engine.compile.operator import Lowered, Operand, Operator
from gemmserve.engine.compile.plan import Plan, lower
from gemmserve.engine.errors import too_large
from gemmserve.engine.importers.formats import open_model
from gemmserve.engine.settings import EngineSettings
from gemmserve.engine.store.record import Record
from gemmserve.engine.text.lowering import BY_TEXT, BY_TOKEN, input_infos, lower_text, mixes_texts
from gemmserve.kernels.cpu import default_float_mode

# Devices pick kernels for the capacity, so one must be near every count.
_CAPACITIES = (64, 256, 1024, 4096)
MOST_TEXTS_IN_A_RUN = 2048  # a GPU keeps attention's ranges for each: 12 KiB in BERT-base
_SHARE_OF_SCRATCH = 1 / 3  # a GPU runs three jobs at once
_SIZES_KEPT = 512
# A request runs in slices, and has limits of its own.
_UNLIMITED = {"max_operations": math.inf, "max_scratch_size": sys.maxsize}


class RunText(Operator):
    """Runs a stored text model on `Tokens`. Kernels trust those, so no request can name this."""

    name = "text"

    model: str
    tokens: Operand
    positions: Operand
    types: Operand
    lengths: Operand
    skipped: Operand

    def lower(self, builder: Builder) -> Lowered:
        model = open_model(builder.resolve("models", self.model, "model")[0], builder.limits)
        inputs = {name: getattr(self, name) for name in (*BY_TOKEN, *BY_TEXT)}
        for names in BY_TOKEN, BY_TEXT:
            builder.vary(*(inputs[name] for name in names))
        lowering = lower_text(model, builder, inputs)
        results = {name: lowering.result(name) for name in model.graph.outputs}
        return Lowered(results, BY_TEXT, lowering.writers)


class TextPlans:
    """Any number of threads may share one."""

    def __init__(self, record: Record, limits: EngineSettings, longest: int, budget: int) -> None:
        """`longest` is the most tokens of a text, and `budget` the most that a device wants."""
        with default_float_mode():
            open_model(record, limits)  # which keeps the limits that it is first given
        self._name = record.name
        self._limits = limits.model_copy(update=_UNLIMITED)
        self._most_scratch = limits.max_scratch_size
        least = _CAPACITIES[0]
        self._sample = lower(self._form(least, 2), self._limits, lambda *_: (record, None))
        self._token_bytes = math.ceil(self._sample.scratch_bytes / least)
        fitting = int(self._most_scratch * _SHARE_OF_SCRATCH / self._token_bytes)
        self.budget = max(min(budget, fitting), 2)  # the tokens of a run, unless it is of one text
        largest = max(self.budget, longest)
        self.capacities = [*(one for one in _CAPACITIES if one < largest), largest]
        self._full: dict[int, CapacityPlan] = {}
        self._sized: dict[tuple[int, int, str], Plan] = {}
        self._lowering = threading.Lock()

    def get(self, tokens: int, texts: int, device: str = "auto") -> Plan:
        """Beyond the largest capacity, it cannot run, but tells a job's cost and results."""
        if (plan := self._sized.get((tokens, texts, device))) is None:
            if len(self._sized) >= _SIZES_KEPT:
                self._sized.clear()
            plan = self._sized[tokens, texts, device] = self._shrink(tokens, texts, device)
        return plan

    def check_text(self, tokens: int) -> None:
        """A text cannot be sliced, so all of it must fit at once."""
        if (nbytes := tokens * self._token_bytes) > self._most_scratch:
            subject = f"a text of {tokens} tokens"
            raise too_large(subject, nbytes, self._most_scratch, "max_scratch_size")

    def _shrink(self, tokens: int, texts: int, device: str) -> Plan:
        capacity = next((one for one in self.capacities if one >= tokens), self.capacities[-1])
        if capacity not in self._full:
            with self._lowering:
                if capacity not in self._full:  # a text may be a single token
                    counts = capacity, min(capacity, MOST_TEXTS_IN_A_RUN)
                    self._full[capacity] = CapacityPlan(self._sample, counts, self._limits)
        plan = self._full[capacity].shrink(self._form(tokens, texts), (tokens, texts))
        if plan is None:
            raise mixes_texts()
        scratch = min(min(tokens, capacity) * self._token_bytes, self._most_scratch)
        return replace(plan, device=device, scratch_bytes=scratch)

    def _form(self, tokens: int, texts: int) -> Form:
        infos = input_infos(tokens, texts)
        return Form(RunText, {"model": self._name}, {Place(n): Input(infos[n]) for n in infos})
