"""Published ResNets as quantized ONNX files, and photographs to show them.

python -m examples.resnet FOLDER    writes every form of both, for the tests of real models
"""

from __future__ import annotations

import itertools
import logging
import os
import sys
import tempfile
import warnings
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

INPUT, OUTPUT = "image", "logits"
PHOTOS = ("chelsea", "coffee", "camera")
_CALIBRATION = (*PHOTOS, "astronaut", "rocket")
_BLOCKS = {"resnet18": (2, 2, 2, 2), "resnet50": (3, 4, 6, 3)}
NAMES = tuple(_BLOCKS)


def prepare(name: str, folder: Path) -> Path:
    """Puts the photographs and both 8-bit forms of the model in a folder that lacks them."""
    folder.mkdir(parents=True, exist_ok=True)
    for title in PHOTOS:
        if not (path := folder / f"{title}.npy").exists():
            np.save(path, photo(title))
    if not (path := folder / f"{name}.onnx").exists():
        with tempfile.TemporaryDirectory(dir=folder) as temporary:
            floats = export(name, Path(temporary, "float32.onnx"))
            for form, file in (("QDQ", f"{name}-qdq.onnx"), ("QOperator", path.name)):
                quantize(floats, Path(temporary, file), form).rename(folder / file)
    return path


def prepare_every_form(name: str, folder: Path) -> None:
    """Files whose names agree up to the first dot hold the same network."""
    from onnxruntime.quantization.shape_inference import quant_pre_process

    prepare(name, folder)
    for exporter in ("dynamo", "torchscript"):
        plain = export(name, folder / f"{name}-{exporter}.float32.onnx", exporter == "dynamo")
        processed = folder / f"{name}-{exporter}-preprocessed.float32.onnx"
        quant_pre_process(plain, processed)
        for source, grain, kind, form in itertools.product(
            (plain, processed), ("channel", "tensor"), ("QUInt8", "QInt8"), ("QOperator", "QDQ")
        ):
            stem = source.name.partition(".")[0]
            path = folder / f"{stem}-per-{grain}.{kind}.{form}.onnx"
            print(path if path.exists() else quantize(source, path, form, kind, grain == "channel"))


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


def network(name: str) -> Any:
    """The architecture, with timm's names for its parameters."""
    from torch import nn

    def conv(inputs: int, outputs: int, size: int, stride: int) -> Any:
        return nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)

    class Block(nn.Module):  # type: ignore[misc]
        def __init__(self, inputs: int, width: int, stride: int) -> None:
            super().__init__()
            basic = [(width, 3, stride), (width, 3, 1)]
            bottleneck = [(width, 1, 1), (width, 3, stride), (4 * width, 1, 1)]
            self.layers, self.outputs = [], inputs
            for number, (outputs, *window) in enumerate(
                basic if name == "resnet18" else bottleneck, 1
            ):
                self.layers.append((conv(self.outputs, outputs, *window), nn.BatchNorm2d(outputs)))
                self.add_module(f"conv{number}", self.layers[-1][0])
                self.add_module(f"bn{number}", self.layers[-1][1])
                self.outputs = outputs
            self.downsample = nn.Sequential()
            if (inputs, stride) != (outputs, 1):
                self.downsample.extend([conv(inputs, outputs, 1, stride), nn.BatchNorm2d(outputs)])

        def forward(self, x: Any) -> Any:
            y = x
            for index, (convolve, normalize) in enumerate(self.layers):
                y = normalize(convolve(y.relu() if index else y))
            return (y + self.downsample(x)).relu()

    model, channels = nn.Sequential(), 64
    model.add_module("conv1", conv(3, channels, 7, 2))
    model.add_module("bn1", nn.BatchNorm2d(channels))
    model.add_module("act1", nn.ReLU())
    model.add_module("maxpool", nn.MaxPool2d(3, 2, 1))
    for stage, count in enumerate(_BLOCKS[name]):
        blocks = nn.Sequential()
        for index in range(count):
            blocks.append(Block(channels, 64 << stage, 2 if stage and not index else 1))
            channels = blocks[-1].outputs
        model.add_module(f"layer{stage + 1}", blocks)
    model.add_module("pool", nn.AdaptiveAvgPool2d(1))
    model.add_module("flatten", nn.Flatten())
    model.add_module("fc", nn.Linear(channels, 1000))
    return model


if __name__ == "__main__":
    for each in sys.argv[2:] or NAMES:
        prepare_every_form(each, Path(sys.argv[1]))
