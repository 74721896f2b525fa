"""Prepares a model's replacement for the requests that the old one has been getting."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress

from gemmserve.engine.api.samples import model_sample
from gemmserve.engine.api.text_models import TextModels
from gemmserve.engine.compile.form import Form
from gemmserve.engine.compile.plan import Plan
from gemmserve.engine.errors import GemmserveError
from gemmserve.engine.runtime.manager import DeviceManager
from gemmserve.engine.runtime.plans import PlanCache
from gemmserve.engine.settings import EngineSettings
from gemmserve.engine.store.record import Record

_MOST_PROGRAMS = 8


class ModelWarmer:
    def __init__(
        self, settings: EngineSettings, plans: PlanCache, manager: DeviceManager, texts: TextModels
    ) -> None:
        self._settings = settings
        self._plans = plans
        self._manager = manager
        self._texts = texts

    def is_in_use(self, record: Record) -> bool:
        return any(device.pool.made_from(record) for device in self._manager.devices)

    def warm(self, old: Record, new: Record) -> None:
        """On each device that runs the old one, unless the two would push each other out."""
        devices = [
            device
            for device in self._manager.devices
            if device.pool.made_from(old) and device.pool.nbytes + new.nbytes <= device.pool.budget
        ]
        text_model = self._texts.of(new)
        for plan in text_model.load() if text_model else self._plans_like(old, new):
            for device in devices:
                if device.answers_to(plan.device) and device.forecast(plan).refusal is None:
                    device.configure(plan)

    def _plans_like(self, old: Record, new: Record) -> Iterator[Plan]:
        """Or the plan for one sample, if the new one takes other inputs."""
        sample, found = model_sample(new, new.name, self._settings), False
        for form in self._latest_forms(old):
            with suppress(GemmserveError):
                yield self._plans.ahead(form, new)
                found = True
        if sample and not found:
            yield self._plans.ahead(sample, new)

    def _latest_forms(self, record: Record) -> list[Form]:
        """One for each program that unpinned requests have used, the fewest rows first."""
        plans = self._plans.made_from(record)
        by_program = {p.serial: p for p in plans if p.form.options.get("model") == record.name}
        latest = [*by_program.values()][-_MOST_PROGRAMS:]
        return [plan.form for plan in sorted(latest, key=lambda plan: plan.rows)]
