"""The engine's parts, wired together. `Engine` and the HTTP service are two faces of this."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from gemmserve.engine.api.image_models import ImageModels, has_images
from gemmserve.engine.api.models import Models
from gemmserve.engine.api.text_models import TextModels
from gemmserve.engine.api.warming import ModelWarmer
from gemmserve.engine.api.weights import Weights
from gemmserve.engine.compile.form import Purpose, split
from gemmserve.engine.compile.operator import Operator
from gemmserve.engine.ops.parts.output import StagedOperator
from gemmserve.engine.ops.parts.rescale import with_multipliers
from gemmserve.engine.runtime.cpu import CpuDevice
from gemmserve.engine.runtime.device import Device
from gemmserve.engine.runtime.job import Job
from gemmserve.engine.runtime.manager import DeviceManager
from gemmserve.engine.runtime.opencl import find_opencl_devices
from gemmserve.engine.runtime.plans import PlanCache
from gemmserve.engine.settings import EngineSettings
from gemmserve.engine.store.record import Record
from gemmserve.engine.store.store import Store
from gemmserve.engine.tensors.operands import lower_keys
from gemmserve.engine.tensors.tensor import Tensor, TensorInfo
from gemmserve.kernels.cpu import default_threads


class Core:
    def __init__(self, settings: EngineSettings, devices: Sequence[Device] | None = None) -> None:
        """`devices` stands in for those that the settings would find."""
        settings = settings.model_copy(update={"threads": settings.threads or default_threads()})
        self.settings = settings
        self.store = Store(settings.store, settings.store_refresh, settings.history, self._retire)
        self.catalogs = self.store.catalogs
        self.weights = Weights(self.catalogs["weights"])
        self.plans = PlanCache(settings, self.catalogs)
        self.no_gpu: str | None = None  # why there is none, and how to get one
        if devices is None:
            cpu = CpuDevice(settings)
            others, self.no_gpu = find_opencl_devices(settings)
            devices = [cpu, *others]
        self.manager = DeviceManager(
            devices, self.plans, settings, self.no_gpu or "None was found."
        )
        budget = max(device.token_budget for device in devices)
        self.texts = TextModels(self.catalogs["models"], settings, budget)
        self.images = ImageModels(self.catalogs["models"], settings, self.plans)
        self.models = Models(
            self.catalogs["models"], settings, self.plans, self.manager, self.texts
        )
        self.catalogs["models"].warmer = ModelWarmer(settings, self.plans, self.manager, self.texts)
        self.store.start()

    def run(self, operator: type[Operator], fields: Mapping[str, Any]) -> dict[str, Tensor]:
        form, arrays = split(operator, fields)
        plan = self.plans.get(form)
        job = Job(plan, plan.feed(arrays))
        self.manager.run(job)
        return job.results()

    def validate(
        self, operator: type[Operator], fields: Mapping[str, Any]
    ) -> dict[str, TensorInfo]:
        if has_images(operator, fields):
            fields = self.images.described(lower_keys(fields))
        form, arrays = split(operator, fields, Purpose.VALIDATE)
        plan = self.plans.get(form)
        plan.feed(arrays)
        self.manager.check(plan)
        results = dict(plan.results)
        if issubclass(operator, StagedOperator):
            results["output"] = with_multipliers(results["output"], plan.program.steps)
        return results

    def describe_devices(self) -> dict[str, Any]:
        devices = [
            {**queue.device.describe(), "waiting": len(queue)} for queue in self.manager.queues
        ]
        pool = self.plans.pool
        plans = {"bytes": pool.nbytes, "budget": pool.budget, "count": len(pool)}
        return {"devices": devices, "plans": plans} | (
            {"no_gpu": self.no_gpu} if self.no_gpu else {}
        )

    def why_unready(self) -> str | None:
        kinds = ("cpu", "opencl") if "opencl" in self.settings.devices else ("cpu",)
        for kind in kinds:
            devices = [device for device in self.manager.devices if device.kind == kind]
            if not any(device.up for device in devices):
                return f"no {kind} device is up. {devices[0].problem if devices else self.no_gpu}"
        return None

    def close(self, timeout: float | None = None) -> None:
        """Accepted jobs have `timeout` seconds to finish, and are then stopped."""
        self.store.close()
        self.manager.close(timeout)

    def _retire(self, record: Record) -> None:
        self.plans.pool.retire(record)
        self.texts.retire(record)
        for device in self.manager.devices:
            device.pool.retire(record)
