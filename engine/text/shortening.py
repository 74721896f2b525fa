"""Cuts a long text between words, so that what truncation drops need not be tokenized.

The piece has exactly the tokens that the whole text has there, if no stage of the tokenizer looks
across the space after a word. Only the stages below are known not to.
"""

from __future__ import annotations

import re
from typing import Any, Literal

import orjson
import tokenizers

Side = Literal["right", "left"]  # the end of a text that is cut off

_SPACE_AFTER_WORD = re.compile(r"(?<=\w) ")
# Pre-tokenizers that split at every such space, with the normalizers that may come before each.
_SPLITTERS = {
    "BertPreTokenizer": {"Lowercase", "BertNormalizer"},
    "WhitespaceSplit": {"Lowercase", "Precompiled"},
    "ByteLevel": {"Lowercase", "NFC"},
}


def can_shorten(library: tokenizers.Tokenizer) -> bool:
    splitter, *_ = _stages(library.pre_tokenizer, "pretokenizers") or [{"type": None}]
    normalizers = {stage["type"] for stage in _stages(library.normalizer, "normalizers")}
    allowed = _SPLITTERS.get(splitter["type"])
    if allowed is None or normalizers - allowed or splitter.get("use_regex") is False:
        return False
    normalize = library.normalizer.normalize_str if normalizers else str
    # Added tokens are matched before the text is split, so none may take in a space after a word,
    # or look back past one to see whether it stands alone.
    added = (
        "a" * token.single_word
        + (normalize(token.content) if token.normalized else token.content)
        + " " * token.rstrip
        for token in library.get_added_tokens_decoder().values()
    )
    return normalize("a b") == "a b" and not any(re.search(r"\S\s", text) for text in added)


def shortened(text: str, side: Side, size: int) -> str:
    """At least `size` characters of the end that is kept, or the text if that saves little."""
    if len(text) <= 2 * size:
        return text
    start = size if side == "right" else len(text) - 2 * size
    if (space := _SPACE_AFTER_WORD.search(text, start, start + size)) is None:
        return shortened(text, side, 2 * size)
    return text[: space.start()] if side == "right" else text[space.start() :]


def _stages(part: Any, key: str) -> list[dict[str, Any]]:
    """A normalizer or a pre-tokenizer as tokenizer.json has it, which is also how it is pickled."""
    if part is None:
        return []
    stage = orjson.loads(part.__getstate__())
    return list(stage.get(key, [stage]))
