"""The reference as a `Backend`, so that it can stand wherever a device does."""

import time
from dataclasses import dataclass

import numpy as np

from gemmserve.kernels.backend import Timing
from gemmserve.kernels.buffers import Constant
from gemmserve.kernels.program import Program
from gemmserve.kernels.reference.steps import MEANINGS


def evaluate(program, inputs):
    """Runs a program, and returns a function that gives the contents of any of its buffers."""
    memory = {}

    def load(buffer):
        if isinstance(buffer, Constant):
            return buffer.load()
        return memory[buffer.memory].reshape(buffer.shape)

    for buffer, array in zip(program.inputs, inputs, strict=True):
        assert array.dtype == buffer.dtype, f"{array.dtype} given for {buffer}"
        memory[buffer.memory] = array
    for step in program.steps:
        with np.errstate(all="ignore"):  # infinities and NaN are defined results
            results = MEANINGS[type(step)](step, load)
        results = results if isinstance(results, tuple) else (results,)
        for buffer, result in zip(step.writes, results, strict=True):
            stored = result.astype(buffer.dtype, order="C").reshape(buffer.shape)
            assert np.array_equal(stored.ravel(), result.ravel(), equal_nan=True), "must fit"
            memory[buffer.memory] = stored
    return load


@dataclass
class ReferenceExecutable:
    program: Program
    nbytes = 0

    @property
    def kernels(self):
        return [f"{type(step).__name__.lower()}_reference" for step in self.program.steps]

    def run(self, inputs):
        load = evaluate(self.program, inputs)
        return [load(buffer) for buffer in self.program.outputs]

    def run_timed(self, inputs):
        start = time.perf_counter()
        outputs = self.run(inputs)
        return outputs, Timing(transfer=0.0, run=time.perf_counter() - start)


class ReferenceBackend:
    def refusal(self, program):
        return None

    def compile(self, program, cache=None):
        return ReferenceExecutable(program)
