"""How long a program should take on a device: from its measured rates, then from experience."""

from __future__ import annotations

from dataclasses import dataclass, field

from gemmserve.kernels.buffers import FLOAT32, Constant
from gemmserve.kernels.program import Program
from gemmserve.kernels.steps import Lstm, Product, Step
from gemmserve.kernels.transformer_steps import Attention

_PREPARE_RATE = 1e9  # bytes a second to read, verify, pack and upload weights
_TRUSTED_AFTER = 3  # runs; the first ones pay for cold caches and new allocations


@dataclass(slots=True)
class Forecast:
    """One program on one device that it has to itself, in seconds.

    A `fill` is the share of the program's capacity that a run uses.
    """

    full: float  # a run at its capacity
    prepare: float  # more, if its weights are not there yet
    fixed: float  # the part of `full`, as first forecast, that is the same for any number of rows
    runs: int = 0
    refusal: str | None = None  # why the device cannot run it at all
    _fixed_share: float = field(init=False)

    def __post_init__(self) -> None:
        self._fixed_share = min(self.fixed / self.full, 1.0)

    def seconds(self, fill: float) -> float:
        return self.full * self._share(fill)

    @property
    def trusted(self) -> bool:
        return self.runs >= _TRUSTED_AFTER

    def observe(self, seconds: float, fill: float, waited: float = 0.0) -> None:
        """Noise only ever adds time, so a faster run counts at once and a slower one slowly.

        Of those seconds, its thread `waited` some for the interpreter lock. A GPU may or may not
        have worked meanwhile, so of the times that are possible, the nearest to ours counts.
        """
        self.runs += 1
        seconds = min(max(self.seconds(fill), seconds - waited), seconds)
        full = seconds / self._share(fill)
        if self.runs == _TRUSTED_AFTER or (self.trusted and full < self.full):
            self.full = full
        elif self.trusted:
            self.full += (min(full, 4 * self.full) - self.full) / 8

    def _share(self, fill: float) -> float:
        return self._fixed_share + (1 - self._fixed_share) * fill


@dataclass(frozen=True)
class Rates:
    overhead: float  # seconds for the smallest program
    integer: float  # operations a second in 8-bit products
    floating: float  # and in float32 ones
    memory: float  # bytes a second that a step reads and writes
    transfer: float  # bytes a second to and from the host

    def forecast(self, program: Program) -> Forecast:
        moved = sum(buffer.nbytes for buffer in (*program.inputs, *program.outputs))
        seconds = self.overhead + moved / self.transfer
        stored = fixed = 0.0
        for step in program.steps:
            seconds += self._step_seconds(step)
            stored += sum(buffer.nbytes for buffer in step.reads if isinstance(buffer, Constant))
            if isinstance(step, Product):
                fixed += step.weights.nbytes / self.memory
                if not isinstance(step.weights, Constant):  # sent and packed on every run
                    packing = step.weights.nbytes * 3 / self.memory
                    seconds += packing
                    fixed += packing + step.weights.nbytes / self.transfer
        return Forecast(seconds, stored / _PREPARE_RATE, self.overhead + fixed)

    def describe(self) -> dict[str, float]:
        figures = {
            "overhead_microseconds": self.overhead * 1e6,
            "int8_gigaops": self.integer / 1e9,
            "float32_gigaflops": self.floating / 1e9,
        }
        return {name: float(f"{figure:.3g}") for name, figure in figures.items()}

    def _step_seconds(self, step: Step) -> float:
        traffic = sum(buffer.nbytes for buffer in (*step.reads, *step.writes))
        if isinstance(step, Product):
            rate = self.floating if step.input.dtype == FLOAT32 else self.integer
        elif isinstance(step, Attention):
            rate = self.floating
        elif isinstance(step, Lstm):
            rate, traffic = self.integer, step.weights.nbytes * step.output.shape[0]
        else:
            rate = self.memory
        launch = self.overhead / 8
        return launch + max(step.operations / rate, traffic / self.memory)
