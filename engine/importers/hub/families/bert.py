"""BERT. Its layer, which normalizes after each residual sum, serves most other families too."""

from __future__ import annotations

from typing import NamedTuple

from gemmserve.engine.importers.hub.network import ACTIVATIONS, Family, Network
from gemmserve.kernels.transformer_steps import Pooling


class Names(NamedTuple):
    """Of a layer's weights, and of the settings that shape it."""

    layers: str = "encoder.layer"
    query: str = "attention.self.query"
    key: str = "attention.self.key"
    value: str = "attention.self.value"
    mix: str = "attention.output.dense"
    first_norm: str = "attention.output.LayerNorm"
    widen: str = "intermediate.dense"
    narrow: str = "output.dense"
    second_norm: str = "output.LayerNorm"

    layer_count: str = "num_hidden_layers"
    head_count: str = "num_attention_heads"
    activation: str = "hidden_act"
    epsilon: str | None = "layer_norm_eps"  # None if the family has no such setting


def embeddings(net: Network, types: bool = True, first_position: int = 0) -> str:
    x = net.embedding("embeddings.word_embeddings", "tokens")
    if types:
        x = net.embedding("embeddings.token_type_embeddings", "types", x)
    return net.embedding(
        "embeddings.position_embeddings", "positions", x, first_position + net.longest
    )


def layers(net: Network, x: str, names: Names, bias: str | None = None) -> str:
    """From the embeddings to the last hidden state."""
    config = net.config
    config.allow(position_embedding_type="absolute", is_decoder=False, add_cross_attention=False)
    heads = config.get(names.head_count, int)
    epsilon = config.get(names.epsilon, float, 1e-12) if names.epsilon else 1e-12
    activation = config.choose(names.activation, ACTIVATIONS, "gelu")
    x = net.norm(x, "embeddings.LayerNorm", epsilon)
    for index in range(config.get(names.layer_count, int)):
        at = f"{names.layers}.{index}."
        qkv = net.linear(x, at + names.query, at + names.key, at + names.value)
        x = net.linear(net.attention(qkv, heads, bias=bias), at + names.mix, residual=x)
        x = net.norm(x, at + names.first_norm, epsilon)
        wide = net.activation(net.linear(x, at + names.widen), activation)
        x = net.linear(wide, at + names.narrow, residual=x)
        x = net.norm(x, at + names.second_norm, epsilon)
    return x


def head(net: Network, x: str, hidden: str, activation: str, last: str) -> str:
    """Two products on each text's first token."""
    x = net.linear(net.pool(x, Pooling.FIRST), hidden)
    return net.linear(net.activation(x, ACTIVATIONS[activation]), last)


FAMILY = Family(
    prefixes=("bert",),
    encode=lambda net: layers(net, embeddings(net), Names()),
    classify=lambda net, x: head(net, x, "pooler.dense", "tanh", "classifier"),
)
