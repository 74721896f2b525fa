"""The CPU, which is always there."""

from __future__ import annotations

from typing import Any

from gemmserve.engine.devices.device import Device
from gemmserve.engine.errors import invalid, shorten
from gemmserve.engine.settings import EngineSettings
from gemmserve.kernels.cpu import CpuBackend, available_isas, processor_name


class CpuDevice(Device):
    kind = "cpu"
    float_sums_ignore_rows = True

    def __init__(self, settings: EngineSettings) -> None:
        assert settings.threads, "Core fills in the default"
        super().__init__("cpu", processor_name(), settings.threads, settings.memory_budget)
        self._isa = (settings.cpu_isa or available_isas()[0]).lower().replace("-", "_")
        if self._isa not in available_isas():
            choices = ", ".join(available_isas())
            raise invalid("cpu_isa", f"is {shorten(self._isa, 24)}, but this CPU has {choices}")

    def open(self) -> CpuBackend:
        return CpuBackend(threads=self.slots, isa=self._isa)

    def details(self) -> dict[str, Any]:
        return {"path": self._isa, "paths": available_isas(), "threads": self.slots}
