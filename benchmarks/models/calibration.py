"""How near to float32 our quantizer leaves ResNet-50, beside ONNX Runtime's on the same images.

It fails unless ours is at least as near as each of their calibrations, by every figure. Float32 is
transformers' own export, in ONNX Runtime. It also fails if any of three ResNets, on a whole photo,
loses a clear top class or has an embedding too far from that of its own float32.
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
from benchmarks.harness.kept import kept
from benchmarks.peers import ort_quantizer
from benchmarks.peers.libraries import installed_libraries
from benchmarks.peers.whole_models import onnx_runtime
from gemmserve import Engine
from gemmserve.engine.images.decoding import read_pixels
from gemmserve.engine.images.front import as_input
from gemmserve.engine.text.vectors import cosines
from gemmserve.kernels.buffers import Array

MODEL, INPUT = "microsoft/resnet-50", "pixel_values"
OTHER_MODELS = ("timm/resnet50.a1_in1k", "timm/resnet18.a1_in1k")

_FOLDER = Path("build/calibration")  # for what is slow to make
_SHOWN = ("astronaut", "coffee", "stereo_motorcycle", "hubble_deep_field", "immunohistochemistry")
_SHOWN_GREY = ("coins", "brick", "grass", "clock", "page")
_WHOLE = 18  # the judged images that are not crops come first
_UNSEEN = ("chelsea", "rocket", "retina", "camera", "gravel", "moon", "cell", "text")
_CLEAR_LEAD = 0.2
_LEAST_COSINE = 0.995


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
    signs = {"error": 1, "divergence": 1, "same_top": -1, "same_clear_top": -1}
    return [
        f"{name} is better in {figure}"
        for name, figures in theirs.items()
        for figure, sign in signs.items()
        if sign * np.ravel(figures[figure])[0] < sign * np.ravel(ours[figure])[0]
    ]


def is_faithful(figures: dict[str, Any]) -> bool:
    return not figures["whole_photos_changed"] and figures["worst_cosine"] >= _LEAST_COSINE


def _softmax(logits: Array) -> Array:
    powers: Array = np.exp(logits - logits.max(axis=1, keepdims=True))
    return np.asarray(powers / powers.sum(axis=1, keepdims=True))


def _their_logits(model: Path, images: Array) -> Array:
    def save(path: Path) -> None:
        image, rows = images[:1].copy(), []
        run = onnx_runtime(model.read_bytes(), image, threads=1, precise=True)
        for image[0] in images:
            rows.append(run())
        np.save(path, np.concatenate(rows))

    return np.asarray(np.load(kept(model.with_suffix(".npy"), save)))


def _logits(engine: Engine, name: str, images: list[Image.Image]) -> Array:
    return np.concatenate([engine.infer(name, images=[one])["logits"].data for one in images])


def _measure_ours(
    engine: Engine, name: str, images: list[Image.Image], exact: Array
) -> dict[str, Any]:
    alike = cosines(*(engine.embed(one, images=images[:_WHOLE]) for one in (name, "float32")))
    print(engine.models.describe(name).calibration, alike.round(4), sep="\n")
    embeddings = {"mean_cosine": float(alike.mean()), "worst_cosine": float(alike.min())}
    return measure(_logits(engine, name, images), exact) | embeddings


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, metavar="FILE")
    options = parser.parse_args()

    shown = list(crops(_SHOWN + _SHOWN_GREY, 5, seed=0))
    every = _SHOWN + _SHOWN_GREY + _UNSEEN
    judged = [*photos(every), *crops(_UNSEEN, 4, seed=3), *crops(every, 2, seed=4)]
    floats = kept(_FOLDER / "float32.onnx", export)
    with Engine(devices="cpu") as engine:
        engine.models.put("float32", MODEL)
        card = engine.models.describe("float32").image
        assert card
        shown_inputs, inputs = (
            as_input(np.stack([read_pixels(image, card.preprocessing) for image in images]), card)
            for images in (shown, judged)
        )
        exact = _their_logits(floats, inputs)
        digest = engine.models.put("auto", MODEL, calibrate=shown)
        engine.models.put("int8", MODEL, calibrate=shown, precision="int8")
        ours, narrow = (_measure_ours(engine, name, judged, exact) for name in ("auto", "int8"))
        others = {}
        for model in OTHER_MODELS:
            engine.models.put("float32", model)
            engine.models.put("auto", model, calibrate=shown)
            others[model] = _measure_ours(
                engine, "auto", judged, _logits(engine, "float32", judged)
            )

    theirs = {}
    for name, how in ort_quantizer.CALIBRATIONS.items():
        write = partial(ort_quantizer.quantize, floats, name=INPUT, images=shown_inputs, how=how)
        logits = _their_logits(kept(_FOLDER / f"{name}.onnx", write), inputs)
        theirs[f"ONNX Runtime, {name}"] = measure(logits, exact)
    rows = {"gemmserve": ours, "gemmserve, int8 throughout": narrow} | theirs
    rows |= {f"gemmserve, on {model}": figures for model, figures in others.items()}
    cases = [{"case": name, **figures} for name, figures in rows.items()]
    print(*cases, sep="\n")
    if options.json:
        setup = {"model": MODEL, "shown": len(shown), "digest": digest}
        saved.write(
            options.json, setup | {"libraries": installed_libraries(["onnxruntime"])}, cases
        )
    defaults = {MODEL: ours} | others
    unfaithful = [
        f"{name} is not faithful" for name, one in defaults.items() if not is_faithful(one)
    ]
    sys.exit("; ".join(shortfalls(ours, theirs) + unfaithful) or None)


if __name__ == "__main__":
    main()
