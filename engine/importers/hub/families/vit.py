"""The vision transformer. Its layer, which normalizes before each branch, serves DINOv2 too."""

from __future__ import annotations

from typing import NamedTuple

from gemmserve.engine.graph.operations.movement.shapes import Identity
from gemmserve.engine.graph.refusals import unsupported
from gemmserve.engine.importers.hub.image_network import (
    EMBEDDING,
    LOGITS,
    ImageFamily,
    ImageNetwork,
)
from gemmserve.engine.importers.hub.network import ACTIVATIONS
from gemmserve.kernels.buffers import Array


class Names(NamedTuple):
    """Of a layer's weights."""

    first_norm: str = "layernorm_before"
    second_norm: str = "layernorm_after"
    widen: str = "intermediate.dense"
    narrow: str = "output.dense"
    # What scales each channel of a branch, if anything does
    first_gain: str | None = None
    second_gain: str | None = None


def grid(net: ImageNetwork) -> tuple[int, int]:
    """How many patches an image has, down and across."""
    weights = net.shaped("embeddings.patch_embeddings.projection.weight", None, None, None, None)
    return net.size[0] // weights.shape[2], net.size[1] // weights.shape[3]


def encode(
    net: ImageNetwork, positions: Array, names: Names, epsilon: float, every_token: bool = False
) -> str:
    """The last hidden state of the class token, or of every token."""
    config, x = net.config, net.tokens(positions)
    epsilon = config.get("layer_norm_eps", float, epsilon)
    activation = config.choose("hidden_act", ACTIVATIONS, "gelu")
    layers = config.get("num_hidden_layers", int, 12)
    for index in range(layers):
        at = f"encoder.layer.{index}."
        normalized = net.norm(x, at + names.first_norm, epsilon)
        attended = net.attention(normalized, at + "attention.attention", len(positions))
        x = _join(net, x, attended, at, "attention.output.dense", names.first_gain)
        if index == layers - 1 and not every_token:  # from here on, no token reads another
            x = net.class_token(x)
        wide = net.linear(net.norm(x, at + names.second_norm, epsilon), at + names.widen)
        net.products.append(wide)
        x = _join(net, x, net.activation(wide, activation), at, names.narrow, names.second_gain)
    return net.norm(x, "layernorm", epsilon)


def _join(net: ImageNetwork, x: str, branch: str, at: str, name: str, gain: str | None) -> str:
    """Adds a branch's last product to `x`. A gain is folded into its weights."""
    weights = net.shaped(f"{at}{name}.weight", None, None)
    bias = net.shaped(f"{at}{name}.bias", len(weights))
    if gain:
        factors = net.shaped(at + gain, len(weights))
        weights, bias = weights * factors[:, None], bias * factors
    net.products.append(net.product(branch, at + name, weights, bias, residual=x))
    return net.products[-1]


def _build(net: ImageNetwork, classifies: bool) -> None:
    positions = net.shaped("embeddings.position_embeddings", 1, None, None)[0]
    down, across = grid(net)
    if len(positions) != 1 + down * across:
        counts = f"{len(positions) - 1} patches, but its preprocessing gives {down * across}"
        raise unsupported(f"the model has positions for {counts}")
    x = net.add(Identity(), EMBEDDING, encode(net, positions, Names(), 1e-12))
    if classifies:
        net.add(Identity(), LOGITS, net.linear(x, "classifier"))


FAMILY = ImageFamily(("vit",), "ViT", _build)
