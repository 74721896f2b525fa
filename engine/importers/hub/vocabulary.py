"""A tokenizer's words, and the tokens that are matched whole, which four files may add to them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from gemmserve.engine.graph.refusals import malformed, quoted
from gemmserve.engine.importers.hub.folder import Settings, read_text

Json = dict[str, Any]

_LISTS = ("additional_special_tokens", "extra_special_tokens")


class Vocabulary:
    def __init__(self, folder: Path, settings: Settings, usual: Mapping[str, str]) -> None:
        """`settings` is tokenizer_config.json, and `usual` has the special tokens by role."""
        self.file = _tokenizer_file(folder)
        self.model = self.file.part("model").values
        self.kind, self._ids = _kind_and_ids(self.file.part("model"))
        self._in_file = [
            _token(one, Settings(one, "tokenizer.json").get("id", int))
            for one in self.file.get("added_tokens", list, [])
        ]
        self._named: Json = {f"{role}_token": word for role, word in usual.items()}
        self._named |= settings.values
        if "added_tokens_decoder" in settings.values:  # which replaced the two older files
            listed = settings.part("added_tokens_decoder").values
            self._added = [_token(one, int(key)) for key, one in listed.items() if key.isdecimal()]
        else:
            self._named |= Settings.read(folder / "special_tokens_map.json", optional=True).values
            older = Settings.read(folder / "added_tokens.json", optional=True)
            special = {token["content"] for token in self._special_tokens()}
            self._added = [
                _token({"content": word, "special": word in special}, older.get(word, int))
                for word in older.values
            ] + self._in_file
        self._ids |= {token["content"]: token["id"] for token in self._added}

    def special(self, role: str) -> tuple[str, int]:
        """The token and its id."""
        word = _token(self._named[f"{role}_token"])["content"]
        if word not in self._ids:
            raise malformed(f"the model's vocabulary lacks its {role}_token, {quoted(word)}")
        return word, self._ids[word]

    def added_tokens(self, rebuilt: bool) -> list[Json]:
        """A tokenizer that is `rebuilt` loses those of its file, if its settings list any."""
        known = [token for token in self._special_tokens() if token["content"] in self._ids]
        tokens = {one["content"]: one | {"id": self._ids[one["content"]]} for one in known}
        tokens |= {one["content"]: one for one in ([] if rebuilt else self._in_file) + self._added}
        return sorted(tokens.values(), key=lambda token: token["id"])

    def _special_tokens(self) -> Iterator[Json]:
        for key, value in self._named.items():
            if key in _LISTS and isinstance(value, list | dict):
                yield from map(_token, value.values() if isinstance(value, dict) else value)
            elif key.endswith("_token") and isinstance(value, str | dict):
                yield _token(value)


def _tokenizer_file(folder: Path) -> Settings:
    """Many BERT models have only a list of words."""
    if (folder / "tokenizer.json").exists():
        return Settings.read(folder / "tokenizer.json")
    words = read_text(folder / "vocab.txt").rstrip("\n").split("\n")
    ids = {word.rstrip(): index for index, word in enumerate(words)}
    return Settings({"version": "1.0", "model": {"vocab": ids}}, "vocab.txt")


def _kind_and_ids(model: Settings) -> tuple[str, dict[str, int]]:
    """Older files do not state their kind."""
    if isinstance(scored := model.values.get("vocab"), list):
        if not all(isinstance(one, list) and one and isinstance(one[0], str) for one in scored):
            raise malformed("the vocab in the model's tokenizer.json must hold words and scores")
        return "Unigram", {one[0]: index for index, one in enumerate(scored)}
    kind = "BPE" if "merges" in model.values else "WordPiece"
    return kind, dict(model.get("vocab", dict))


def _token(value: object, index: int = 0) -> Json:
    """From a special token's text, or from an object with its flags."""
    token = Settings({"content": value} if isinstance(value, str) else value, "added tokens")
    special = token.get("special", bool, True)
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": not special}
    flags = {flag: token.get(flag, bool, default) for flag, default in flags.items()}
    return {"id": index, "content": token.get("content", str), "special": special, **flags}
