"""The libraries that embed texts, each in every form that might be fastest."""

from __future__ import annotations

import importlib
import os
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from gemmserve.kernels.buffers import Array

os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"

# Tokenizes texts and runs them in batches of this size, sorted by length if they are padded.
Embed = Callable[[list[str], int], Array]


@dataclass(frozen=True)
class Peer:
    library: str  # the distribution that it needs
    module: str  # of this package
    options: dict[str, object] = field(default_factory=dict)
    families: tuple[str, ...] = ("bert", "mpnet")

    def build(self, folder: Path, converted: Path, threads: int) -> Embed:
        """The model in `folder`, which it may keep in its own format in `converted`."""
        with warnings.catch_warnings(action="ignore"):
            module = importlib.import_module(f"{__name__}.{self.module}")
            embed: Embed = module.build(folder, converted, threads, **self.options)
        return embed


def _ort(**options: object) -> Peer:
    return Peer("onnxruntime", "ort", options)


def _openvino(**options: object) -> Peer:
    return Peer("openvino", "vino", options)


# A number at the end is that of the activations that share a scale.
PEERS = {
    "ort-float32": _ort(),
    "ort-int8": _ort(int8=True),
    "ort-int8-32": _ort(int8=True, block=32),
    "ort-int8-128": _ort(int8=True, block=128),
    "openvino-float32": _openvino(),
    "openvino-bfloat16": _openvino(floats="bf16"),
    "openvino-int8-32": _openvino(block=32),
    "openvino-int8-128": _openvino(block=128),
    "openvino-bfloat16-int8-32": _openvino(floats="bf16", block=32),
    "torch-float32": Peer("sentence-transformers", "pytorch"),
    "torch-bfloat16": Peer("sentence-transformers", "pytorch", {"dtype": "bfloat16"}),
    "llama.cpp-int8-32": Peer("llama-cpp-python", "llama", families=("bert",)),
}
