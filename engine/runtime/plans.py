"""The cache of plans, so that a form is lowered once, and few are lowered for all its sizes."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from weakref import WeakValueDictionary

from gemmserve.engine.compile.capacity import CapacityPlan, capacities_for
from gemmserve.engine.compile.form import Form
from gemmserve.engine.compile.plan import Plan, lower, lower_like
from gemmserve.engine.runtime.pool import OverBudgetError, Pool
from gemmserve.engine.settings import MIB, EngineSettings
from gemmserve.engine.store.catalog import Catalog
from gemmserve.engine.store.record import Record
from gemmserve.kernels.backend import WeightCache

_LEAST_BUDGET, _MOST_BUDGET = 4 * MIB, 64 * MIB


@dataclass(frozen=True)
class _Entry:
    plan: Plan
    nbytes: int


class PlanCache:
    """Every method is thread-safe.

    The first size of a family gets a program of its own, as does a single row, so whoever sends
    one size loses nothing. Other sizes share the program of the next capacity.
    """

    def __init__(self, limits: EngineSettings, catalogs: Mapping[str, Catalog]) -> None:
        self._limits = limits
        self._catalogs = catalogs
        budget = min(max(limits.memory_budget // 8, _LEAST_BUDGET), _MOST_BUDGET)
        self.pool: Pool[_Entry] = Pool(budget, lambda entry: entry.plan.records)
        # The latest plan with each outline. Only lowering can tell which of a form's lengths vary.
        self._relatives: WeakValueDictionary[Hashable, Plan] = WeakValueDictionary()

    def find(self, key: Hashable) -> Plan | None:
        """The plan of a form that was seen before. This never touches the store."""
        entry = self.pool.find(key)
        return entry.plan if entry is not None and entry.plan.is_current else None

    def get(self, form: Form) -> Plan:
        """This may read the store and lower the form."""
        key = form.key()
        while True:
            # A plan that is current now was made of records that all were, at one moment.
            plan = self._cached(key, lambda shared: self._build(form, shared))
            if plan.is_current:
                return plan
            for record in plan.records:
                if not record.current:
                    self.pool.retire(record)

    def uncached(self, form: Form) -> Plan:
        """For a form that holds constants, and so has no key."""
        while not (plan := lower(form, self._limits, self._resolve)).is_current:
            pass  # a name was replaced while it was being read
        return plan

    def resized(self, plan: Plan, rows: int) -> Plan:
        """The plan for another number of rows, with the very same stored contents."""
        if rows == plan.rows:
            return plan

        def build(shared: WeightCache) -> _Entry:
            form = plan.form.resized([plan.row_axis], [rows])
            entry = self._from_capacity(plan, form, shared)
            return entry or _alone(lower_like(plan, form, self._limits))

        return self._cached((plan.family, rows), build)

    def made_from(self, record: Record) -> list[Plan]:
        return [entry.plan for entry in self.pool.made_from(record)]

    def ahead(self, form: Form, model: Record) -> Plan:
        """The plan that a form will have once its model's name leads to that record."""

        def resolve(kind: str, reference: str, field: str) -> tuple[Record, str | None]:
            return (model, None) if kind == "models" else self._resolve(kind, reference, field)

        first = self._cached(
            (model, form.outline()), lambda _: _alone(lower(form, self._limits, resolve))
        )
        counts = form.counts([first.row_axis]) if first.row_fields else None
        return self.resized(first, counts[0]) if counts else first

    def reread(self, plan: Plan) -> None:
        """Has the names in a plan read afresh, after their contents failed to load."""
        for (kind, _), (record, _) in plan.resolved.items():
            self._catalogs[kind].forget(record)

    def _cached(self, key: Hashable, build: Callable[[WeightCache], _Entry]) -> Plan:
        try:
            return (self.pool.find(key) or self.pool.get(key, build)).plan
        except OverBudgetError:
            return Pool[_Entry].unbounded().get(key, build).plan

    def _build(self, form: Form, shared: WeightCache) -> _Entry:
        outline = form.outline()
        relative, entry = self._relatives.get(outline), None
        if (ahead := self._made_ahead(form, outline)) and ahead.form.key() == form.key():
            entry = _alone(ahead)
        elif (relative := ahead or relative) and relative.is_current:
            entry = self._from_capacity(relative, form, shared)
        if entry is None:
            entry = _alone(lower(form, self._limits, self._resolve))
            if any(varying.least_capacity > 1 for varying in entry.plan.varying):
                entry = self._from_capacity(entry.plan, form, shared) or entry
        if entry.plan.varying:
            self._relatives[outline] = entry.plan
        return entry

    def _made_ahead(self, form: Form, outline: Hashable) -> Plan | None:
        name = form.options.get("model")
        model = self._catalogs["models"].peek(name) if isinstance(name, str) else None
        entry = self.pool.peek((model, outline))
        return entry.plan if entry and entry.plan.is_current else None

    def _from_capacity(self, relative: Plan, form: Form, shared: WeightCache) -> _Entry | None:
        """None unless the form is of the relative's family, and that can share a program."""
        counts = form.counts(relative.varying)
        if counts is None or 1 in (capacities := capacities_for(relative, counts)):
            return None
        family = form.resized(relative.varying, capacities).key()
        if family != relative.form.resized(relative.varying, capacities).key():
            return None
        # Like prepared weights, it is counted once, and kept while any plan uses it.
        full = shared.get(
            (family, relative.records), lambda: CapacityPlan(relative, capacities, self._limits)
        )
        plan = full.shrink(form, counts)
        return _Entry(plan, plan.form_bytes) if plan else None

    def _resolve(self, kind: str, reference: str, field: str) -> tuple[Record, str | None]:
        return self._catalogs[kind].resolve(reference, field)


def _alone(plan: Plan) -> _Entry:
    """For a plan with a program of its own, whose bytes it therefore counts."""
    return _Entry(plan, plan.nbytes)
