"""Times gemmserve's kernels on one OpenCL device, and checks every result against the CPU's."""

from __future__ import annotations

import statistics
import time
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.kernels.gpu import cases
from gemmserve import Engine, TensorInfo
from gemmserve.kernels.backend import KeepingCache
from gemmserve.kernels.buffers import FLOAT32, Array
from gemmserve.kernels.cpu import CpuBackend
from gemmserve.kernels.opencl import OpenClBackend
from gemmserve.kernels.opencl.tuning.stopwatch import Stopwatch
from gemmserve.kernels.program import Program

_MODEL_RUNS = 15


class Ours:
    def __init__(self, backend: OpenClBackend) -> None:
        self._backend, self._stopwatch = backend, Stopwatch(backend.context)

    def product(self, case: cases.Gemm | cases.Conv) -> dict[str, Any]:
        step, (repeats, rounds, rest) = case.step(), case.pace
        program = Program((), (step.output,), (step,))
        checked = self._backend.compile(program, self._stopwatch.cache)
        (got,) = checked.run([])
        (expected,) = CpuBackend().compile(program, KeepingCache()).run([])
        right = got.tobytes() == expected.tobytes()
        timed = self._stopwatch.compile([case.step(turn) for turn in range(repeats)])
        seconds = self._stopwatch.seconds(timed, rounds, rest) / repeats
        kernel, operations = checked.kernels[0], step.operations
        return {"operations": operations, "us": seconds * 1e6, "kernel": kernel, "right": right}

    def model(self, file: Path, images: Array) -> dict[str, Any]:
        """Its launches take what the host needs to enqueue them, if that is longer."""
        with Engine(devices="cpu") as engine:
            engine.models.put("model", file)
            inputs = {"image": TensorInfo(images.shape, FLOAT32)}
            function = engine.configure("infer", model="model", inputs=inputs)
            expected, program = function.run(inputs={"image": images}), function._plan.program
            executable = self._backend.compile(program, KeepingCache())
        (got,) = executable.run([images])
        device, wall = [], []
        for _ in range(_MODEL_RUNS):
            start = time.perf_counter()
            device.append(executable.run_timed([images])[1].run)
            wall.append(time.perf_counter() - start)
        return {
            "operations": program.operations,
            "us": statistics.median(device) * 1e6,
            "with_transfers_us": statistics.median(wall) * 1e6,
            "right": np.array_equal(got, expected.data),
        }
