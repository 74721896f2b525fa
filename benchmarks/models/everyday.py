"""Times everyday models on one thread, each beside the peer for its format."""

from __future__ import annotations

import argparse
import statistics
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness import saved
from benchmarks.harness.timing import time_interleaved
from benchmarks.models import tflite, zoo
from benchmarks.models.case import Case
from benchmarks.peers.libraries import set_up
from benchmarks.peers.whole_models import exact_session
from gemmserve import Engine, TensorInfo
from gemmserve.engine.compile.plan import Plan
from gemmserve.kernels.cpu import available_isas
from gemmserve.kernels.cpu.backend import CpuExecutable
from gemmserve.kernels.steps import Conv, Step

_PROFILED_RUNS = 3
_LEAST_SHARE = 0.01  # that is shown


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.models.everyday")
    parser.description = __doc__
    zoo.add_arguments(parser)
    tflite.add_arguments(parser)
    add = parser.add_argument
    add("--rounds", type=int, default=3, help="turns for each contender")
    add("--profile", choices=("kernels", "shapes"), help="show shares of the time, summed by these")
    add("--json", type=Path, metavar="FILE", help="save every figure")
    return parser.parse_args()


def onnx_cases(options: argparse.Namespace) -> Iterator[Case]:
    for name in zoo.chosen(options):
        path, feed = zoo.prepare(name, options.folder), zoo.sample(name, options.folder)
        yield Case(name, path, feed, "ort", partial(exact_session(path).run, None, feed))


def measure(case: Case, options: argparse.Namespace) -> dict[str, Any]:
    with Engine(threads=1, devices="cpu") as engine:
        engine.models.put("model", case.path)
        inputs = {name: TensorInfo(array.shape, array.dtype) for name, array in case.feed.items()}
        # Prepared for its inputs, as the peers are. The smallest models take only microseconds.
        function = engine.configure("infer", model="model", inputs=inputs)
        run: Callable[[], object] = partial(function.run, inputs=case.feed)
        infer: Callable[[], object] = partial(engine.infer, "model", case.feed)
        more = {"infer": infer, **case.others}
        calls = {"ours": run, case.peer: case.run_peer, **more}
        seconds = time_interleaved(calls, options.rounds, threads=1)
        ours, theirs, *rest = (1000 * each for each in seconds.values())
        others = dict(zip(more, rest, strict=True))
        print(
            f"{case.name:<42} {ours:8.3f} ms  {case.peer} {theirs:8.3f} ms  {theirs / ours:.2f}×",
            *(f" {name} {ms:.3f} ms" for name, ms in others.items()),
        )
        if options.profile:
            show_shares(engine, function._plan, case, by_shape=options.profile == "shapes")
    return {"case": case.name, "ms": ours, "peer": case.peer, "peer_ms": theirs, "others": others}


def show_shares(engine: Engine, plan: Plan, case: Case, by_shape: bool) -> None:
    executable = engine._core.manager.devices[0].configure(plan).executable
    assert isinstance(executable, CpuExecutable)
    arrays = plan.feed([case.feed[name] for name in sorted(case.feed)])
    seconds = np.min([executable.profile(arrays) for _ in range(_PROFILED_RUNS)], axis=0)
    times, counts, operations = dict[str, float](), Counter[str](), Counter[str]()
    for step, kernel, taken in zip(plan.program.steps, executable.kernels, seconds, strict=True):
        kind = f"{kernel} {_shapes(step)}" if by_shape else kernel
        times[kind] = times.get(kind, 0) + taken
        counts[kind] += 1
        operations[kind] += step.operations
    for kind in sorted(times, key=lambda kind: -times[kind]):
        if (share := times[kind] / seconds.sum()) >= _LEAST_SHARE:
            rate = operations[kind] / times[kind] / 1e9
            print(f"  {share:4.0%} {times[kind] * 1e3:7.2f} ms {rate:6.1f} GOP/s", end=" ")
            print(f"{counts[kind]:3} × {kind}")


def _shapes(step: Step) -> str:
    buffers = (*step.reads[: 1 if isinstance(step, Conv) else 2], step.output)
    *reads, output = (f"{one.dtype.str[1:]}{list(one.shape)}".replace(" ", "") for one in buffers)
    window = "{}×{} ".format(*step.window.size) if isinstance(step, Conv) else ""
    return f"{window}{' '.join(reads)} → {output}"


def main() -> None:
    options = parse()
    setup = set_up(available_isas()[0], threads=1)
    cases = chain(onnx_cases(options), tflite.cases(options))
    records = [measure(case, options) for case in cases]
    configured = [record["peer_ms"] / record["ms"] for record in records]
    inferred = [record["peer_ms"] / record["others"]["infer"] for record in records]
    for method, ratios in (("configure", configured), ("infer", inferred)):
        mean, least = statistics.geometric_mean(ratios), min(ratios)
        print(f"Through Engine.{method}: geometric mean {mean:.2f}×, least {least:.2f}×")
    if options.json:
        saved.write(options.json, setup, records)


if __name__ == "__main__":
    main()
