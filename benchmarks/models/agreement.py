"""Checks the answers of everyday models against ONNX Runtime's.

A gap is the largest difference in a result, as a share of the results' range. In float32 it may be
1e-4. Quantized networks amplify every rounding, so there it may be as large as that between ONNX
Runtime with its optimizations and without.
"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

import numpy as np

from benchmarks.models import zoo
from benchmarks.peers.whole_models import onnx_session
from gemmserve import Engine
from gemmserve.kernels.buffers import Array

_FLOAT_GAP = 1e-4


def gap(first: Array, second: Array) -> float:
    return float(np.abs(first - second).max() / np.ptp(second))


def agrees(name: str, folder: Path, device: str) -> bool:
    path, feed = zoo.prepare(name, folder), zoo.sample(name, folder)
    with Engine(devices="cpu" if device == "cpu" else "auto") as engine:
        engine.models.put("model", path)
        batched = engine.models.describe("model").batched
        on_cpu, ours = (
            next(iter(engine.infer("model", feed, device=one).values())).data
            for one in ("cpu", device)
        )
    [optimized, *_] = onnx_session(path, 1, precise=True).run(None, feed)
    gaps, allowed = [gap(ours, optimized)], _FLOAT_GAP
    if not name.endswith("float32"):
        [plain, *_] = onnx_session(path, 1, precise=True, optimize=False).run(None, feed)
        gaps, allowed = [*gaps, gap(ours, plain)], max(gap(plain, optimized), _FLOAT_GAP)
    same = ours.tobytes() == on_cpu.tobytes()
    verdict = "differs from the CPU" if not same else "ok" if min(gaps) <= allowed else "too far"
    shown = " or ".join(f"{each:.1e}" for each in gaps)
    print(
        f"{name:<24} gap {shown:<18} allowed {allowed:.1e}  {batched=!s:<5}  {verdict}", flush=True
    )
    return verdict == "ok"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.models.agreement")
    parser.description = __doc__
    zoo.add_arguments(parser)
    parser.add_argument("--device", default="cpu", help="its bytes must also equal the CPU's")
    options = parser.parse_args()
    verdicts = [agrees(name, options.folder, options.device) for name in zoo.chosen(options)]
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main()
