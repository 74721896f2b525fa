"""The reference as a `Backend`, so that it can stand wherever a device does."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gemmserve.kernels.backend import StopFlag, StoppedError, Timing, WeightCache
from gemmserve.kernels.buffers import Array, Buffer, Constant
from gemmserve.kernels.program import Program
from gemmserve.kernels.reference.operands import Load
from gemmserve.kernels.reference.steps import MEANINGS


def evaluate(program: Program, inputs: Sequence[Array], stop: StopFlag | None = None) -> Load:
    """Runs a program, and returns a function that gives the contents of any of its buffers."""
    counts = program.live_counts(inputs)
    memory: dict[object, Array] = {}

    def load(buffer: Buffer) -> Array:
        if isinstance(buffer, Constant):  # one with an extent holds more than its live part
            return buffer.source().ravel()[: buffer.size].reshape(buffer.shape)
        return memory[buffer.memory].reshape(buffer.shape)

    for buffer, array in zip(program.inputs, inputs, strict=True):
        assert array.dtype == buffer.dtype, f"{array.dtype} given for {buffer}"
        memory[buffer.memory] = array
    for step in program.resized(counts).steps:
        if stop and stop.is_set():
            raise StoppedError
        with np.errstate(all="ignore"):  # infinities and NaN are defined results
            results = MEANINGS[type(step)](step, load)
        results = results if isinstance(results, tuple) else (results,)
        for buffer, result in zip(step.writes, results, strict=True):
            stored = result.astype(buffer.dtype, order="C").reshape(buffer.shape)
            assert np.array_equal(stored.ravel(), result.ravel(), equal_nan=True), "must fit"
            memory[buffer.memory] = stored

    def load_live(buffer: Buffer) -> Array:
        return memory[buffer.memory].reshape(program.live_shape(buffer, counts))

    return load_live


@dataclass
class ReferenceExecutable:
    program: Program
    nbytes = 0

    @property
    def kernels(self) -> list[str]:
        return [f"{type(step).__name__.lower()}_reference" for step in self.program.steps]

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        return self.run_timed(inputs)[0]

    def run_timed(
        self, inputs: Sequence[Array], stop: StopFlag | None = None
    ) -> tuple[list[Array], Timing]:
        start = time.perf_counter()
        load = evaluate(self.program, inputs, stop)
        outputs = [load(buffer) for buffer in self.program.outputs]
        return outputs, Timing(transfer=0.0, run=time.perf_counter() - start)


class ReferenceBackend:
    def refusal(self, program: Program) -> str | None:
        return None

    def compile(self, program: Program, cache: WeightCache | None = None) -> ReferenceExecutable:
        return ReferenceExecutable(program)
