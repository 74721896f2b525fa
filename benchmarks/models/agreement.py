"""Checks the answers of everyday models against ONNX Runtime's, on the same file.

In float32, no result may differ by more than 1e-4 of the results' range.

A quantized network amplifies a float's last bit, so there ONNX Runtime also differs from itself.
Its configurations are its optimizations on and off, each on the CPU's best instructions, held to
AVX2 and held to AVX, less those whose sums saturate on a probe. The first of them, which users get,
is the reference. A gap is the root-mean-square difference from the reference, over all the results
of 64 inputs. A file passes if:

- our gap is at most 1.15 times the widest gap of another configuration. That factor allows for
  sampling, so where all configurations give the same bytes, we must give them too; and
- given our quantized tensors, ONNX Runtime makes each next one within a level of ours, with at most
  one value in 1,000 unequal.
"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

import numpy as np
import onnx

from benchmarks.models import zoo
from benchmarks.peers.whole_models import exact_session
from gemmserve import Engine
from gemmserve.kernels.buffers import Array

_FLOAT_GAP, _MOST_UNEQUAL = 1e-4, 1e-3
_OTHER_FORMAT = {"qdq": "qoperator", "qoperator": "qdq"}
_QUANTIZERS = ("QuantizeLinear", "DynamicQuantizeLinear", "QLinear", "QGemm")


def samples(name: str, folder: Path) -> list[zoo.Feed]:
    if name.startswith("minilm"):
        return [zoo.sample(name, folder, tokens=count) for count in (16, 32, 64, 128)]
    return [zoo.sample(name, folder, photo) for photo in ("chelsea", "camera")]


def ours(path: Path, feeds: list[zoo.Feed], device: str) -> Array:
    with Engine(devices="cpu" if device == "cpu" else "cpu,opencl") as engine:
        engine.models.put("model", path)
        answers = (engine.infer("model", feed, device=device) for feed in feeds)
        return np.concatenate([next(iter(each.values())).data.ravel() for each in answers])


def theirs(path: Path, feeds: list[zoo.Feed], optimize: bool = True) -> Array:
    session = exact_session(path, optimize)
    return np.concatenate([session.run(None, feed)[0].ravel() for feed in feeds])


def gap(first: Array, second: Array) -> float:
    return float(np.abs(first - second).max() / np.ptp(second))


def layer_by_layer(path: Path, feed: zoo.Feed) -> tuple[int, float]:
    """The most levels by which a quantized value differs, and the share of them that differ."""
    model = onnx.load(path)
    nodes = [node for node in model.graph.node if node.op_type.startswith(_QUANTIZERS)]
    with Engine(devices="cpu") as engine:
        engine.models.put("model", path)
        results = engine.infer("model", feed, outputs=[node.output[0] for node in nodes])
    tensors = {name: tensor.data for name, tensor in results.items()}
    del model.graph.output[:], model.graph.value_info[:]
    for node in nodes:  # its readers get our tensor, and its own becomes an output
        name, node.output[0] = node.output[0], f"their {node.output[0]}"
        kind = onnx.helper.np_dtype_to_tensor_dtype(tensors[name].dtype)
        model.graph.input.append(onnx.helper.make_tensor_value_info(name, kind, None))
        model.graph.output.add(name=node.output[0])
    cut = model.SerializeToString()
    answers = (exact_session(cut, optimize).run(None, feed | tensors) for optimize in (True, False))
    nearer = (
        min((np.abs(mine.astype(np.int16) - other).ravel() for other in others), key=np.sum)
        for mine, *others in zip(tensors.values(), *answers, strict=True)
    )
    errors = np.concatenate(list(nearer))
    return int(errors.max()), float(np.mean(errors > 0))


def judge(name: str, folder: Path, device: str) -> tuple[bool, str]:
    path, feeds = zoo.prepare(name, folder), samples(name, folder)
    answer, optimized = ours(path, feeds, device), theirs(path, feeds)
    if device != "cpu" and answer.tobytes() != ours(path, feeds, "cpu").tobytes():
        return False, "differs from the CPU"
    if name.endswith("float32"):
        return gap(answer, optimized) <= _FLOAT_GAP, f"gap {gap(answer, optimized):.1e}"
    plain = theirs(path, feeds, optimize=False)
    nearer, own = min(gap(answer, optimized), gap(answer, plain)), gap(plain, optimized)
    levels, share = layer_by_layer(path, feeds[-1])
    remark = f"gap {nearer:.1e}, its own {own:.1e}"
    is_close = levels <= 1 and share <= _MOST_UNEQUAL
    network, _, form = name.partition("-")
    if form in _OTHER_FORMAT:
        other = theirs(zoo.prepare(f"{network}-{_OTHER_FORMAT[form]}", folder), feeds)
        remark += f", or {(across := gap(other, optimized)):.1e} to its other format"
        is_close &= nearer <= max(own, across)
    return is_close, f"{remark}; {share:.1e} of the levels are up to {levels} off"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.models.agreement")
    parser.description = __doc__
    zoo.add_arguments(parser)
    parser.add_argument("--device", default="cpu", help="its bytes must also equal the CPU's")
    options, failures = parser.parse_args(), 0
    for name in zoo.chosen(options):
        passed, remark = judge(name, options.folder, options.device)
        print(f"{name:<24} {'passes' if passed else 'FAILS':<7} {remark}", flush=True)
        failures += not passed
    sys.exit(failures > 0)


if __name__ == "__main__":
    main()
