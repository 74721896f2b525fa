"""What one replica needs, for sizing a fleet."""

from __future__ import annotations

import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from benchmarks.harness.server import Server, server
from benchmarks.serving.raw_http import MIB
from gemmserve import Tensor

_CLIENTS = 4


def replica(
    models: Annotated[
        list[Path] | None, typer.Argument(help="Each is sent one sample at a time.")
    ] = None,
    store: Annotated[
        str | None, typer.Option(help="A store for scratch use; by default a temporary folder.")
    ] = None,
    seconds: Annotated[float, typer.Option(help="For each load.")] = 3,
) -> None:
    """The processor time, memory and time to start of a server with one thread."""
    with tempfile.TemporaryDirectory() as folder:
        _measure(store or folder, models or [], seconds)


def _measure(store: str, models: list[Path], seconds: float) -> None:
    random, start = np.random.default_rng(0), partial(server, "--threads=1", store=store)
    print("| Load | CPU time a request | Requests a core-second | Memory | Ready after |")
    print("|---|---|---|---|---|")
    with start() as idle:
        _report(idle, "none", None, seconds)
        weights = random.integers(-127, 128, (1024, 1024), np.int8)
        idle.client.weights.put("sizing", Tensor(weights, 0.01))
        for path in models:
            idle.client.models.put(path.stem, path)
    with start("--preload=sizing") as one:
        output = {"dtype": "uint8", "scale": 1, "zero_point": 128}
        for rows in (1, 256):
            a = Tensor(random.integers(0, 256, (rows, 1024), np.uint8), 0.02, 128)
            request = partial(one.client.gemm, a, "sizing", output=output)
            _report(one, f"int8 `/gemm`, {rows} × 1024 × 1024", request, seconds)
    for path in models:
        with start(f"--preload={path.stem}") as one:
            inputs = {
                name: random.random(np.abs(spec.shape)).astype(spec.dtype)
                for name, spec in one.client.models.describe(path.stem).inputs.items()
            }
            _report(one, path.name, partial(one.client.infer, path.stem, inputs), seconds)


def _report(
    served: Server, load: str, request: Callable[[], object] | None, seconds: float
) -> None:
    cost = "| "
    if request is not None:
        request()
        before, end = served.processor_seconds(), time.perf_counter() + seconds
        with ThreadPoolExecutor(_CLIENTS) as threads:
            count = sum(threads.map(_repeat, [request] * _CLIENTS, [end] * _CLIENTS))
        used = served.processor_seconds() - before
        cost = f"{1000 * used / count:.3g} ms | {count / used:.0f}"
    megabytes = served.memory() * MIB / 1e6
    print(f"| {load} | {cost} | {megabytes:.0f} MB | {served.ready_after:.1f} s |", flush=True)


def _repeat(request: Callable[[], object], end: float) -> int:
    count = 0
    while time.perf_counter() < end:
        request()
        count += 1
    return count
