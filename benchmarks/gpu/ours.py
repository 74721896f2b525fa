"""Times steps on an OpenCL backend, and checks what they give."""

from __future__ import annotations

import statistics
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from benchmarks.gpu import programs
from gemmserve.kernels.backend import Backend
from gemmserve.kernels.buffers import FLOAT32, Array, Buffer, Constant
from gemmserve.kernels.program import Program
from gemmserve.kernels.steps import Gemm, Product, Step
from tests.kernels.harness import Cache
from tests.reference import evaluate
from tests.reference.products import float_error_bound


@cache
def _classified_image() -> tuple[Array, Array]:
    """An image, and the reference's logits for it."""
    program = programs.resnet50(1)
    image = programs.random(FLOAT32, program.inputs[0].shape).load()
    return image.ravel(), evaluate(program, [image])(program.outputs[0]).ravel()


class Ours:
    def __init__(self, backend: Backend, rounds: int) -> None:
        self._backend, self._rounds, self._cache = backend, rounds, Cache()
        # Keeps the device busy while the host enqueues what follows, to match the peer's graph.
        self._head_start = programs.Gemm(2048, 4096, 2048, FLOAT32).step()
        self._head_start_seconds = self._device_seconds([self._head_start])

    def seconds_each(self, steps: Sequence[Step]) -> float:
        """By the device's clock, for steps on resident data that run back to back."""
        total = self._device_seconds([self._head_start, *steps])
        return (total - self._head_start_seconds) / len(steps)

    def check(self, step: Product) -> tuple[str, bool]:
        """The kernel's name, and whether some rows or images are the reference's."""
        executable = self._backend.compile(Program((), (step.output,), (step,)), self._cache)
        axis = 1 if isinstance(step, Gemm) else 0
        picks = np.linspace(0, step.output.shape[axis] - 1, 5).astype(int)
        got = executable.run([])[0].take(picks, axis)
        some = Constant.of(step.input.load().take(picks, axis))
        sample = replace(step, input=some, output=Buffer(got.dtype, got.shape))
        load = evaluate(Program((), (sample.output,), (sample,)), [])
        bound = float_error_bound(sample, load) if some.dtype == FLOAT32 else 0
        error = np.abs(got.astype(np.float64) - load(sample.output))
        return executable.kernels[0], bool((error <= bound).all())

    def resnet50(self, images: int) -> tuple[float, float, bool]:
        """Seconds on the device and with transfers, and whether the last logits are exact."""
        program = programs.resnet50(images)
        image, expected = _classified_image()
        pixels = programs.random(FLOAT32, (images, image.size)).load().copy()
        pixels[-1] = image
        executable = self._backend.compile(program, self._cache)
        (logits,) = executable.run([pixels])
        device, wall = [], []
        for _ in range(5 * self._rounds):
            start = time.perf_counter()
            device.append(executable.run_timed([pixels])[1].run)
            wall.append(time.perf_counter() - start)
        exact = np.array_equal(logits[0, -1], expected)
        return statistics.median(device), statistics.median(wall), exact

    def _device_seconds(self, steps: Sequence[Step]) -> float:
        executable = self._backend.compile(Program((), (), tuple(steps)), self._cache)
        executable.run([])
        return statistics.median(executable.run_timed([])[1].run for _ in range(self._rounds))
