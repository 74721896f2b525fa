"""`python -m benchmarks.models.resnet_forms FOLDER` writes models for test_real_models.py."""

import itertools
import sys
from pathlib import Path

from benchmarks.peers.resnet import NAMES, export, prepare, quantize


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


if __name__ == "__main__":
    for each in sys.argv[2:] or NAMES:
        prepare_every_form(each, Path(sys.argv[1]))
