"""Sends a model every batch size in random order, and counts the programs that a GPU compiles."""

from __future__ import annotations

import argparse
import sys
import time
from pathlib import Path
from unittest import mock

import numpy as np

from benchmarks.peers import resnet
from gemmserve import Engine
from gemmserve.kernels.buffers import FLOAT32, Array
from gemmserve.kernels.opencl import OpenClBackend

_DEVICE = "opencl:0"


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.models.batches")
    parser.description = __doc__
    add = parser.add_argument
    add("file", nargs="?", type=Path, help="a ResNet in ONNX; by default ResNet-18 is downloaded")
    add("--largest", type=int, default=64, help="the largest batch")
    add("--side", type=int, default=224, help="of an image")
    add("--devices", choices=("auto", "cpu,opencl"), default="auto", help="as for serve")
    return parser.parse_args()


def logits(engine: Engine, images: Array, device: str = _DEVICE) -> Array:
    return engine.infer("model", {resnet.INPUT: images}, device=device)[resnet.OUTPUT].data


def main() -> None:
    options, rng = parse(), np.random.default_rng(0)
    images = rng.standard_normal((options.largest, 3, options.side, options.side), FLOAT32)
    sizes = rng.permutation(options.largest) + 1
    with Engine(devices=options.devices) as engine:
        engine.models.put("model", options.file or resnet.prepare("resnet18", Path("build/models")))
        answers = []
        for title in ("first", "second"):
            spy = mock.patch.object(
                OpenClBackend, "compile", autospec=True, side_effect=OpenClBackend.compile
            )
            with spy as compiles:
                start = time.perf_counter()
                answers += [logits(engine, images[:size]) for size in sizes]
                seconds = time.perf_counter() - start
            print(f"{title} pass: {compiles.call_count} programs compiled, {seconds:.2f} s")
        alone = np.concatenate([logits(engine, image[None]) for image in images])
        on_cpu = logits(engine, images, "cpu")
    wrong = sum(got.tobytes() != alone[: len(got)].tobytes() for got in [*answers, on_cpu])
    print(f"{wrong} of {len(answers)} answers and the CPU's differ from those of each image alone")
    sys.exit(wrong > 0)


if __name__ == "__main__":
    main()
