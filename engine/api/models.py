"""Stored ONNX models, as an engine's users see them."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from gemmserve.engine.compile.form import Purpose, split
from gemmserve.engine.errors import GemmserveError
from gemmserve.engine.graph.files import ModelSource, model_bytes
from gemmserve.engine.graph.graph import TensorSpec
from gemmserve.engine.graph.infer import Infer
from gemmserve.engine.runtime.manager import DeviceManager
from gemmserve.engine.runtime.plans import PlanCache
from gemmserve.engine.settings import EngineSettings
from gemmserve.engine.store.catalog import Catalog, check_name, check_reference
from gemmserve.engine.store.record import ALONE, Record
from gemmserve.engine.tensors.safetensors import Bytes
from gemmserve.engine.tensors.tensor import Tensor
from gemmserve.kernels.buffers import UINT8, Shape

if TYPE_CHECKING:
    from gemmserve.engine.graph.model import Model


@dataclass(frozen=True)
class StepInfo:
    step: str  # its kind, such as Conv
    node: str | None  # the last of the model's nodes that it computes
    shape: Shape  # of its result, as that lies in memory
    kernel: str


@dataclass(frozen=True)
class ModelInfo:
    name: str
    digest: str
    inputs: dict[str, TensorSpec]
    outputs: dict[str, TensorSpec]
    batched: bool  # whether requests that differ only in their first axis can run as one
    # For one sample, on the device that would run it.
    device: str | None = None
    steps: tuple[StepInfo, ...] = ()


class Models:
    """onnx is imported when the first model is used, so that an idle server stays small."""

    def __init__(
        self, catalog: Catalog, settings: EngineSettings, plans: PlanCache, manager: DeviceManager
    ) -> None:
        self._catalog = catalog
        self._settings = settings
        self._plans = plans
        self._manager = manager

    def put(self, name: str, model: ModelSource) -> str:
        """Stores an ONNX file, given its path or its bytes, and returns the digest.

        A model that cannot run is refused, and the name keeps what it had.
        """
        check_name(name)
        return self.store(name, model_bytes(model)).digest

    def get(self, name: str) -> bytes:
        """The ONNX file."""
        return self._record(name).members[ALONE].load().tobytes()

    def describe(self, name: str) -> ModelInfo:
        """Its inputs and outputs, and the kernel of each step. This prepares its weights."""
        record = self._record(name)
        model = self._model(record)
        info = _signature(record.name, record.digest, model)
        form, _ = split(Infer, {"model": name, "inputs": model.sample_inputs()}, Purpose.VALIDATE)
        try:
            plan = self._plans.get(form)
        except GemmserveError as error:
            if record.current and not model.is_blameless(error):
                raise
            plan = None
        if not record.current:  # the plan may be that of its successor
            return self.describe(name)
        if plan is None:
            return info
        device, configured = self._manager.prepare(plan)
        kernels = configured.executable.kernels
        steps = tuple(
            StepInfo(type(s).__name__, plan.writers.get(s.output.memory), s.output.shape, kernel)
            for s, kernel in zip(plan.program.steps, kernels, strict=True)
        )
        return replace(info, device=device.id, steps=steps)

    def list(self) -> list[str]:
        return self._catalog.names()

    def delete(self, name: str) -> None:
        self._catalog.delete(name)

    def signature(self, name: str) -> ModelInfo:
        """A description without the steps. It prepares nothing, and is quick the second time."""
        record = self._record(name)
        return _signature(record.name, record.digest, self._model(record))

    def store(self, name: str, data: Bytes) -> ModelInfo:
        """Takes bytes only, so that nothing in a request can make it open a file."""
        from gemmserve.engine.graph.model import Model

        stored = np.frombuffer(data, UINT8)
        info = _signature(name, "", Model(stored, self._settings))
        return replace(info, digest=self._catalog.put(name, {ALONE: Tensor(stored)}))

    def _record(self, name: str) -> Record:
        return self._catalog.resolve(check_reference(name), "name")[0]

    def _model(self, record: Record) -> Model:
        from gemmserve.engine.graph.model import Model

        return Model.of(record, self._settings)


def _signature(name: str, digest: str, model: Model) -> ModelInfo:
    interface = model.interface
    return ModelInfo(name, digest, dict(model.graph.inputs), interface.outputs, interface.batched)


def read_signature(core, name):
    return core.models.signature(name)


def store_model(core, name, data):
    return core.models.store(name, data)
