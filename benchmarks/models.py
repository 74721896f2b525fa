"""Times whole ONNX models beside the peers that read ONNX, and compares their answers.

examples/resnet_onnx.py writes such models.
"""

from __future__ import annotations

import argparse
import re
import statistics
import time
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import numpy as np

import benchmarks.peers  # noqa: F401  It switches the peers' telemetry off.
from benchmarks.timing import time_interleaved
from gemmserve import Engine, ModelInfo
from gemmserve.kernels.backend import Timing
from gemmserve.kernels.buffers import Array
from gemmserve.kernels.cpu import available_isas, processor_name
from gemmserve.kernels.cpu.backend import CpuExecutable

Feed = dict[str, Array]
Run = Callable[[], Array]  # gives the model's first output

_PROFILED_RUNS = 15


def onnx_runtime(path: Path, feed: Feed, threads: int, precise: bool) -> Run:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.inter_op_num_threads = threads, 1
    options.log_severity_level = 4
    options.add_session_config_entry("session.x64quantprecision", str(int(precise)))
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    return lambda: session.run(None, feed)[0]


def openvino(path: Path, feed: Feed, threads: int) -> Run:
    import openvino

    core = openvino.Core()
    model = core.read_model(path)
    model.reshape({name: list(data.shape) for name, data in feed.items()})
    settings = {
        "INFERENCE_NUM_THREADS": threads,
        "NUM_STREAMS": 1,
        "INFERENCE_PRECISION_HINT": "f32",
        "ENABLE_CPU_PINNING": False,
    }
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    return lambda: request.infer(feed, share_inputs=True, share_outputs=True)[0]


# By name: the module that it needs, and how it is built.
PEERS: dict[str, tuple[str, Callable[[Path, Feed, int], Run]]] = {
    "ort-precise": ("onnxruntime", partial(onnx_runtime, precise=True)),
    "ort": ("onnxruntime", partial(onnx_runtime, precise=False)),
    "openvino": ("openvino", openvino),
}


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.models", description=__doc__)
    add = parser.add_argument
    add("models", nargs="+", type=Path, metavar="FILE")
    add("--input", type=Path, metavar="NPY", help="one sample; by default, random numbers")
    add("--batch", type=int, default=1)
    add("--threads", type=int, default=1)
    add("--isa", choices=available_isas(), help="ours only")
    add("--device", default="cpu", help="ours only: cpu, opencl or a device's id")
    add("--peers", default="", metavar="PATTERN", help="only the peers that match")
    add("--rounds", type=int, default=5, help="turns for each contender")
    add("--profile", action="store_true", help="show each step's time on the CPU")
    return parser.parse_args()


def make_feed(info: ModelInfo, sample: Path | None, batch: int) -> Feed:
    feed, random = {}, np.random.default_rng(0)
    for name, spec in info.inputs.items():
        shape = [224 if length < 0 else length for length in spec.shape[1:]]
        row = np.load(sample) if sample else random.standard_normal(shape)
        feed[name] = np.stack([row.reshape(shape).astype(spec.dtype)] * batch)
    return feed


def build_peers(path: Path, feed: Feed, options: argparse.Namespace) -> dict[str, Run]:
    built = {}
    for name, (module, build) in PEERS.items():
        if re.search(options.peers, name) and find_spec(module):
            try:
                run = build(path, feed, options.threads)
                run()
                built[name] = run
            except Exception as error:  # one peer's fault should not cost the whole table
                print(f"  {name} cannot run it: {' '.join(str(error).split())[-100:]}")
    return built


def profile(run: Run) -> tuple[list[float], float]:
    """The median seconds of each step, and the median share of a call spent outside them."""
    profiles: list[list[float]] = []

    def profiled(executable: CpuExecutable, inputs: list[Array]) -> tuple[list[Array], Timing]:
        outputs, seconds = executable._native.run_profiled(inputs)
        profiles.append(seconds)
        return outputs, Timing(0.0, sum(seconds))

    outside = []
    with mock.patch.object(CpuExecutable, "run_timed", profiled):
        for _ in range(_PROFILED_RUNS):
            start = time.perf_counter()
            run()
            outside.append(1 - sum(profiles[-1]) / (time.perf_counter() - start))
    return np.median(profiles, axis=0).tolist(), statistics.median(outside)


def measure(engine: Engine, path: Path, options: argparse.Namespace) -> None:
    print(f"\n{path.name}")
    engine.models.put("model", path)
    info = engine.models.describe("model")
    feed, output = make_feed(info, options.input, options.batch), next(iter(info.outputs))

    def ours() -> Array:
        return engine.infer("model", feed, device=options.device)[output].data

    runs, expected = {"gemmserve": ours} | build_peers(path, feed, options), ours()
    seconds = time_interleaved(runs, options.rounds, options.threads)
    print(f"  {'':<12} {'ms':>8} {'over ours':>10} {'outputs that differ':>20} {'by up to':>9}")
    for name, run in runs.items():
        errors = np.abs(run().astype(np.float64) - expected)
        print(
            f"  {name:<12} {seconds[name] * 1e3:8.2f} {seconds[name] / seconds['gemmserve']:10.2f} "
            f"{np.mean(errors > 0):20.1%} {errors.max():9.2g}"
        )
    if options.device == "cpu":
        steps, outside = profile(ours)
        print(f"  Outside its kernels, gemmserve spends {outside:.1%} of its time.")
        for step, taken in zip(info.steps, steps, strict=True) if options.profile else ():
            shape = "×".join(map(str, step.shape))
            print(f"  {taken * 1e6:8.1f} µs  {step.kernel:<34} {shape:<16} {step.node or ''}")


def main() -> None:
    options = parse()
    devices = "cpu" if options.device == "cpu" else "cpu,opencl"
    isa = options.isa or available_isas()[0]
    print(f"{processor_name()}; {isa}; threads: {options.threads}; batch: {options.batch}")
    with Engine(threads=options.threads, devices=devices, cpu_isa=isa) as engine:
        for path in options.models:
            measure(engine, path, options)


if __name__ == "__main__":
    main()
