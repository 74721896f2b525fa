"""Times whole ONNX models beside every installed peer, and checks everyone's answers.

With no file, it makes and times the int8 ResNet-18 and ResNet-50. Peers that prefer the QDQ form
of NAME.onnx are given NAME-qdq.onnx, if that lies beside it.
"""

from __future__ import annotations

import argparse
import re
import statistics
import sys
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import numpy as np

from benchmarks.harness import report, saved
from benchmarks.harness.results import Result, Score
from benchmarks.harness.timing import time_interleaved
from benchmarks.kernels.suites import model_target
from benchmarks.peers import resnet
from benchmarks.peers.libraries import set_up
from benchmarks.peers.whole_models import PEERS, PROBE_STEP, Build, Run, probe
from gemmserve import Engine, TensorInfo
from gemmserve.engine.compile.plan import Plan
from gemmserve.engine.importers.sources import model_pieces
from gemmserve.engine.runtime.job import Job
from gemmserve.kernels.buffers import Array
from gemmserve.kernels.cpu import available_isas
from gemmserve.kernels.cpu.backend import CpuExecutable
from gemmserve.kernels.steps import Product

_FOLDER = Path("build/models")
_PROFILED_RUNS = 21


def parse(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.models", description=__doc__)
    add = parser.add_argument
    add("models", nargs="*", type=Path, metavar="FILE", help="each with one input")
    add("--input", type=Path, metavar="NPY", help="one sample; by default chelsea.npy, or noise")
    add("--batch", type=int, default=1)
    add("--threads", type=int, default=1)
    isas = available_isas()
    add("--isa", choices=isas, default=isas[0], help="caps us, and the peers that allow it")
    add("--device", default="cpu", help="ours only: cpu, opencl or a device's id")
    add("--peers", default="", metavar="PATTERN", help="only the peers that match")
    add("--rounds", type=int, default=7, help="turns for each contender")
    add("--profile", action="store_true", help="show each step's time on the CPU")
    add("--json", type=Path, metavar="FILE", help="save every figure")
    return parser.parse_args(arguments)


def store(engine: Engine, name: str, model: bytes, x: Array, device: str = "cpu") -> Run:
    engine.models.put(name, model)
    info = engine.models.describe(name)
    feed, output = dict.fromkeys(info.inputs, x), next(iter(info.outputs))
    return lambda: engine.infer(name, feed, device=device)[output].data


def make_input(engine: Engine, path: Path, options: argparse.Namespace) -> Array:
    engine.models.put("model", path)
    [spec] = engine.models.describe("model").inputs.values()
    shape = [224 if length < 0 else length for length in spec.shape[1:]]
    row, photo = np.random.default_rng(0).standard_normal(shape), path.with_name("chelsea.npy")
    if options.input or (photo.exists() and shape == [3, 224, 224]):
        row = np.load(options.input or photo)
    return np.stack([row.reshape(shape).astype(spec.dtype)] * options.batch)


def saturation(engine: Engine, build: Build, qdq: bool, threads: int) -> float:
    """The share of the probe's results that a peer gets wrong."""
    model, x = probe(qdq)
    errors = np.abs(build(model, x, threads)() - store(engine, "probe", model, x)())
    return float(np.mean(errors > 1.5 * PROBE_STEP))


def build_peers(
    engine: Engine, path: Path, x: Array, libraries: dict[str, str], options: argparse.Namespace
) -> Iterator[tuple[str, Run, float]]:
    """Each peer with each form that it can run, and the share of sums that it gets wrong."""
    files = {"": path, "-qdq": path.with_stem(f"{path.stem}-qdq")}
    forms = {
        suffix: b"".join(model_pieces(file)) for suffix, file in files.items() if file.exists()
    }
    for name, (library, build) in PEERS.items():
        if library not in libraries or not re.search(options.peers, name):
            continue
        complaints = []
        for suffix, model in forms.items():
            try:
                with warnings.catch_warnings(action="ignore"):
                    run = build(model, x, options.threads)
                    run()
                    quantized, qdq = b"QuantizeLinear" in model, b"QLinear" not in model
                    wrong = saturation(engine, build, qdq, options.threads) if quantized else 0.0
            except Exception as error:  # one peer's fault should not cost the whole table
                complaints.append(" ".join(repr(error).split())[-150:])
            else:
                yield name + suffix, run, wrong
        if len(complaints) == len(forms):
            print(f"{name} cannot run {path.name}: {complaints[0]}")


def is_right(ours: Array, model: bytes, x: Array) -> bool:
    """Judged by the portable kernels, since the NumPy reference would take too long."""
    with Engine(devices="cpu", cpu_isa="portable") as engine:
        expected = store(engine, "model", model, x[:1])()
    return bool(np.all(ours == expected))


def share_outside_kernels(run: Run) -> float:
    shares, jobs = [], list[Job]()
    results = Job.results

    def noted(job: Job) -> object:
        jobs.append(job)
        return results(job)

    with mock.patch.object(Job, "results", noted):
        for _ in range(_PROFILED_RUNS):
            start = time.perf_counter()
            run()
            shares.append(1 - jobs.pop().run / (time.perf_counter() - start))
    return statistics.median(shares)


def show_steps(engine: Engine, plan: Plan, x: Array) -> None:
    executable = engine._core.manager.devices[0].configure(plan).executable
    assert isinstance(executable, CpuExecutable)
    seconds = np.median([executable.profile([x]) for _ in range(_PROFILED_RUNS)], axis=0)
    for step, kernel, taken in zip(plan.program.steps, executable.kernels, seconds, strict=True):
        shape, node = "×".join(map(str, step.output.shape)), plan.writers.get(step.output.memory)
        rate = step.operations / taken / 1e9
        print(f"  {taken * 1e6:8.1f} µs {rate:7.1f} GOP/s  {kernel:<38} {shape:<16} {node or ''}")


def measure(
    engine: Engine, path: Path, libraries: dict[str, str], options: argparse.Namespace
) -> Result:
    model, x = b"".join(model_pieces(path)), make_input(engine, path, options)
    ours = store(engine, "model", model, x, options.device)
    inputs = dict.fromkeys(engine.models.describe("model").inputs, TensorInfo(x.shape, x.dtype))
    function = engine.configure("infer", model="model", inputs=inputs, device=options.device)
    peers = list(build_peers(engine, path, x, libraries, options))
    calls = {"gemmserve": ours} | {name: run for name, run, _ in peers}
    seconds = time_interleaved(calls, options.rounds, options.threads)

    plan, answer, scores = function._plan, ours(), []
    for name, run, wrong in peers:
        errors = np.abs(run().astype(np.float64) - answer)
        remark = f"{np.mean(errors > 0):.0%} of outputs differ, by up to {errors.max():.2g}"
        scores.append(Score(name, seconds[name], wrong, remark))
    wrong = float(not is_right(answer, model, x))
    our_score = Score("gemmserve", seconds["gemmserve"], wrong, function.kernel)
    on_cpu = options.device == "cpu"
    goal = model_target(path.stem, options.isa, options.threads) if on_cpu else None
    products = (step for step in plan.program.steps if isinstance(step, Product))
    dtype = "float32" if any(step.input.dtype == np.float32 for step in products) else "int8"
    result = Result("models", dtype, path.stem, plan.program.operations, goal, our_score, scores)

    print(report.heading(dtype), report.row(result), report.every_contender(result), sep="\n")
    print(f"  gemmserve spends {share_outside_kernels(ours):.1%} of its time outside its kernels.")
    if options.profile:
        show_steps(engine, plan, x)
    return result


def run(options: argparse.Namespace) -> list[Result]:
    setup = set_up(options.isa, threads=options.threads, batch=options.batch, device=options.device)
    paths = options.models or [resnet.prepare(name, _FOLDER) for name in resnet.NAMES]
    devices = "cpu" if options.device == "cpu" else "cpu,opencl"
    with Engine(threads=options.threads, devices=devices, cpu_isa=options.isa) as engine:
        results = [measure(engine, path, setup["libraries"], options) for path in paths]
    if options.json:
        saved.write(options.json, setup, map(report.record, results))
    return results


def main() -> None:
    if any(result.ours.wrong for result in run(parse(sys.argv[1:]))):
        sys.exit("gemmserve gave a wrong answer.")
