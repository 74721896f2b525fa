"""RoBERTa and XLM-R: BERT with positions that start after the padding's id."""

from __future__ import annotations

from gemmserve.engine.importers.hub.families import bert
from gemmserve.engine.importers.hub.folder import Settings
from gemmserve.engine.importers.hub.network import Family, Network
from gemmserve.engine.text.card import MOST_TOKENS


def _padding_token(config: Settings) -> int:
    if not 0 <= (token := config.get("pad_token_id", int, 1)) <= MOST_TOKENS:
        raise config.refusal("pad_token_id", token)
    return token


def _encode(net: Network) -> str:
    x = bert.embeddings(net, first_position=_padding_token(net.config) + 1)
    return bert.layers(net, x, bert.Names())


def classify(net: Network, x: str) -> str:
    return bert.head(net, x, "classifier.dense", "tanh", "classifier.out_proj")


FAMILY = Family(("roberta",), _encode, classify, _padding_token)
