"""ModernBERT: norms before each block, rotary positions, gated GELU, and mostly local attention."""

from __future__ import annotations

from gemmserve.engine.graph.operations.transformers.encoder import Embedding
from gemmserve.engine.graph.refusals import malformed
from gemmserve.engine.importers.hub.folder import Settings
from gemmserve.engine.importers.hub.network import ACTIVATIONS, Family, Network
from gemmserve.engine.importers.hub.rotary import rotary_table
from gemmserve.kernels.transformer_steps import Pooling

_FULL, _LOCAL = "full_attention", "sliding_attention"
# The older setting that holds each kind of layer's base, and its default.
_BASES = {_FULL: ("global_rope_theta", 160_000.0), _LOCAL: ("local_rope_theta", 10_000.0)}


def _layer_kinds(config: Settings) -> list[str]:
    count = config.get("num_hidden_layers", int)
    period = config.get("global_attn_every_n_layers", int, 3)
    usual = [_LOCAL if index % max(period, 1) else _FULL for index in range(min(count, 4096))]
    kinds: list[str] = config.get("layer_types", list, usual)
    if len(kinds) != count or any(kind not in (_FULL, _LOCAL) for kind in kinds):
        raise config.refusal("layer_types", kinds, list(_BASES))
    return kinds


def _angles(net: Network, kind: str, depth: int) -> str:
    key, default = _BASES[kind]
    rope = net.config.part("rope_parameters").part(kind)
    rope.allow(rope_type="default")
    rope.allow_only(["rope_type", "rope_theta"])
    base = rope.get("rope_theta", float, net.config.get(key, float, default))
    if base < 1:
        raise rope.refusal("rope_theta", base)
    table = net.constant(f"{kind}.table", rotary_table(base, depth, net.longest))
    return net.add(Embedding(), f"{kind}.angles", table, "positions")


def _gated(net: Network, x: str, name: str) -> str:
    """The checkpoint holds both halves in one matrix."""
    weights, bias = net.weights[f"{name}.weight"], net.weights.optional(f"{name}.bias")
    middle = len(weights) // 2
    value, gate = (
        net.product(x, f"{name}.{half}", weights[rows], None if bias is None else bias[rows])
        for half, rows in (("value", slice(middle)), ("gate", slice(middle, None)))
    )
    return net.activation(value, net.config.choose("hidden_activation", ACTIVATIONS, "gelu"), gate)


def _encode(net: Network) -> str:
    config = net.config
    heads, epsilon = config.get("num_attention_heads", int), config.get("norm_eps", float, 1e-5)
    if heads < 1 or not 0 < (depth := config.get("hidden_size", int) // heads) <= 1024:
        raise malformed("the model's hidden_size does not fit its num_attention_heads")
    reach, kinds = config.get("local_attention", int, 128) // 2, _layer_kinds(config)
    config.allow(rope_scaling=None, head_dim=depth, sliding_window=reach)
    config.part("rope_parameters").allow_only(_BASES)
    angles = {kind: _angles(net, kind, depth) for kind in dict.fromkeys(kinds)}
    x = net.norm(net.embedding("embeddings.tok_embeddings", "tokens"), "embeddings.norm", epsilon)
    for index, kind in enumerate(kinds):
        at = f"layers.{index}."
        normed = net.norm(x, at + "attn_norm", epsilon) if index else x
        qkv = net.linear(normed, at + "attn.Wqkv")
        mixed = net.attention(
            qkv, heads, angles=angles[kind], reach=reach if kind == _LOCAL else None
        )
        x = net.linear(mixed, at + "attn.Wo", residual=x)
        wide = _gated(net, net.norm(x, at + "mlp_norm", epsilon), at + "mlp.Wi")
        x = net.linear(wide, at + "mlp.Wo", residual=x)
    return net.norm(x, "final_norm", epsilon)


def _classify(net: Network, x: str) -> str:
    config = net.config
    pooling = config.choose(
        "classifier_pooling", {"cls": Pooling.FIRST, "mean": Pooling.MEAN}, "cls"
    )
    x = net.linear(net.pool(x, pooling), "head.dense")
    x = net.activation(x, config.choose("classifier_activation", ACTIVATIONS, "gelu"))
    return net.linear(net.norm(x, "head.norm", config.get("norm_eps", float, 1e-5)), "classifier")


FAMILY = Family(("model",), _encode, _classify)
