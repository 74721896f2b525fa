"""Everyday models as ONNX files, in float32 and after ONNX Runtime's quantizers.

`python -m benchmarks.models.zoo` makes the files that its folder lacks, which takes minutes.
"""

from __future__ import annotations

import argparse
import logging
import re
import shutil
import tempfile
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.peers import resnet
from gemmserve.kernels.buffers import Array

FOLDER = Path("build/zoo")
_MINILM = "Xenova/all-MiniLM-L6-v2"
_STATIC = {"qdq": "QDQ", "qoperator": "QOperator"}
_CALIBRATION = ("coffee", "astronaut", "rocket")
_TEXT = (
    "A matrix product of bytes is exact, so every device that computes one must give the same "
    "answer. Floats are another matter, since each sum rounds, and the order of its terms counts. "
)

Feed = dict[str, Array]


@dataclass(frozen=True)
class Network:
    kind: str  # its class
    dynamo: bool  # which of PyTorch's exporters writes it
    zoom: int = 1  # its images are this many times 224 pixels wide


NETWORKS = {
    "vit": Network("ViT", dynamo=True),
    "convnext": Network("ConvNeXt", dynamo=False),
    "efficientnet": Network("EfficientNet", dynamo=False),
    "mobilenetv3": Network("MobileNetV3", dynamo=True),
    "unet": Network("UNet", dynamo=False),
    "deeplabv3": Network("DeepLabV3", dynamo=True),
    "yolo": Network("Yolo", dynamo=False, zoom=2),
}
NAMES = (
    *(f"{name}-{form}" for name in NETWORKS for form in ("float32", *_STATIC)),
    "minilm-float32",
    "minilm-dynamic",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("pattern", nargs="?", default="", help="only the models that match")
    parser.add_argument("--folder", type=Path, default=FOLDER, help="where the files are kept")


def chosen(options: argparse.Namespace) -> list[str]:
    return [name for name in NAMES if re.search(options.pattern, name)]


def prepare(name: str, folder: Path) -> Path:
    """The file for one of NAMES."""
    if (path := folder / f"{name}.onnx").exists():
        return path
    folder.mkdir(parents=True, exist_ok=True)
    network, _, form = name.partition("-")
    logging.disable(logging.WARNING)  # these libraries remark on much that does not matter here
    with tempfile.TemporaryDirectory(dir=folder) as spare, warnings.catch_warnings(action="ignore"):
        draft = Path(spare, path.name)
        if network == "minilm":
            file = "model.onnx" if form == "float32" else "model_quantized.onnx"
            shutil.copyfile(_download(f"onnx/{file}"), draft)
        elif form == "float32":
            _export(network, folder, draft)
        else:
            _quantize(network, folder, draft, _STATIC[form])
        return draft.rename(path)


def sample(name: str, folder: Path, photo: str = "chelsea", tokens: int = 128) -> Feed:
    """One photograph, or one text."""
    if (network := name.partition("-")[0]) == "minilm":
        from tokenizers import Tokenizer

        tokenizer = Tokenizer.from_file(_download("tokenizer.json"))
        tokenizer.no_padding()
        tokenizer.enable_truncation(tokens)
        ids = np.array([tokenizer.encode(_TEXT * 16).ids], np.int64)
        return {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
    if not (path := folder / f"{photo}.npy").exists():
        np.save(path, resnet.photo(photo))
    zoom = NETWORKS[network].zoom
    return {resnet.INPUT: np.load(path).repeat(zoom, 2).repeat(zoom, 3)}


def _download(file: str) -> str:
    from huggingface_hub import hf_hub_download

    return hf_hub_download(_MINILM, file)


def _export(name: str, folder: Path, path: Path) -> None:
    import torch

    from benchmarks.models import classifiers, dense_networks

    network = NETWORKS[name]
    torch.manual_seed(0)
    model = (vars(classifiers) | vars(dense_networks))[network.kind]()
    photos = np.concatenate([sample(name, folder, one)[resnet.INPUT] for one in _CALIBRATION])
    images = torch.from_numpy(photos)
    if any(isinstance(module, torch.nn.BatchNorm2d) for module in model.modules()):
        with torch.no_grad():
            model.train()(images)  # gives drawn weights the statistics that go with them
    options: dict[str, Any] = (
        {"dynamic_shapes": [{0: "batch"}], "external_data": False}
        if network.dynamo
        else {"dynamic_axes": {resnet.INPUT: {0: "batch"}}, "opset_version": 17}
    )
    options |= {"input_names": [resnet.INPUT], "output_names": ["output"], "verbose": False}
    example = images[: 1 + network.dynamo]
    torch.onnx.export(model.eval(), (example,), path, dynamo=network.dynamo, **options)


def _quantize(name: str, folder: Path, path: Path, form: str) -> None:
    from onnxruntime import quantization

    feeds = (sample(name, folder, photo) for photo in _CALIBRATION)

    class Photos(quantization.CalibrationDataReader):  # type: ignore[misc]
        def get_next(self) -> Feed | None:
            return next(feeds, None)

    quantization.quantize_static(
        prepare(f"{name}-float32", folder),
        path,
        Photos(),
        quant_format=quantization.QuantFormat[form],
        activation_type=quantization.QuantType.QUInt8,
        per_channel=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.models.zoo", description=__doc__)
    add_arguments(parser)
    options = parser.parse_args()
    for name in chosen(options):
        print(prepare(name, options.folder), flush=True)


if __name__ == "__main__":
    main()
