"""Stored models, as an engine's users see them."""

from __future__ import annotations

import builtins
from contextlib import nullcontext
from dataclasses import replace
from typing import Unpack

from gemmserve.engine.api.model_info import ModelInfo, StepInfo
from gemmserve.engine.api.samples import model_sample
from gemmserve.engine.api.text_models import TextModels
from gemmserve.engine.compile.plan import Plan
from gemmserve.engine.errors import GemmserveError
from gemmserve.engine.graph.graph import DYNAMIC, held
from gemmserve.engine.graph.model import Model
from gemmserve.engine.images.front import ModelWithImages
from gemmserve.engine.importers import bundles, saved
from gemmserve.engine.importers.formats import import_model, open_model
from gemmserve.engine.importers.options import ImportFields, ImportOptions
from gemmserve.engine.importers.sources import ModelSource, model_members
from gemmserve.engine.quantizer.report import REPORT, parse_report
from gemmserve.engine.runtime.manager import DeviceManager
from gemmserve.engine.runtime.plans import PlanCache
from gemmserve.engine.settings import EngineSettings
from gemmserve.engine.store.catalog import Catalog
from gemmserve.engine.store.condition import Condition, read_condition
from gemmserve.engine.store.history import ModelVersion, previous_digest
from gemmserve.engine.store.names import check_digest, check_name, check_reference
from gemmserve.engine.store.record import Record
from gemmserve.engine.tensors.safetensors import Bytes
from gemmserve.engine.tensors.tensor import Tensor
from gemmserve.engine.text.card import TextCard
from gemmserve.engine.text.stored import CARD, card_of, check_text_model, parse_card
from gemmserve.kernels.buffers import Array
from gemmserve.kernels.cpu import default_float_mode


class Models:
    def __init__(
        self,
        catalog: Catalog,
        settings: EngineSettings,
        plans: PlanCache,
        manager: DeviceManager,
        texts: TextModels,
    ) -> None:
        self._catalog = catalog
        self._settings = settings
        self._plans = plans
        self._manager = manager
        self._texts = texts

    def put(
        self,
        name: str,
        model: ModelSource,
        *,
        if_match: str | None = None,
        if_none_match: str | None = None,
        **options: Unpack[ImportFields],
    ) -> str:
        """Stores a model, and returns its digest.

        It is a hub id or a folder, or a file's path or bytes. The options are the flags of `push`.
        A model that cannot run is refused, and the name keeps what it had.
        """
        check_name(name)
        condition = read_condition(if_match, if_none_match)
        members = model_members(model, ImportOptions.of(options))
        return self._store(name, members, condition).digest

    def get(self, name: str) -> bytes:
        """The file that was stored, or for a model of several, a bundle that `put` takes."""
        members = self._record(name).members
        return b"".join(bundles.pack({key: member.map() for key, member in members.items()}))

    def describe(self, name: str) -> ModelInfo:
        """Its inputs and outputs or its `text`, and the kernel of each step. This prepares it."""
        record = self._record(name)
        info = self._signature(record)
        if REPORT in record.members:
            info = replace(info, calibration=parse_report(record.members[REPORT].load()))
        try:
            if (plan := self._sample_plan(record, name)) is not None:
                info = self._with_steps(info, plan)
        except GemmserveError as error:
            guessed = any(DYNAMIC in spec.shape[1:] for spec in info.inputs.values())
            if record.current and not (guessed and error.code == "too_large"):
                raise
        # If it was replaced meanwhile, the plan may be that of its successor.
        return info if record.current else self.describe(name)

    def list(self) -> list[str]:
        return self._catalog.names()

    def history(self, name: str) -> builtins.list[ModelVersion]:
        """The current model and those before it, the latest first. `NAME@digest` runs each."""
        return self._catalog.history(name)

    def rollback(self, name: str, digest: str | None = None, *, if_match: str | None = None) -> str:
        """Returns to a model of the history, by default the one before, and gives its digest.

        What it replaces joins the history, so that this can be undone.
        """
        condition = read_condition(if_match)
        if digest is None:
            digest = previous_digest(name, self.history(name))
        return restore_model(self, name, digest, condition)

    def delete(self, name: str, *, if_match: str | None = None) -> None:
        """Removes the model, and its history."""
        self._catalog.delete(name, read_condition(if_match))

    def _store(
        self, name: str, members: dict[str, Array], condition: Condition | None
    ) -> ModelInfo:
        constants = {key: held(array) for key, array in members.items()}
        checking = saved.refusing_damage if saved.GRAPH in members else nullcontext
        with default_float_mode(), checking():
            model = import_model(constants, self._settings)
            if isinstance(model, ModelWithImages):
                model.check()
            if CARD in members:
                check_text_model(constants, model, self._settings)
                info = _text_signature(name, "", parse_card(members[CARD].tobytes()))
            else:
                info = _tensor_signature(name, "", model)
        if REPORT in members:
            info = replace(info, calibration=parse_report(members[REPORT]))
        tensors = {key: Tensor(array) for key, array in members.items()}
        digest = self._catalog.put(name, tensors, condition)
        self._texts.search_anew()
        return replace(info, digest=digest)

    def _signature(self, record: Record) -> ModelInfo:
        if card := card_of(record):
            return _text_signature(record.name, record.digest, card)
        with default_float_mode():
            return _tensor_signature(record.name, record.digest, open_model(record, self._settings))

    def _sample_plan(self, record: Record, name: str) -> Plan | None:
        if text_model := self._texts.of(record):
            return text_model.plans.get(text_model.plans.capacities[0], 1)
        form = model_sample(record, name, self._settings)
        return self._plans.get(form) if form else None

    def _with_steps(self, info: ModelInfo, plan: Plan) -> ModelInfo:
        device, compiled = self._manager.prepare(plan)
        steps = tuple(
            StepInfo(type(s).__name__, plan.writers.get(s.output.memory), s.output.shape, kernel)
            for s, kernel in zip(plan.program.steps, compiled.executable.kernels, strict=True)
        )
        return replace(info, device=device.id, steps=steps)

    def _record(self, name: str) -> Record:
        return self._catalog.resolve(check_reference(name), "name")[0]


def read_signature(models: Models, record: Record) -> ModelInfo:
    """A description without the steps. It prepares nothing, and is quick the second time."""
    return models._signature(record)


def store_model(
    models: Models, name: str, data: Bytes, condition: Condition | None = None
) -> ModelInfo:
    """Takes bytes only, so that nothing in a request can make it open a file."""
    return models._store(name, bundles.unpack(data), condition)


def restore_model(models: Models, name: str, digest: str, condition: Condition | None) -> str:
    """It is stored anew, and so is checked, guarded and warmed as an upload is."""
    digest, current = check_digest(digest), models.history(name)[0].digest
    if digest == current:
        if condition:
            condition.check(name, current)
        return digest
    if (record := models._catalog.earlier(name, digest)) is None:
        message = f"{name} keeps no model with that digest; choose one from its history"
        raise GemmserveError(message, "not_found", "digest")
    members = {key: member.map() for key, member in record.members.items()}
    return models._store(name, members, condition).digest


def _text_signature(name: str, digest: str, card: TextCard) -> ModelInfo:
    return ModelInfo(name, digest, {}, {}, batched=True, text=card)


def _tensor_signature(name: str, digest: str, model: Model) -> ModelInfo:
    inputs, interface = dict(model.graph.inputs), model.interface
    card = model.card if isinstance(model, ModelWithImages) else None
    return ModelInfo(name, digest, inputs, interface.outputs, interface.batched, image=card)
