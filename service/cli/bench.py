"""`gemmserve bench`: what this machine's devices do on common shapes."""

from __future__ import annotations

import math
import statistics
import time
from dataclasses import dataclass, field
from importlib.metadata import version
from typing import Annotated, Any

import numpy as np
import orjson

from gemmserve.engine.api.engine import Engine
from gemmserve.engine.tensors.tensor import Tensor
from gemmserve.service.cli.flags import AsJson, Devices, flag
from gemmserve.service.cli.progress import progress_bar
from gemmserve.service.settings import read_settings


@dataclass(frozen=True)
class _Case:
    title: str
    input: tuple[int, ...]
    weights: tuple[int, ...]  # output channels first
    options: dict[str, Any] = field(default_factory=dict)


def _gemm(rows: int, depth: int, columns: int) -> _Case:
    return _Case(f"gemm {rows}×{depth}×{columns}", (rows, depth), (columns, depth))


def _conv(
    side: int, inputs: int, outputs: int, size: int, stride: int = 1, groups: int = 1
) -> _Case:
    title = f"conv {size}×{size}/{stride} {side}²×{inputs}→{'depthwise' if groups > 1 else outputs}"
    options = {"layout": "NHWC", "pads": size // 2, "strides": stride, "groups": groups}
    return _Case(title, (1, side, side, inputs), (outputs, size, size, inputs // groups), options)


_CASES = (
    _gemm(1, 4096, 4096),
    _gemm(16, 1024, 1024),
    _gemm(128, 768, 3072),
    _gemm(1024, 1024, 1024),
    _gemm(64, 64, 64),
    _conv(56, 64, 64, 3),
    _conv(14, 256, 256, 3),
    _conv(56, 64, 256, 1),
    _conv(224, 3, 64, 7, stride=2),
    _conv(112, 32, 32, 3, groups=32),
)


def bench(
    devices: Devices = None,
    threads: Annotated[str | None, flag("N", "As for serve.")] = None,
    cpu_isa: Annotated[str | None, flag("NAME", "As for serve.")] = None,
    seconds: Annotated[float, flag("N", "To spend on each figure.", min=0)] = 0.25,
    as_json: AsJson = False,
) -> None:
    """Time common shapes on each device.

    The weights are prepared beforehand, and transfers are included.
    """
    settings = read_settings(devices=devices, threads=threads, cpu_isa=cpu_isa)
    with Engine(**settings.model_dump(include={"devices", "threads", "cpu_isa"})) as engine:
        found = [device for device in engine.devices()["devices"] if device["up"]]
        runs = [(d["id"], t, case) for d in found for t in ("int8", "float32") for case in _CASES]
        with progress_bar() as bar:
            shown = bar.track(runs, description="Timing")
            results = [_measure(engine, *run, seconds) for run in shown]
    if as_json:
        figures = {"version": version("gemmserve"), "devices": found, "results": results}
        print(orjson.dumps(figures, option=orjson.OPT_INDENT_2).decode())
        return
    for device in found:
        print(
            f"\n{device['id']}: {device['name']} ({device['path']})\n{'µs':>52}{'GOP/s':>9}  kernel"
        )
        for row in (row for row in results if row["device"] == device["id"]):
            speed = f"{row['microseconds']:12.1f}{row['gigaops']:9.1f}"
            print(f"{row['dtype']:8}{row['case']:32}{speed}  {row['kernel']}")


def _measure(
    engine: Engine, device: str, dtype: str, case: _Case, seconds: float
) -> dict[str, Any]:
    rng, depth = np.random.default_rng(0), math.prod(case.weights[1:])
    x, w = (Tensor(rng.standard_normal(shape, np.float32)) for shape in (case.input, case.weights))
    fields: dict[str, Any] = {"device": device, **case.options}
    if dtype == "int8":
        x = Tensor(rng.integers(0, 256, case.input, np.uint8), 0.02, 128)
        w = Tensor(np.rint(w.data * 32).clip(-127, 127).astype(np.int8), 0.01)
        fields["output"] = {"dtype": "uint8", "scale": depth**0.5 / 64, "zero_point": 128}
    if case.options:
        function = engine.configure("conv", input=x.info, weights=w, **fields)
    else:
        function = engine.configure("gemm", a=x.info, b=w, transpose_b=True, **fields)
    inputs = {"input" if case.options else "a": x.data}
    operations = 2 * depth * function.run(**inputs).data.size
    times: list[float] = []
    stop = time.perf_counter() + seconds
    while (start := time.perf_counter()) < stop or not times:
        function.run(**inputs)
        times.append(time.perf_counter() - start)
    median = statistics.median(times)
    return {
        "device": device,
        "dtype": dtype,
        "case": case.title,
        "microseconds": median * 1e6,
        "gigaops": operations / median / 1e9,
        "kernel": function.kernel,
    }
