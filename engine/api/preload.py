"""Loads the names of `--preload` before a replica is ready, and again when they are replaced."""

from __future__ import annotations

import logging
import threading
from contextlib import suppress

from gemmserve.engine.api.core import Core
from gemmserve.engine.api.samples import model_sample, weights_samples
from gemmserve.engine.compile.plan import Plan
from gemmserve.engine.errors import GemmserveError
from gemmserve.engine.images.stored import image_card_of
from gemmserve.engine.runtime.device import Device
from gemmserve.engine.store.names import check_reference
from gemmserve.engine.store.record import Record
from gemmserve.kernels.backend import DeviceFaultError

_SOONEST, _LATEST = 0.5, 30.0  # seconds between tries
_LAST_WAIT = 0.5  # for a load that is under way, when closing

log = logging.getLogger("gemmserve")


def read_names(text: str) -> list[str]:
    return [check_reference(name, "--preload") for name in text.replace(",", " ").split()]


class Preload:
    """Runs beside the server, so that probes are answered and a missing name can be uploaded."""

    def __init__(self, core: Core, names: list[str]) -> None:
        self._core = core
        self._loaded: dict[str, list[Record]] = {name: [] for name in names}
        # Only until all have been loaded once: deleting a name must not take a fleet out of use.
        self.problem = "--preload is being loaded" if names else None
        self._up: set[str] = set()  # a device that starts later needs them too
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="preload", daemon=True)
        if names:
            self._thread.start()

    def close(self) -> None:
        self._closing.set()
        if self._thread.is_alive():
            self._thread.join(_LAST_WAIT)

    def _run(self) -> None:
        pause, last = 0.0, None
        while not self._closing.wait(pause):
            failures = self._load_all()
            problem = "; ".join(f"{name}: {error}" for name, error in failures.items())
            if problem and problem != last:
                log.warning("preloading failed, and will be retried", extra={"problem": problem})
            if self.problem:  # probes need no key, so they are not told the names
                self.problem = (
                    "--preload has not been loaded; the log says why" if problem else None
                )
            # These cost one call to the store, where others may cost a download and an import.
            codes = {getattr(error, "code", None) for error in failures.values()}
            cheap = codes <= {"not_found", "store_down", "digest_mismatch"}
            pause, last = _SOONEST if cheap else min(2 * pause + _SOONEST, _LATEST), problem

    def _load_all(self) -> dict[str, Exception]:
        failures = {}
        before, self._up = self._up, {one.id for one in self._core.manager.devices if one.up}
        for name, records in self._loaded.items():
            if self._up - before or not records or not all(record.current for record in records):
                records.clear()
                try:
                    records += preload(self._core, name)
                except Exception as error:
                    failures[name] = error
                else:
                    log.info("preloaded", extra={"reference": name})
        return failures


def preload(core: Core, reference: str) -> list[Record]:
    """Reads whatever has this name, weights or a model or both, and prepares it on every device."""
    records = []
    for kind, catalog in core.catalogs.items():
        try:
            record, _ = catalog.resolve(reference, "preload")
        except GemmserveError as error:
            if error.code == "not_found":
                continue
            raise
        if kind == "models":
            _prepare_model(core, record, reference)
        else:
            _prepare_weights(core, record)
        records.append(record)
    if not records:
        raise GemmserveError("no weights and no model have this name", "not_found")
    return records


def _prepare_weights(core: Core, record: Record) -> None:
    for member in record.members.values():
        member.map()  # which verifies it
    # A guess may be wrong, so it neither fails the name nor evicts what is in use.
    for sample in weights_samples(record):
        for device in core.manager.devices:
            room = device.pool.budget if sample.is_likely else device.pool.budget // 2
            if device.pool.nbytes + sample.nbytes <= room:
                with suppress(GemmserveError):
                    _try_preparing(device, core.plans.get(sample.form))


def _prepare_model(core: Core, record: Record, reference: str) -> None:
    if text_model := core.texts.of(record):
        plans = text_model.load()
    else:
        plans = core.images.usual_plans(reference) if image_card_of(record) else []
        has_sample = core.models.describe(reference).steps  # none if the sample is too large
        if has_sample and (form := model_sample(record, reference, core.settings)):
            plans.append(core.plans.get(form))
    for plan in plans:
        core.manager.prepare(plan)  # which raises if the model cannot run at all
        for device in core.manager.devices:
            _try_preparing(device, plan)


def _try_preparing(device: Device, plan: Plan) -> None:
    if device.up and device.forecast(plan).refusal is None:
        with suppress(MemoryError, DeviceFaultError):  # a job would go elsewhere
            device.configure(plan)
