"""Compiles programs into C++ objects that run in one call."""

from __future__ import annotations

from collections.abc import Sequence

from gemmserve.kernels.backend import StopFlag, Timing, WeightCache
from gemmserve.kernels.buffers import Array
from gemmserve.kernels.cpu import _native
from gemmserve.kernels.cpu.fields import Fields, Layout
from gemmserve.kernels.host import default_threads
from gemmserve.kernels.program import Program

_BYTES_PER_STEP = 512  # about what a step's C++ object takes


class CpuExecutable:
    def __init__(
        self, program: Program, cache: WeightCache, pool: _native.ThreadPool, isa: str
    ) -> None:
        layout = Layout(program, cache)
        self._native = _native.Executable(pool, isa, layout)
        self.kernels = tuple(
            self._native.add_step(type(step).__name__, Fields(step, layout))
            for step in program.steps
        )
        self.nbytes = layout.parameter_bytes + _BYTES_PER_STEP * len(program.steps)
        self.run = self._native.run

    def run_timed(
        self, inputs: Sequence[Array], stop: StopFlag | None = None
    ) -> tuple[list[Array], Timing]:
        outputs, seconds = self._native.run_profiled(inputs, stop.byte if stop else None)
        return outputs, Timing(0.0, sum(seconds))

    def profile(self, inputs: Sequence[Array]) -> list[float]:
        """Runs once, and gives the seconds that each step took."""
        return self._native.run_profiled(inputs, None)[1]


class CpuBackend:
    """Workers join a run only while fewer than `threads` threads compute. Callers never wait."""

    def __init__(self, threads: int | None = None, isa: str | None = None) -> None:
        available = _native.available_isas()
        self.isa = available[0] if isa is None else isa.lower()
        if self.isa not in available:
            raise ValueError(
                f"the instruction set {isa!r} is not available here; "
                f"choose from {', '.join(available)}"
            )
        self.threads = default_threads() if threads is None else threads
        if self.threads < 1:
            raise ValueError(f"threads must be at least 1, not {threads}")
        self._pool = _native.ThreadPool(self.threads)

    def refusal(self, program: Program) -> str | None:
        return None

    def compile(self, program: Program, cache: WeightCache) -> CpuExecutable:
        return CpuExecutable(program, cache, self._pool, self.isa)

    def close(self) -> None:
        """Ends the worker threads. Executables still run, each on its caller's thread."""
        self._pool.close()
