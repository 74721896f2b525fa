"""The engine's parts, wired together. `Engine` and the HTTP service are two faces of this."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from gemmserve.engine.api.models import Models
from gemmserve.engine.api.weights import Weights
from gemmserve.engine.compile.form import Purpose, glance, split
from gemmserve.engine.compile.operator import Operator
from gemmserve.engine.compile.plan import Planner
from gemmserve.engine.runtime.cpu import CpuDevice
from gemmserve.engine.runtime.device import Device
from gemmserve.engine.runtime.job import Job
from gemmserve.engine.runtime.manager import DeviceManager
from gemmserve.engine.runtime.opencl import find_opencl_devices
from gemmserve.engine.settings import EngineSettings
from gemmserve.engine.store.record import Record
from gemmserve.engine.store.store import Store
from gemmserve.engine.tensors.tensor import Tensor, TensorInfo
from gemmserve.kernels.cpu import default_threads

_KNOWN_FORMS = 1024


class Core:
    def __init__(self, settings: EngineSettings, devices: Sequence[Device] | None = None) -> None:
        """`devices` stands in for those that the settings would find."""
        settings = settings.model_copy(update={"threads": settings.threads or default_threads()})
        self.settings = settings
        self.store = Store(settings.store, settings.store_refresh, self._retire)
        self.catalogs = self.store.catalogs
        self.weights = Weights(self.catalogs["weights"])
        self.models = Models(self)
        self.planner = Planner(settings, self.catalogs)
        self._forms: dict[Hashable, Hashable] = {}  # from a glance to the key of its form
        self.no_gpu: str | None = None  # why there is none, and how to get one
        if devices is None:
            cpu = CpuDevice(settings)
            others, self.no_gpu = find_opencl_devices(settings)
            devices = [cpu, *others]
        self.manager = DeviceManager(
            devices, self.planner, settings, self.no_gpu or "None was found."
        )
        self.store.start()

    def run(self, operator: type[Operator], fields: Mapping[str, Any]) -> dict[str, Tensor]:
        # A model flushes the caches, and reading a form from cold takes 3% of a ResNet-18's time.
        seen = glance(operator, fields)
        if plan := self.planner.find(self._forms.get(seen)):
            arrays = [fields[f] if name is None else fields[f][name] for f, name in plan.places]
        else:
            form, arrays = split(operator, fields)
            plan = self.planner.plan(form)
            if len(self._forms) >= _KNOWN_FORMS:
                self._forms.clear()
            if seen:
                self._forms[seen] = form.key()
        job = Job(plan, plan.feed(arrays))
        self.manager.run(job)
        return job.results()

    def validate(
        self, operator: type[Operator], fields: Mapping[str, Any]
    ) -> dict[str, TensorInfo]:
        form, arrays = split(operator, fields, Purpose.VALIDATE)
        plan = self.planner.plan(form)
        plan.feed(arrays)
        self.manager.check(plan)
        return dict(plan.results)

    def describe_devices(self) -> dict[str, Any]:
        devices = [
            {**queue.device.describe(), "waiting": len(queue)} for queue in self.manager.queues
        ]
        return {"devices": devices} | ({"no_gpu": self.no_gpu} if self.no_gpu else {})

    def why_unready(self) -> str | None:
        kinds = ("cpu", "opencl") if "opencl" in self.settings.devices else ("cpu",)
        for kind in kinds:
            devices = [device for device in self.manager.devices if device.kind == kind]
            if not any(device.up for device in devices):
                return f"no {kind} device is up. {devices[0].problem if devices else self.no_gpu}"
        return None

    def close(self) -> None:
        self.store.close()
        self.manager.close()

    def _retire(self, record: Record) -> None:
        self.planner.retire(record)
        for device in self.manager.devices:
            device.pool.retire(record)
