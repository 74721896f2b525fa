"""The CPU, which is always there."""

from __future__ import annotations

from typing import Any

from gemmserve.engine.compile.plan import Plan
from gemmserve.engine.errors import invalid, shorten
from gemmserve.engine.runtime.device import Device
from gemmserve.engine.settings import EngineSettings
from gemmserve.kernels.cpu import CpuBackend, available_isas, free_recycled, processor_name

_TURN_OVERHEAD = 1e-4  # seconds of Python
_BATCH_SCRATCH = 24 << 20  # a thread keeps a little more; beyond that, every run has page faults
# Few enough tokens that activations stay in the caches. AMX needs more, or waits for its weights.
_TOKENS_PER_THREAD, _TOKENS_WITH_AMX, _MOST_TOKENS = 256, 512, 4096


class CpuDevice(Device):
    kind = "cpu"

    def __init__(self, settings: EngineSettings) -> None:
        assert settings.threads, "Core fills in the default"
        super().__init__("cpu", processor_name(), settings.threads, settings.memory_budget)
        self._isa = (settings.cpu_isa or available_isas()[0]).lower().replace("-", "_")
        if self._isa not in available_isas():
            choices = ", ".join(available_isas())
            raise invalid("cpu_isa", f"is {shorten(self._isa, 24)}, but this CPU has {choices}")
        tokens = _TOKENS_WITH_AMX if self._isa == "amx" else _TOKENS_PER_THREAD
        self.token_budget = min(tokens * settings.threads, _MOST_TOKENS)

    def open(self) -> CpuBackend:
        return CpuBackend(threads=self.slots, isa=self._isa)

    def start(self) -> None:
        super().start()
        free_recycled()  # the outputs of the timings, which no request is likely to match

    def batch_share(self, plan: Plan) -> float:
        """A batch saves reading the weights again and a turn, which must pay for its copies."""
        if 2 * plan.io_bytes / self.rates.memory > self.forecast(plan).fixed + _TURN_OVERHEAD:
            return 1.0
        return max(super().batch_share(plan), plan.scratch_bytes / _BATCH_SCRATCH)

    def details(self) -> dict[str, Any]:
        return {"path": self._isa, "paths": available_isas(), "threads": self.slots}
