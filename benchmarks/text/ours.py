"""gemmserve's side: a model that is imported once, and where its time goes."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

from benchmarks.harness import x86
from benchmarks.harness.kept import kept_model
from benchmarks.harness.race import take_turn
from benchmarks.text.references import FOLDER
from gemmserve import Engine
from gemmserve.engine.importers.options import Precision
from gemmserve.kernels.backend import Timing
from gemmserve.kernels.buffers import Array
from gemmserve.kernels.cpu.backend import CpuExecutable

STORE = FOLDER / "store"


def stored(engine: Engine, title: str, folder: Path, precision: Precision = "auto") -> str:
    return kept_model(engine, title, folder, precision=precision, truncate=True)


def profile(engine: Engine, name: str, call: Callable[[], object]) -> dict[str, float]:
    """The share of the call's time that each kind of step takes. Products go by their widths."""
    kinds = [
        f"{step.step} to {step.shape[-1]}" if step.step == "Gemm" else step.step
        for step in engine.models.describe(name).steps
    ]
    seconds: defaultdict[str, float] = defaultdict(float)

    def run_timed(executable: CpuExecutable, inputs: Sequence[Array], stop: object) -> Any:
        outputs, steps = executable._native.run_profiled(inputs, None)
        for kind, taken in zip(kinds, steps, strict=True):
            seconds[kind] += taken
        return outputs, Timing(0.0, sum(steps))

    with mock.patch.object(CpuExecutable, "run_timed", run_timed):
        start = time.perf_counter()
        take_turn(call)
        total = time.perf_counter() - start
    seconds["outside the kernels"] = total - sum(seconds.values())
    return {kind: seconds[kind] / total for kind in sorted(seconds, key=lambda k: -seconds[k])}


def share_of_peak(
    config: dict[str, Any], seconds_a_token: float, isa: str, threads: int
) -> float | None:
    """What the products reach in that time, against bare multiply-adds."""
    if (loop := x86.peak_loop("int8", isa)) is None:
        return None
    width = config["hidden_size"]
    weights = config["num_hidden_layers"] * width * (4 * width + 2 * config["intermediate_size"])
    return float(2 * weights / seconds_a_token / (threads * loop() / take_turn(loop)))
