"""Does `device: "auto"` pick well? Times it beside both fixed choices, transfers included."""

from __future__ import annotations

import argparse
import sys
from functools import partial
from typing import Any

import numpy as np

from benchmarks.harness.timing import time_interleaved
from gemmserve import Engine, Tensor

SIZES = (8, 16, 32, 64, 128, 192, 256, 384, 512, 768, 1024, 2048, 4096)
DEVICES = ("cpu", "opencl", "auto")
_SHARE, _SECONDS = 0.15, 30e-6  # auto may be slower than the better choice by either
_WARM_UP = 10  # calls, in which weights are prepared and close calls are tried both ways


def fields(engine: Engine, dtype: str, size: int) -> dict[str, Any]:
    rng, shape = np.random.default_rng(size), (size, size)
    if dtype == "float32":
        engine.weights.put("w", rng.standard_normal(shape, np.float32))
        return {"a": rng.standard_normal(shape, np.float32), "b": "w"}
    engine.weights.put("w", Tensor(rng.integers(-127, 128, shape, np.int8), 0.01))
    a = Tensor(rng.integers(0, 256, shape, np.uint8), 0.02, 128)
    return {"a": a, "b": "w", "output": {"dtype": "uint8", "scale": size**0.5 / 30}}


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.kernels.placement", description=__doc__
    )
    parser.add_argument("--threads", type=int)
    parser.add_argument("--largest", type=int, default=SIZES[-1])
    parser.add_argument("--rounds", type=int, default=3)
    options, misses = parser.parse_args(), 0
    with Engine(devices="cpu,opencl", threads=options.threads) as engine:
        for device in engine.devices()["devices"]:
            print(device["id"], device["name"], device["path"], device.get("rates"))
        for dtype in ("int8", "float32"):
            print(f"\n{dtype:8}" + "".join(f"{name + ', µs':>13}" for name in DEVICES) + "  ratio")
            for size in (size for size in SIZES if size <= options.largest):
                request = fields(engine, dtype, size)
                calls = {name: partial(engine.gemm, **request, device=name) for name in DEVICES}
                for _ in range(_WARM_UP):  # before the others, which must not prepare its way
                    calls["auto"]()
                seconds = time_interleaved(calls, options.rounds, threads=1)
                best = min(seconds["cpu"], seconds["opencl"])
                missed = seconds["auto"] - best > max(_SHARE * best, _SECONDS)
                misses += missed
                times = "".join(f"{seconds[name] * 1e6:13.0f}" for name in DEVICES)
                print(
                    f"{size:<8}{times}{seconds['auto'] / best:7.2f}{'  miss' * missed}", flush=True
                )
    sys.exit(f"auto missed {misses} times" if misses else 0)


if __name__ == "__main__":
    main()
