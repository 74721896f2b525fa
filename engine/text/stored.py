"""A stored text model's card and tokenizer. Each is read once, when it is first wanted."""

from __future__ import annotations

import threading
from collections.abc import Mapping
from weakref import WeakKeyDictionary

from pydantic import ValidationError

from gemmserve.engine.graph.model import Model
from gemmserve.engine.graph.refusals import malformed, unsupported
from gemmserve.engine.settings import EngineSettings
from gemmserve.engine.store.record import Record
from gemmserve.engine.text.card import TextCard
from gemmserve.engine.text.lowering import check_against_card
from gemmserve.engine.text.tokens import Tokenizer, Tokens
from gemmserve.kernels.buffers import Constant

CARD, TOKENIZER = "card.json", "tokenizer.json"  # members

_cards: WeakKeyDictionary[Record, TextCard] = WeakKeyDictionary()
_tokenizers: WeakKeyDictionary[Record, Tokenizer] = WeakKeyDictionary()
_loading = threading.Lock()  # a large vocabulary takes seconds, which only one thread should spend


def parse_card(text: bytes) -> TextCard:
    try:
        return TextCard.model_validate_json(text)
    except ValidationError:
        raise unsupported("the model's card is damaged, or needs a later gemmserve") from None


def card_of(record: Record) -> TextCard | None:
    """None for a model that does not take texts."""
    if record not in _cards and CARD in record.members:
        _cards[record] = parse_card(record.members[CARD].load().tobytes())
    return _cards.get(record)


def tokenizer_of(record: Record) -> Tokenizer:
    if record not in _tokenizers:
        with _loading:
            if record not in _tokenizers and (card := card_of(record)):
                _tokenizers[record] = Tokenizer(record.members[TOKENIZER].load().tobytes(), card)
    return _tokenizers[record]


def check_text_model(members: Mapping[str, Constant], model: Model, limits: EngineSettings) -> None:
    """Refuses to store a model whose card, tokenizer and graph do not fit each other."""
    if TOKENIZER not in members or set(model.graph.inputs) != set(Tokens._fields):
        raise malformed(f"only a text model may have a {CARD}")
    card, graph = parse_card(members[CARD].load().tobytes()), model.graph
    check_against_card(model, card, limits)
    size = Tokenizer(members[TOKENIZER].load().tobytes(), card).vocabulary_size
    for node in graph.nodes:
        table = graph.constants.get(node.input(0))
        if table and node.input(1) == "tokens" and table.shape[0] < size:
            counts = f"{size} tokens, but its embeddings have {table.shape[0]}"
            raise malformed(f"the model's tokenizer has {counts}")
