"""DistilBERT: BERT under other names, without token types."""

from gemmserve.engine.importers.hub.families import bert
from gemmserve.engine.importers.hub.network import Family

_NAMES = bert.Names(
    layers="transformer.layer",
    query="attention.q_lin",
    key="attention.k_lin",
    value="attention.v_lin",
    mix="attention.out_lin",
    first_norm="sa_layer_norm",
    widen="ffn.lin1",
    narrow="ffn.lin2",
    second_norm="output_layer_norm",
    layer_count="n_layers",
    head_count="n_heads",
    activation="activation",
    epsilon=None,
)

FAMILY = Family(
    prefixes=("distilbert",),
    encode=lambda net: bert.layers(net, bert.embeddings(net, types=False), _NAMES),
    classify=lambda net, x: bert.head(net, x, "pre_classifier", "relu", "classifier"),
)
