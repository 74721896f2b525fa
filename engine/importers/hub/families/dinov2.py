"""DINOv2: a vision transformer with a gain on each branch, and positions for any size of image."""

from __future__ import annotations

import math

import numpy as np

from gemmserve.engine.graph.operations.layers.pools import Mean
from gemmserve.engine.graph.operations.movement.rearranging import Concat
from gemmserve.engine.graph.operations.movement.shapes import Identity
from gemmserve.engine.graph.operations.movement.slices import Slice
from gemmserve.engine.graph.refusals import malformed
from gemmserve.engine.importers.hub.families import vit
from gemmserve.engine.importers.hub.image_network import (
    EMBEDDING,
    LOGITS,
    ImageFamily,
    ImageNetwork,
)
from gemmserve.kernels.buffers import FLOAT32, Array

_NAMES = vit.Names(
    first_norm="norm1",
    second_norm="norm2",
    widen="mlp.fc1",
    narrow="mlp.fc2",
    first_gain="layer_scale1.lambda1",
    second_gain="layer_scale2.lambda1",
)
_SHARPNESS = -0.75  # of PyTorch's bicubic kernel


def _build(net: ImageNetwork, classifies: bool) -> None:
    net.config.allow(use_swiglu_ffn=False)
    positions = _positions(net)
    x = vit.encode(net, positions, _NAMES, 1e-6, every_token=classifies)
    first = net.add(Identity(), EMBEDDING, net.class_token(x) if classifies else x)
    if classifies:
        one, end = (net.graph.constant(np.array([number])) for number in (1, len(positions)))
        patches = net.add(Slice(), "patches", x, one, end, one)
        mean = net.add(Mean(keep_axes=False), "patches.mean", patches, one)
        both = net.add(Concat(axis=1), "features", first, mean)
        net.add(Identity(), LOGITS, net.linear(both, "classifier"))


def _positions(net: ImageNetwork) -> Array:
    """Those that it was trained with, stretched over the patches of our images."""
    trained = net.shaped("embeddings.position_embeddings", 1, None, None)[0]
    side, (down, across) = math.isqrt(len(trained) - 1), vit.grid(net)
    if not side or len(trained) != 1 + side * side:
        raise malformed("the model's positions are not those of a square of patches")
    square = trained[1:].reshape(side, side, -1).astype(np.float64)
    stretched = _bicubic(_bicubic(square, down).swapaxes(0, 1), across).swapaxes(0, 1)
    return np.concatenate([trained[:1], stretched.reshape(-1, trained.shape[1]).astype(FLOAT32)])


def _bicubic(rows: Array, count: int) -> Array:
    """Resamples the first axis. Every sum and product is spelt out, so no machine rounds apart."""
    places = (np.arange(count) + 0.5) * len(rows) / max(count, 1) - 0.5
    total, a = np.zeros((count, *rows.shape[1:])), _SHARPNESS
    for offset in range(-1, 3):
        taps = np.floor(places) + offset
        d = np.abs(places - taps)
        weights = np.where(
            d <= 1, ((a + 2) * d - a - 3) * d * d + 1, (((d - 5) * d + 8) * d - 4) * a
        )
        total += weights[:, None, None] * rows[taps.clip(0, len(rows) - 1).astype(int)]
    return total


FAMILY = ImageFamily(("dinov2",), "Bit", _build)
