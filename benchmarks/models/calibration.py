"""How near to float32 our quantizer leaves ResNet-50, beside ONNX Runtime's on the same images.

It fails unless ours is at least as near as each of their calibrations, and keeps the top class of
every whole photo for which float32 leads by 0.2. Float32 is transformers' export, in ONNX Runtime.
"""

from __future__ import annotations

import argparse
import sys
import warnings
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from benchmarks.harness import saved
from benchmarks.peers import ort_quantizer
from benchmarks.peers.libraries import installed_libraries
from benchmarks.peers.text import kept
from benchmarks.peers.whole_models import onnx_runtime
from gemmserve import Engine
from gemmserve.engine.images.decoding import read_pixels
from gemmserve.engine.images.front import as_input
from gemmserve.engine.text.vectors import cosines
from gemmserve.kernels.buffers import Array

MODEL, INPUT = "microsoft/resnet-50", "pixel_values"

_FOLDER = Path("build/calibration")  # for what is slow to make
_SHOWN = ("astronaut", "coffee", "stereo_motorcycle", "hubble_deep_field", "immunohistochemistry")
_SHOWN_GREY = ("coins", "brick", "grass", "clock", "page")
_WHOLE = 18  # the judged images that are not crops come first
_UNSEEN = ("chelsea", "rocket", "retina", "camera", "gravel", "moon", "cell", "text")
_CLEAR_LEAD = 0.2


def photos(names: Iterable[str]) -> Iterator[Image.Image]:
    from skimage import data

    for pixels in (getattr(data, name)() for name in names):
        yield Image.fromarray(pixels[0] if isinstance(pixels, tuple) else pixels)


def crops(names: Iterable[str], count: int, seed: int) -> Iterator[Image.Image]:
    """Each is a square over at least half of its photo's shorter side."""
    random = np.random.default_rng(seed)
    for photo in photos(names):
        for _ in range(count):
            side = int(random.integers(min(photo.size) // 2, min(photo.size) + 1))
            left, top = (int(random.integers(length - side + 1)) for length in photo.size)
            yield photo.crop((left, top, left + side, top + side))


def export(path: Path) -> None:
    sys.modules.setdefault("kernels", None)  # type: ignore[arg-type] # see peers/text/pytorch.py
    import torch
    from onnxruntime.quantization.shape_inference import quant_pre_process
    from transformers import ResNetForImageClassification

    model = ResNetForImageClassification.from_pretrained(MODEL).eval()
    names: dict[str, Any] = {"input_names": [INPUT], "output_names": ["logits"]}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model, (torch.zeros(1, 3, 224, 224),), path, dynamo=False, **names)
    quant_pre_process(path, path)


def measure(logits: Array, exact: Array) -> dict[str, Any]:
    """The error is that of `gemmserve compare`."""
    scores, wanted = (_softmax(one.astype(np.float64)) for one in (logits, exact))
    same = scores.argmax(1) == wanted.argmax(1)
    clear = np.diff(np.sort(wanted)[:, -2:])[:, 0] >= _CLEAR_LEAD
    return {
        "error": float(np.sqrt(np.mean(np.square(logits - exact))) / exact.std()),
        "divergence": float(np.mean(np.sum(wanted * np.log(wanted / scores), axis=1))),
        "same_top": [int(same.sum()), len(same)],
        "same_clear_top": [int(same[clear].sum()), int(clear.sum())],
        "whole_photos_changed": int((clear & ~same)[:_WHOLE].sum()),
    }


def shortfalls(ours: dict[str, Any], theirs: dict[str, dict[str, Any]]) -> list[str]:
    found = [
        f"{name} has a lower {figure}"
        for name, figures in theirs.items()
        for figure in ("error", "divergence")
        if figures[figure] < ours[figure]
    ]
    return found + ["a photo's clear top class has changed"] * bool(ours["whole_photos_changed"])


def _softmax(logits: Array) -> Array:
    powers: Array = np.exp(logits - logits.max(axis=1, keepdims=True))
    return np.asarray(powers / powers.sum(axis=1, keepdims=True))


def _their_logits(path: Path, images: Array) -> Array:
    image, rows = images[:1].copy(), []
    run = onnx_runtime(path.read_bytes(), image, threads=1, precise=True)
    for image[0] in images:
        rows.append(run())
    return np.concatenate(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, metavar="FILE")
    options = parser.parse_args()

    shown = list(crops(_SHOWN + _SHOWN_GREY, 5, seed=0))
    every = _SHOWN + _SHOWN_GREY + _UNSEEN
    judged = [*photos(every), *crops(_UNSEEN, 4, seed=3), *crops(every, 2, seed=4)]
    with Engine(devices="cpu") as engine:
        engine.models.put("ours", MODEL, calibrate=shown)
        info = engine.models.describe("ours")
        card = info.image
        assert card
        shown_inputs, inputs = (
            as_input(np.stack([read_pixels(image, card.preprocessing) for image in images]), card)
            for images in (shown, judged)
        )
        rows = [engine.infer("ours", {INPUT: one[None]})["logits"].data for one in inputs]
        engine.models.put("float32", MODEL)
        vectors = (engine.embed(name, images=judged[:_WHOLE]) for name in ("ours", "float32"))
        alike = cosines(*vectors)
    embeddings = {"mean_cosine": float(alike.mean()), "worst_cosine": float(alike.min())}
    print(info.calibration, info.digest, sep="\n")

    floats = kept(_FOLDER / "float32.onnx", export)
    exact = np.load(
        kept(_FOLDER / "float32.npy", lambda path: np.save(path, _their_logits(floats, inputs)))
    )
    ours, theirs = measure(np.concatenate(rows), exact) | embeddings, {}
    for name, how in ort_quantizer.CALIBRATIONS.items():
        write = partial(ort_quantizer.quantize, floats, name=INPUT, images=shown_inputs, how=how)
        logits = _their_logits(kept(_FOLDER / f"{name}.onnx", write), inputs)
        theirs[f"ONNX Runtime, {name}"] = measure(logits, exact)
    cases = [{"case": name, **figures} for name, figures in ({"gemmserve": ours} | theirs).items()]
    print(*cases, sep="\n")
    if options.json:
        setup = {"model": MODEL, "shown": len(shown), "digest": info.digest}
        saved.write(
            options.json, setup | {"libraries": installed_libraries(["onnxruntime"])}, cases
        )
    sys.exit("; ".join(shortfalls(ours, theirs)) or None)


if __name__ == "__main__":
    main()
