"""One piece of hardware: its backend, its pool of compiled plans, and its health."""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, Protocol
from weakref import WeakKeyDictionary, WeakValueDictionary

import numpy as np

from gemmserve.engine.compile.plan import Plan
from gemmserve.engine.runtime.forecast import Forecast, Rates
from gemmserve.engine.runtime.measuring import measure_rates, self_test
from gemmserve.engine.runtime.pool import Pool
from gemmserve.engine.store.record import Record
from gemmserve.kernels.backend import Backend, DeviceFaultError, Executable, WeightCache
from gemmserve.kernels.buffers import UINT8, Array
from gemmserve.kernels.cpu import default_float_mode
from gemmserve.kernels.program import Program

_BYTES_PER_STEP = 1024  # what an executable holds besides the arrays that it counts, roughly
_BATCH_BYTES = 32 << 20  # a batch copies its jobs' inputs and results, outside any budget


class OpenBackend(Backend, Protocol):
    def close(self) -> None: ...


@dataclass(frozen=True)
class CompiledPlan:
    """A plan, compiled for one device."""

    executable: Executable
    kernel: str  # the one that does most of the work
    records: tuple[Record, ...]
    nbytes: int


class Device(ABC):
    """A new kind of hardware implements `open` and `details`."""

    kind: str
    rates: Rates
    token_budget = 16_384  # the most tokens that it wants in one run of a text model
    starts_later = False  # whether the engine takes work before this device has started
    is_starting = False  # whether that start is under way
    is_closing = False

    def __init__(self, id: str, name: str, slots: int, memory_budget: int) -> None:
        self.id = id
        self.name = name
        self.slots = slots  # jobs that may run at once
        self.pool: Pool[CompiledPlan] = Pool(memory_budget, lambda entry: entry.records)
        self.backend: OpenBackend | None = None
        self.problem: str | None = "it has not been started"
        self.operations = 0
        self.forecasts: WeakKeyDictionary[Program, Forecast] = WeakKeyDictionary()
        # The plan last compiled from each record. It keeps that record's weights in the pool.
        self._prepared: WeakValueDictionary[int, CompiledPlan] = WeakValueDictionary()

    @abstractmethod
    def open(self) -> OpenBackend:
        """A fresh backend that is ready to run, or DeviceFaultError."""

    @abstractmethod
    def details(self) -> dict[str, Any]:
        """What `/devices` shows that is particular to this kind."""

    @property
    def up(self) -> bool:
        return self.problem is None

    @property
    def state(self) -> str:
        return "up" if self.up else "starting" if self.is_starting else "down"

    def answers_to(self, wanted: str) -> bool:
        """Whether a request with this `device` may run here."""
        return wanted in ("auto", self.kind, self.id)

    def is_wanted(self) -> bool:
        """A slow `open` gives up once the engine closes or the interpreter exits."""
        return not self.is_closing and threading.main_thread().is_alive()

    def start(self) -> None:
        """Opens, tests and measures the device. If any of that fails, it is down."""
        try:
            backend = self.open()
            self_test(backend)
            self.rates = self.measure(backend)
        except Exception as error:  # whatever a lost driver raises, probing must go on
            self.fail(error)
        else:
            self.pool.discard()
            self.backend, self.problem = backend, None

    def measure(self, backend: Backend) -> Rates:
        return measure_rates(backend)

    def fail(self, error: BaseException) -> None:
        self.problem = str(error) or type(error).__name__
        self.backend = None
        self.pool.discard()

    def close(self) -> None:
        backend, self.backend, self.problem = self.backend, None, "it has been closed"
        self.pool.discard()
        if backend is not None:
            backend.close()

    def forecast(self, plan: Plan) -> Forecast:
        forecast = self.forecasts.get(plan.program)
        if forecast is None:
            backend = self.backend
            forecast = self.rates.forecast(plan.program)
            if backend is not None:
                forecast.refusal = backend.refusal(plan.program)
                self.forecasts[plan.program] = forecast
        return forecast

    def batch_share(self, plan: Plan) -> float:
        """The share of a batch that one job takes. Over a half, no job of its size can join it."""
        return plan.io_bytes / _BATCH_BYTES

    def allocate(self, nbytes: int) -> Array:
        """Bytes of the host to put inputs in. Any device can read them."""
        return np.empty(nbytes, UINT8)

    def staged(self, data: Array) -> Array:
        """An input, or a copy of it in memory that the device reads sooner."""
        return data

    def has_weights(self, plan: Plan) -> bool:
        """Whether the stored weights that a plan names are likely to be prepared here."""
        return bool(plan.records) and all(id(record) in self._prepared for record in plan.records)

    def configure(self, plan: Plan) -> CompiledPlan:
        """From the pool if it is there."""
        return self.pool.find(plan.serial) or self.pool.get(
            plan.serial, lambda cache: self._compile(plan, cache)
        )

    def describe(self) -> dict[str, Any]:
        pool = {"bytes": self.pool.nbytes, "budget": self.pool.budget, "functions": len(self.pool)}
        state = {"rates": self.rates.describe()} if self.up else {"problem": self.problem}
        identity = {"id": self.id, "kind": self.kind, "name": self.name, "up": self.up}
        return {**identity, **self.details(), **state, "pool": pool}

    def _compile(self, plan: Plan, cache: WeightCache) -> CompiledPlan:
        backend, steps = self.backend, plan.program.steps
        if backend is None:
            raise DeviceFaultError(self.problem)
        with default_float_mode():  # loading a constant may compute it
            executable = backend.compile(plan.program, cache)
        main = max(range(len(steps)), key=lambda index: steps[index].operations)
        nbytes = executable.nbytes + _BYTES_PER_STEP * len(steps)
        compiled = CompiledPlan(executable, executable.kernels[main], plan.records, nbytes)
        self._prepared.update({id(record): compiled for record in plan.records})
        return compiled
