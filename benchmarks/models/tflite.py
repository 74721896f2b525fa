"""The .tflite files of a folder, beside LiteRT with XNNPACK and with its reference kernels."""

from __future__ import annotations

import argparse
import re
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from benchmarks.models.case import Case
from gemmserve import Engine
from gemmserve.kernels.buffers import Array


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--tflite", type=Path, metavar="FOLDER", help="time its .tflite files too")


def cases(options: argparse.Namespace) -> Iterator[Case]:
    for path in sorted(options.tflite.glob("*.tflite")) if options.tflite else ():
        if re.search(options.pattern, path.name):
            feed = _sample(path)
            exact = {"litert-reference": _litert(path, feed, "BUILTIN_REF")}
            yield Case(path.name, path, feed, "litert", _litert(path, feed, "AUTO"), exact)


def _sample(path: Path) -> dict[str, Array]:
    """In the file's order. Any state starts at zero."""
    with Engine(threads=1, devices="cpu") as engine:
        engine.models.put("model", path)
        specs, rng = engine.models.describe("model").inputs, np.random.default_rng(0)
    return {
        name: rng.integers(256, size=np.abs(spec.shape)).astype(spec.dtype)
        for name, spec in specs.items()
        if not spec.optional
    }


def _litert(path: Path, feed: dict[str, Array], kernels: str) -> Callable[[], list[Array]]:
    """AUTO is XNNPACK, and LiteRT's optimized kernels for the nodes that XNNPACK lacks."""
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    resolver = OpResolverType[kernels]
    interpreter = Interpreter(str(path), num_threads=1, experimental_op_resolver_type=resolver)
    interpreter.allocate_tensors()
    indices = (one["index"] for one in interpreter.get_input_details())
    inputs = list(zip(indices, feed.values(), strict=True))
    outputs = [one["index"] for one in interpreter.get_output_details()]

    def run() -> list[Array]:
        for index, array in inputs:
            interpreter.set_tensor(index, array)
        interpreter.invoke()
        return [interpreter.get_tensor(index) for index in outputs]

    return run
