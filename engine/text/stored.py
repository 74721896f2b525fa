"""A stored text model's card and tokenizer. Each is read once, when it is first wanted."""

from __future__ import annotations

import threading
from collections.abc import Mapping
from weakref import WeakKeyDictionary

import numpy as np
from pydantic import ValidationError

from gemmserve.engine.errors import GemmserveError
from gemmserve.engine.graph.model import Model
from gemmserve.engine.graph.operations.transformers.encoder import SelfAttention
from gemmserve.engine.graph.refusals import malformed, unsupported
from gemmserve.engine.settings import EngineSettings
from gemmserve.engine.store.record import Record
from gemmserve.engine.text.card import TextCard
from gemmserve.engine.text.lowering import check_against_card
from gemmserve.engine.text.tokens import Tokenizer, Tokens
from gemmserve.kernels.buffers import INT32, Constant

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
    try:
        check_against_card(model, card, limits)
    except GemmserveError as error:  # which blames a request's inputs for what does not fit
        raise GemmserveError(str(error), error.code, "model") from None
    if card.default_prompt not in (None, *card.prompts):
        raise malformed("the model's default prompt is not one of its prompts")
    token, kind = Tokenizer(members[TOKENIZER].load().tobytes(), card).largest_ids()
    if max(token, kind) > np.iinfo(INT32).max:
        raise malformed("the model's tokenizer has ids beyond int32")
    for node in graph.nodes:
        # Kernels size their scratch memory by `longest`, and only the card limits a text.
        if isinstance(node.operation, SelfAttention) and node.operation.longest < card.max_tokens:
            raise malformed("the model's attention is for shorter texts than it describes")
        table = graph.constants.get(node.input(0))
        if table and node.input(1) == "tokens" and table.shape[0] <= token:
            counts = f"{token + 1} tokens, but its embeddings have {table.shape[0]}"
            raise malformed(f"the model's tokenizer has {counts}")
