"""The parts that families of image models add to those of network.py."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from gemmserve.engine.graph.graph import DYNAMIC, Graph, TensorSpec
from gemmserve.engine.graph.operations.elementwise.activations import Clamp
from gemmserve.engine.graph.operations.elementwise.arithmetic import Add
from gemmserve.engine.graph.operations.layers.convolutions import Conv
from gemmserve.engine.graph.operations.layers.norms import BatchNorm
from gemmserve.engine.graph.operations.movement.padding import Pad
from gemmserve.engine.graph.operations.movement.rearranging import Transpose
from gemmserve.engine.graph.operations.movement.shapes import Reshape
from gemmserve.engine.graph.operations.movement.slices import Pick
from gemmserve.engine.graph.operations.shared.windows import WindowSpec
from gemmserve.engine.graph.operations.transformers import encoder
from gemmserve.engine.graph.refusals import malformed
from gemmserve.engine.importers.hub.folder import Checkpoint, Settings
from gemmserve.engine.importers.hub.network import Layers
from gemmserve.kernels.buffers import FLOAT32, Array

# Every such model has these tensors, but only one with labels has LOGITS.
INPUT, EMBEDDING, LOGITS = "pixel_values", "embedding", "logits"

_STATISTICS = ("weight", "bias", "running_mean", "running_var")
_BATCH_NORM = BatchNorm(epsilon=1e-5)
_ONE_BEFORE = [0, 1, 0, 0, 0, 0]  # pads that make room for the class token


class ImageNetwork(Layers):
    def __init__(self, config: Settings, weights: Checkpoint, shape: tuple[int, int, int]) -> None:
        """`shape` is that of an image's pixels."""
        height, width, channels = shape
        spec = TensorSpec(FLOAT32, (DYNAMIC, channels, height, width))
        super().__init__(Graph({INPUT: spec}), config, weights)
        self.size = height, width
        self.products: list[str] = []  # those that may become int8 without calibration

    def shaped(self, name: str, *shape: int | None) -> Array:
        """Weights that are worked on before any lowering sees them. None allows any length."""
        array = self.weights[name]
        fits = all(want in (None, got) for want, got in zip(shape, array.shape, strict=False))
        if array.ndim != len(shape) or not fits:
            raise malformed(f"the model's {name} has the wrong shape, {list(array.shape)}")
        return array

    def conv(self, x: str, name: str, norm: str, stride: int = 1, groups: int = 1) -> str:
        """With its batch norm folded in, and padded by half of its window."""
        weights = self.shaped(f"{name}.weight", None, None, None, None)
        statistics = [self.shaped(f"{norm}.{part}", len(weights)) for part in _STATISTICS]
        scale, shift = _BATCH_NORM.scale_and_shift(statistics)
        if not np.isfinite(scale).all():
            raise malformed(f"the model's {norm} has a negative variance")
        pads = tuple(length // 2 for length in weights.shape[2:]) * 2
        return self.add(
            Conv(WindowSpec(strides=(stride, stride), pads=pads), groups),
            name,
            x,
            self.constant(f"{name}.weight", weights * scale.reshape(-1, 1, 1, 1)),
            self.constant(f"{name}.bias", shift),
        )

    def relu(self, x: str) -> str:
        return self.add(Clamp(low=0.0), f"{x}.relu", x)

    def tokens(self, positions: Array) -> str:
        """[images, tokens, width]: the class token and the patches, each plus its position."""
        name = "embeddings.patch_embeddings.projection"
        weights = self.shaped(f"{name}.weight", positions.shape[1], None, None, None)
        bias = self.constant(f"{name}.bias", self.weights[f"{name}.bias"])
        conv = Conv(WindowSpec(strides=weights.shape[2:]))
        x = self.add(conv, name, INPUT, self.constant(f"{name}.weight", weights), bias)
        x = self.add(Transpose((0, 2, 3, 1)), "embeddings.grid", x)
        shape, pads = map(self.graph.constant, map(np.array, ([0, -1, len(weights)], _ONE_BEFORE)))
        x = self.add(Reshape(zero_keeps=True), "embeddings.patches", x, shape)
        x = self.add(Pad(), "embeddings.padded", x, pads)
        addend = positions.copy()
        addend[0] += self.shaped("embeddings.cls_token", 1, 1, len(weights)).ravel()
        return self.add(Add(), "embeddings", x, self.constant("embeddings.positions", addend))

    def attention(self, x: str, name: str, tokens: int) -> str:
        """From the tokens to what each takes from the others, before the heads are mixed."""
        qkv = self.linear(x, *(f"{name}.{part}" for part in ("query", "key", "value")))
        self.products.append(qkv)
        operation = encoder.SelfAttention(self.config.get("num_attention_heads", int), tokens)
        return self.add(operation, f"{qkv}.attention", qkv)

    def class_token(self, x: str) -> str:
        return self.add(Pick(axis=1), f"{x}.first", x, self.graph.constant(np.array(0)))


@dataclass(frozen=True)
class ImageFamily:
    prefixes: tuple[str, ...]  # of the encoder's weights, in a checkpoint that has a head too
    processor: str  # the one that transformers takes if the model names none
    # Adds the nodes of EMBEDDING, and if it is told that the model has labels, of LOGITS.
    build: Callable[[ImageNetwork, bool], None]
