"""The tokenizer.json to store: the folder's own, set up as transformers would set it up."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import orjson

from gemmserve.engine.graph.refusals import unsupported
from gemmserve.engine.importers.hub.folder import Settings, unreadable

Json = dict[str, Any]

# Keys of tokenizer_config.json that override a part of tokenizer.json, by that part's type.
_OVERRIDES = {
    "BertNormalizer": {
        "do_lower_case": "lowercase",
        "strip_accents": "strip_accents",
        "tokenize_chinese_chars": "handle_chinese_chars",
    },
    "ByteLevel": {"add_prefix_space": "add_prefix_space"},
}
_WORD_PIECE_CLASSES = ("BertTokenizer", "DistilBertTokenizer")
_SPECIAL = {role: f"[{role.upper()}]" for role in ("unk", "cls", "sep", "pad", "mask")}


def tokenizer_definition(folder: Path, settings: Settings, family: str, lowercase: bool) -> bytes:
    """`settings` is the folder's tokenizer_config.json."""
    if (folder / "tokenizer.json").exists():
        definition = Settings.read(folder / "tokenizer.json").values
    else:
        definition = _word_piece(folder, settings, family)
    for stage in (definition.get("normalizer"), definition.get("pre_tokenizer")):
        overrides = _OVERRIDES.get(stage.get("type", ""), {}) if isinstance(stage, dict) else {}
        for key in overrides.keys() & settings.values.keys():
            stage[overrides[key]] = settings.get(key, bool)  # type: ignore[index]
    if lowercase:
        stages = filter(None, [{"type": "Lowercase"}, definition.get("normalizer")])
        definition["normalizer"] = {"type": "Sequence", "normalizers": list(stages)}
    settings.allow(split_special_tokens=False)
    Settings(definition.get("model"), "tokenizer.json").allow(dropout=0)  # which is random
    return orjson.dumps(
        definition | {"padding": None, "truncation": None}, option=orjson.OPT_SORT_KEYS
    )


def _word_piece(folder: Path, settings: Settings, family: str) -> Json:
    """Many BERT models have only their list of words."""
    default = "BertTokenizer" if family in ("bert", "distilbert") else ""
    kind = settings.get("tokenizer_class", str, default).removesuffix("Fast")
    if kind not in _WORD_PIECE_CLASSES or not (folder / "vocab.txt").exists():
        cure = "load it with AutoTokenizer, and call save_pretrained"
        raise unsupported(f"the model has no tokenizer.json; {cure}")
    settings.allow(do_basic_tokenize=True, never_split=None, additional_special_tokens=[])
    try:
        words = (
            (folder / "vocab.txt").read_text(encoding="utf-8-sig").removesuffix("\n").split("\n")
        )
    except UnicodeDecodeError:
        raise unreadable("the model's vocab.txt is not UTF-8") from None
    ids = {word: index for index, word in enumerate(words)}
    special = {role: _content(settings, role) for role in _SPECIAL}
    added = {word: ids.get(word) for word in special.values()} | _added_words(settings)
    if missing := [word for word, index in added.items() if index is None]:
        raise unreadable(f"the model's vocab.txt has no {missing[0]}")
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip"), False)
    return {
        "version": "1.0",
        "added_tokens": [
            {
                "id": index,
                "content": word,
                **flags,
                "special": is_special,
                "normalized": not is_special,
            }
            for word, index in sorted(added.items(), key=lambda item: item[1] or 0)
            for is_special in [word in special.values()]
        ],
        "normalizer": {
            "type": "BertNormalizer",
            **dict.fromkeys(("clean_text", "handle_chinese_chars", "lowercase"), True),
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {
            "type": "BertProcessing",
            **{role: [special[role], ids[special[role]]] for role in ("sep", "cls")},
        },
        "model": {
            "type": "WordPiece",
            "unk_token": special["unk"],
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
            "vocab": ids,
        },
    }


def _content(settings: Settings, role: str) -> str:
    key = f"{role}_token"
    if isinstance(settings.values.get(key), dict):
        return settings.part(key).get("content", str)
    return settings.get(key, str, _SPECIAL[role])


def _added_words(settings: Settings) -> dict[str, int | None]:
    added = settings.part("added_tokens_decoder")
    return {
        added.part(key).get("content", str): int(key) for key in added.values if key.isdecimal()
    }
