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
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import onnx

from benchmarks.models import zoo
from benchmarks.peers import caps
from benchmarks.peers.runtimes import onnx_session
from benchmarks.peers.whole_models import PROBE_STEP, exact_session, probe
from gemmserve import Engine
from gemmserve.kernels.buffers import Array

_FLOAT_GAP, _ALLOWANCE, _MOST_UNEQUAL = 1e-4, 1.15, 1e-3
_CAPS = ("avx2", "avx")
_PHOTOS = "chelsea camera coins moon hubble_deep_field immunohistochemistry retina gravel"
_QUANTIZERS = ("QuantizeLinear", "DynamicQuantizeLinear", "QLinear", "QGemm")


def samples(name: str, folder: Path) -> list[zoo.Feed]:
    """Texts of 64 lengths, or eight photos that calibration never saw, each turned eight ways."""
    if name.startswith("minilm"):
        return [zoo.sample(name, folder, tokens=count) for count in range(8, 136, 2)]
    photos = (zoo.sample(name, folder, photo) for photo in _PHOTOS.split())
    return [
        {key: np.rot90(image[..., ::step], turns, (2, 3)).copy() for key, image in feed.items()}
        for feed in photos
        for step in (1, -1)
        for turns in range(4)
    ]


def ours(path: Path, feeds: list[zoo.Feed], device: str) -> Array:
    with Engine(threads=1, devices="cpu" if device == "cpu" else "cpu,opencl") as engine:
        engine.models.put("model", path)
        answers = (engine.infer("model", feed, device=device) for feed in feeds)
        return np.concatenate([next(iter(each.values())).data.ravel() for each in answers])


def theirs(path: Path, feeds: list[zoo.Feed]) -> Array:
    session = exact_session(path)
    return np.concatenate([session.run(None, feed)[0].ravel() for feed in feeds])


def configurations(path: Path, feeds: list[zoo.Feed]) -> dict[str, Array]:
    """ONNX Runtime's answers in each, from the reference on. It reads CPUID once in a process."""
    answers = _held_to(None, path, feeds)
    for isa in _CAPS:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            answers |= process.submit(_held_to, isa, path, feeds).result()
    return answers


def _held_to(isa: str | None, path: Path, feeds: list[zoo.Feed]) -> dict[str, Array]:
    if isa and not caps.hide_above(isa):
        print(f"This CPU cannot be held to {isa}, so the check is stricter")
        return {}
    answers = {}
    for optimize in (True, False):
        if not _saturates(path.stem.endswith("qdq"), optimize):
            session = onnx_session(path, 1, precise=True, optimize=optimize)
            results = [session.run(None, feed)[0].ravel() for feed in feeds]
            answers[f"{isa or 'best'} {'on' if optimize else 'off'}"] = np.concatenate(results)
    return answers


def _saturates(qdq: bool, optimize: bool) -> bool:
    """Its precise mode is one of its optimizations. Without those, it computes QDQ in floats."""
    (model, x), (in_floats, _) = probe(qdq), probe(qdq=True)
    [answer] = onnx_session(model, 1, precise=True, optimize=optimize).run(None, {"x": x})
    [exact] = onnx_session(in_floats, 1, precise=True, optimize=False).run(None, {"x": x})
    return bool(np.abs(answer - exact).max() > 1.5 * PROBE_STEP)


def gap(answer: Array, reference: Array) -> float:
    """As a share of the reference's standard deviation."""
    return float(np.sqrt(np.mean((answer - reference.astype(np.float64)) ** 2)) / reference.std())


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
    answer = ours(path, feeds, device)
    if device != "cpu" and answer.tobytes() != ours(path, feeds, "cpu").tobytes():
        return False, "differs from the CPU"
    floats = theirs(zoo.prepare(f"{name.partition('-')[0]}-float32", folder), feeds)
    if name.endswith("float32"):
        largest = float(np.abs(answer - floats).max() / np.ptp(floats))
        return largest <= _FLOAT_GAP, f"up to {largest:.1e} of the range"
    (_, reference), *others = configurations(path, feeds).items()
    our_gap, own = gap(answer, reference), {key: gap(other, reference) for key, other in others}
    levels, share = layer_by_layer(path, feeds[-1])
    remarks = (
        f"gap {our_gap:.2%}",
        "its own " + ", ".join(f"{key} {one:.2%}" for key, one in own.items()),
        f"{share:.1e} of the levels are up to {levels} off",
        f"from float32 we are {gap(answer, floats):.2%}, and it is {gap(reference, floats):.2%}",
    )
    is_close = our_gap <= _ALLOWANCE * max(own.values(), default=0)
    return is_close and levels <= 1 and share <= _MOST_UNEQUAL, "; ".join(remarks)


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
