"""The tokenizer.json to store: the one that transformers 5 would make of the folder.

Its generic class takes tokenizer.json as it is. A family's own class takes only the vocabulary
from there, and builds the other stages from tokenizer_config.json. This works on the JSON, since
what the tokenizers library writes changes with its version, and a digest must not.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from gemmserve.engine.graph.refusals import malformed, unsupported
from gemmserve.engine.importers.hub.folder import Settings
from gemmserve.engine.importers.hub.vocabulary import Json, Vocabulary


def _bert(words: Vocabulary, settings: Settings) -> Json:
    return {
        "normalizer": {
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": settings.get("tokenize_chinese_chars", bool, True),
            "lowercase": settings.get("do_lower_case", bool, True),
            "strip_accents": settings.values.get("strip_accents"),  # None follows `lowercase`
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "model": {
            "type": "WordPiece",
            "vocab": words.model["vocab"],
            "unk_token": words.special("unk")[0],
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
        },
        "post_processor": _wrap("BertProcessing", words, "cls", "sep"),
    }


def _mpnet(words: Vocabulary, settings: Settings) -> Json:
    wrap = _wrap("RobertaProcessing", words, "cls", "sep")
    return _bert(words, settings) | {"post_processor": wrap}


def _roberta(words: Vocabulary, settings: Settings) -> Json:
    space = settings.get("add_prefix_space", bool, False)
    wrap = _wrap("RobertaProcessing", words, "cls", "sep") | {"add_prefix_space": space}
    return {
        "normalizer": None,
        "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": space, "trim_offsets": True},
        "model": {"type": "BPE", "vocab": words.model["vocab"], "merges": words.model["merges"]},
        "post_processor": wrap,
    }


def _xlm_roberta(words: Vocabulary, settings: Settings) -> Json:
    maps = [one for one in _normalizers(words.file) if one.get("type") == "Precompiled"]
    scheme = "always" if settings.get("add_prefix_space", bool, True) else "never"
    spaces = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme}
    return {
        "normalizer": maps[0] if maps else None,
        "pre_tokenizer": {
            "type": "Sequence",
            "pretokenizers": [{"type": "WhitespaceSplit"}, spaces],
        },
        "model": {"type": "Unigram", "vocab": words.model["vocab"], "unk_id": 3},
        "post_processor": _wrap("RobertaProcessing", words, "bos", "eos"),
    }


def _wrap(kind: str, words: Vocabulary, first: str, last: str) -> Json:
    """The stage that puts special tokens around a text or a pair."""
    offsets = {"trim_offsets": True, "add_prefix_space": False} if kind != "BertProcessing" else {}
    return {"type": kind, "cls": words.special(first), "sep": words.special(last), **offsets}


class _Class(NamedTuple):
    """One of transformers' classes of tokenizer."""

    model: str | None = None  # the kind of vocabulary that it builds its stages around
    stages: Callable[[Vocabulary, Settings], Json] = lambda words, settings: {}
    special: Mapping[str, str] = {}  # its default tokens, by role
    gives_types: bool = False


_SQUARE = {role: f"[{role.upper()}]" for role in ("unk", "cls", "sep", "pad", "mask")}
_ANGLED = {role: f"<{role}>" for role in ("unk", "pad", "mask")}
_ANGLED |= {"bos": "<s>", "cls": "<s>", "eos": "</s>", "sep": "</s>"}
_CLASSES = {
    "BertTokenizer": _Class("WordPiece", _bert, _SQUARE, gives_types=True),
    "DistilBertTokenizer": _Class("WordPiece", _bert, _SQUARE),
    "MPNetTokenizer": _Class("WordPiece", _mpnet, _ANGLED | {"unk": "[UNK]"}),
    "RobertaTokenizer": _Class("BPE", _roberta, _ANGLED),
    "XLMRobertaTokenizer": _Class("Unigram", _xlm_roberta, _ANGLED),
    "PreTrainedTokenizer": _Class(),
    "TokenizersBackend": _Class(),
}
# By `model_type`. transformers reads the tokenizer of a family that is not here as generic,
# whatever class the folder names.
_USUAL = {
    "bert": "BertTokenizer",
    "distilbert": "BertTokenizer",
    "mpnet": "MPNetTokenizer",
    "roberta": "RobertaTokenizer",
    "xlm-roberta": "XLMRobertaTokenizer",
}


class Definition(NamedTuple):
    json: Json
    gives_types: bool  # whether the model is told which text of a pair each token is from


def read_tokenizer(
    folder: Path, settings: Settings, config: Settings, lowercase: bool
) -> Definition:
    """`settings` is tokenizer_config.json, and `lowercase` is what sentence-transformers adds."""
    settings.allow(auto_map=None, split_special_tokens=False, truncation_side="right")
    settings.allow(fast_tokenizer_files=None, fix_mistral_regex=False)
    kind = _class_of(settings, config)
    if not (folder / "tokenizer.json").exists() and not (
        kind.stages is _bert and (folder / "vocab.txt").exists()
    ):
        cure = "load it with AutoTokenizer, and call save_pretrained"
        raise unsupported(f"the model has no tokenizer.json; {cure}")
    words = Vocabulary(folder, settings, kind.special)
    words.file.part("truncation").allow(direction="Right")
    # Many folders name BERT's class over another kind of vocabulary. They mean the file as it is.
    rebuilt = words.kind == kind.model
    json = words.file.values | {"padding": None, "truncation": None}
    json |= kind.stages(words, settings) if rebuilt else {}
    json["added_tokens"] = words.added_tokens(rebuilt)
    stages = _normalizers(Settings(json, "tokenizer.json"))
    if lowercase and {"type": "Lowercase"} not in stages:
        json["normalizer"] = {"type": "Sequence", "normalizers": [{"type": "Lowercase"}, *stages]}
    inputs = settings.get("model_input_names", list, ["token_type_ids"] * kind.gives_types)
    return Definition(json, "token_type_ids" in inputs)


def _class_of(settings: Settings, config: Settings) -> _Class:
    if (usual := _USUAL.get(config.get("model_type", str))) is None:
        return _Class()
    owner = settings if "tokenizer_class" in settings.values else config
    name = owner.get("tokenizer_class", str, usual)
    if (kind := _CLASSES.get(name.removesuffix("Fast"))) is None:
        raise owner.refusal("tokenizer_class", name, _CLASSES)
    return kind


def _normalizers(file: Settings) -> list[dict[str, Any]]:
    stage = file.part("normalizer")
    stages = stage.get("normalizers", list, [stage.values] if stage.values else [])
    if not all(isinstance(one, dict) for one in stages):
        raise malformed("the normalizers in the model's tokenizer.json must be JSON objects")
    return stages
