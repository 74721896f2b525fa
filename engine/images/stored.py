"""The one member that makes a stored model of any format take images."""

from __future__ import annotations

import json
from collections.abc import Mapping
from weakref import WeakKeyDictionary

import numpy as np
from pydantic import ValidationError

from gemmserve.engine.graph.refusals import unsupported
from gemmserve.engine.images.card import ImageCard
from gemmserve.engine.store.record import Record
from gemmserve.kernels.buffers import UINT8, Array, Constant

IMAGE_CARD = "image.json"

_LONGEST_CARD = 16 << 20
_cards: WeakKeyDictionary[Record, ImageCard] = WeakKeyDictionary()


def card_member(card: ImageCard) -> dict[str, Array]:
    """A digest covers it. Python spells a float in one way, which pydantic's versions do not."""
    text = json.dumps(card.model_dump(), sort_keys=True, separators=(",", ":"))
    return {IMAGE_CARD: np.frombuffer(text.encode(), UINT8)}


def image_card(members: Mapping[str, Array] | Mapping[str, Constant]) -> ImageCard | None:
    """None for a model that takes no images."""
    member = members.get(IMAGE_CARD)
    if member is None:
        return None
    return _parse(member.load() if isinstance(member, Constant) else member)


def image_card_of(record: Record) -> ImageCard | None:
    """It is read once, and the rest of the model is not opened."""
    if record not in _cards and IMAGE_CARD in record.members:
        _cards[record] = _parse(record.members[IMAGE_CARD].load())
    return _cards.get(record)


def _parse(text: Array) -> ImageCard:
    try:
        return ImageCard.model_validate_json(text.tobytes() if text.nbytes < _LONGEST_CARD else b"")
    except ValidationError:
        complaint = f"the model's {IMAGE_CARD} is damaged, or needs a later gemmserve"
        raise unsupported(complaint) from None
