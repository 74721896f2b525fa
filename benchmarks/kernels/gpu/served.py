"""The same work as one client's requests to a server on this machine, with stored weights."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.kernels.gpu import cases
from gemmserve import Client, Tensor
from gemmserve.kernels.buffers import FLOAT32, INT8, Array

_SECONDS, _LEAST_CALLS = 0.1, 3
_DEVICE = "opencl:0"


def product(client: Client, case: cases.Gemm | cases.Conv) -> float:
    step = case.step()
    x, weights = cases.array_of(step.input), cases.array_of(step.weights)
    if isinstance(case, cases.Gemm):
        x, weights = x[0], weights[0]
    output: dict[str, Any] = {"dtype": step.output.dtype.name}
    if step.output.dtype == INT8:
        output["scale"] = 1 / float(cases.multipliers(1, weights[0].size)[0])
    source, stored = (a if a.dtype == FLOAT32 else Tensor(a, scale=1.0) for a in (x, weights))
    client.weights.put("weights", stored)
    if isinstance(case, cases.Gemm):
        call = partial(client.gemm, a=source, b="weights", transpose_b=True)
    else:
        call = partial(client.conv, input=source, weights="weights", layout="NHWC", pads=1)
    return _seconds(partial(call, output=output, device=_DEVICE))


def model(client: Client, file: Path, images: Array) -> float:
    client.models.put("model", file)
    return _seconds(partial(client.infer, "model", {"image": images}, device=_DEVICE))


def _seconds(call: Callable[[], object]) -> float:
    call()
    times: list[float] = []
    while sum(times) < _SECONDS or len(times) < _LEAST_CALLS:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)
