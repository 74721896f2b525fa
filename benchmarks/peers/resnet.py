"""Published ResNets as ONNX files that the peers can run too, and photographs to show them."""

from __future__ import annotations

import logging
import sys
import tempfile
import warnings
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

INPUT, OUTPUT = "image", "logits"
PHOTOS = ("chelsea", "coffee", "camera")
_CALIBRATION = (*PHOTOS, "astronaut", "rocket")
NAMES = ("resnet18", "resnet50")


def prepare(name: str, folder: Path) -> Path:
    """Puts the photographs and both 8-bit forms of the model in a folder that lacks them."""
    folder.mkdir(parents=True, exist_ok=True)
    for title in PHOTOS:
        if not (path := folder / f"{title}.npy").exists():
            np.save(path, photo(title))
    if not (path := folder / f"{name}.onnx").exists():
        with tempfile.TemporaryDirectory(dir=folder) as temporary:
            print(f"Downloading, exporting and quantizing {name}…", file=sys.stderr)
            floats = export(name, Path(temporary, "float32.onnx"))
            for form, file in (("QDQ", f"{name}-qdq.onnx"), ("QOperator", path.name)):
                quantize(floats, Path(temporary, file), form).rename(folder / file)
    return path


@cache
def photo(name: str) -> np.ndarray:
    """One of scikit-image's, as the models were trained to see it: [1, 3, 224, 224]."""
    from skimage import color, data, transform

    pixels = getattr(data, name)()
    pixels = color.gray2rgb(pixels) if pixels.ndim == 2 else pixels
    pixels = transform.rescale(pixels, 236 / min(pixels.shape[:2]), order=3, channel_axis=2)
    top, left = ((length - 224) // 2 for length in pixels.shape[:2])
    pixels = pixels[top : top + 224, left : left + 224]
    pixels = (pixels - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    return np.ascontiguousarray(pixels.transpose(2, 0, 1)[None], np.float32)


def export(name: str, path: Path, dynamo: bool = True) -> Path:
    """Downloads timm's weights, and writes the float32 model with a dynamic batch axis."""
    import torch
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    from benchmarks.peers.resnet_torch import network

    model = network(name)
    model.load_state_dict(load_file(hf_hub_download(f"timm/{name}.a1_in1k", "model.safetensors")))
    batch: dict[str, Any] = (
        {"dynamic_shapes": [{0: "batch"}]}
        if dynamo
        else {"dynamic_axes": {INPUT: {0: "batch"}, OUTPUT: {0: "batch"}}}
    )
    example = (torch.zeros(2, 3, 224, 224),)
    names = {"input_names": [INPUT], "output_names": [OUTPUT]}
    logging.disable(logging.WARNING)  # both libraries remark on much that does not matter here
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            model.eval(), example, path, dynamo=dynamo, verbose=False, **names, **batch
        )
    return path


def quantize(
    source: Path,
    path: Path,
    form: str = "QOperator",
    activations: str = "QUInt8",
    per_channel: bool = True,
) -> Path:
    """ONNX Runtime's static quantizer, calibrated on five photographs. Use more in earnest."""
    from onnxruntime import quantization

    class Photos(quantization.CalibrationDataReader):  # type: ignore[misc]
        feeds: Iterator[dict[str, np.ndarray]] = ({INPUT: photo(name)} for name in _CALIBRATION)

        def get_next(self) -> dict[str, np.ndarray] | None:
            return next(self.feeds, None)

    quantization.quantize_static(
        source,
        path,
        Photos(),
        quant_format=quantization.QuantFormat[form],
        activation_type=quantization.QuantType[activations],
        per_channel=per_channel,
    )
    return path
