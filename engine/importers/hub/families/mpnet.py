"""MPNet: RoBERTa without token types, and with one bias by relative position for all layers."""

from __future__ import annotations

import numpy as np

from gemmserve.engine.graph.operations.transformers.encoder import LOG2_E
from gemmserve.engine.graph.refusals import malformed
from gemmserve.engine.importers.hub.families import bert, roberta
from gemmserve.engine.importers.hub.network import Family, Network

_NAMES = bert.Names(
    query="attention.attn.q",
    key="attention.attn.k",
    value="attention.attn.v",
    mix="attention.attn.o",
    first_norm="attention.LayerNorm",
)
_PADDING_TOKEN = 1
# The least distance of each bucket: single ones, and then 8·√2^n. Later keys have 16 more.
_BUCKETS = (0, 1, 2, 3, 4, 5, 6, 7, 8, 12, 16, 23, 32, 46, 64, 91)


def _relative_bias(net: Network) -> str:
    name = "encoder.relative_attention_bias.weight"
    table = net.weights[name]
    if table.ndim != 2 or len(table) != 2 * len(_BUCKETS):
        raise malformed(f"the model's {name} must have {2 * len(_BUCKETS)} rows")
    distances = np.arange(-_BUCKETS[-1], _BUCKETS[-1] + 1)
    buckets = np.searchsorted(_BUCKETS, abs(distances), "right") - 1
    return net.constant(
        name, table[buckets + len(_BUCKETS) * (distances > 0)].T * np.float32(LOG2_E)
    )


def _encode(net: Network) -> str:
    x = bert.embeddings(net, types=False, first_position=_PADDING_TOKEN + 1)
    return bert.layers(net, x, _NAMES, _relative_bias(net))


FAMILY = Family(("mpnet",), _encode, roberta.classify, lambda config: _PADDING_TOKEN)
