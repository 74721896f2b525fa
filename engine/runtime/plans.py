"""The cache of plans, so that each distinct form is validated and lowered once."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping

from gemmserve.engine.compile.form import Form
from gemmserve.engine.compile.plan import Plan, lower
from gemmserve.engine.runtime.pool import OverBudgetError, Pool
from gemmserve.engine.settings import MIB, EngineSettings
from gemmserve.engine.store.catalog import Catalog
from gemmserve.engine.store.record import Record

_BUDGET = 64 * MIB


class PlanCache:
    """Every method is thread-safe."""

    def __init__(self, limits: EngineSettings, catalogs: Mapping[str, Catalog]) -> None:
        self._limits = limits
        self._catalogs = catalogs
        self.pool: Pool[Plan] = Pool(_BUDGET, lambda plan: plan.records)

    def find(self, key: Hashable) -> Plan | None:
        """The plan of a form that was seen before. This never touches the store."""
        plan = self.pool.find(key)
        return plan if plan is not None and plan.is_current else None

    def get(self, form: Form) -> Plan:
        """This may read the store and lower the form."""
        key = form.key()
        while True:
            # A plan that is current now was made of records that all were, at one moment.
            plan = self._cached(key, lambda: lower(form, self._limits, self._resolve))
            if plan.is_current:
                return plan
            for record in plan.records:
                if not record.current:
                    self.pool.retire(record)

    plan = get

    def uncached(self, form: Form) -> Plan:
        """For a form that holds constants, and so has no key."""
        while not (plan := lower(form, self._limits, self._resolve)).is_current:
            pass  # a name was replaced while it was being read
        return plan

    def resized(self, plan: Plan, rows: int) -> Plan:
        """The plan for another number of rows, with the very same stored contents."""
        if rows == plan.rows:
            return plan
        form = plan.form.with_rows(plan.row_fields, rows)
        return self._cached(
            (plan.family, rows),
            lambda: lower(form, self._limits, lambda kind, name, _: plan.resolved[kind, name]),
        )

    def reread(self, plan: Plan) -> None:
        """Has the names in a plan read afresh, after their contents failed to load."""
        for (kind, _), (record, _) in plan.resolved.items():
            self._catalogs[kind].forget(record)

    def _cached(self, key: Hashable, build: Callable[[], Plan]) -> Plan:
        try:
            return self.pool.get(key, lambda _: build())
        except OverBudgetError:
            return build()

    def _resolve(self, kind: str, reference: str, field: str) -> tuple[Record, str | None]:
        return self._catalogs[kind].resolve(reference, field)
