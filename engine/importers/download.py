"""Fetches a model from the Hugging Face Hub, into that library's usual cache."""

from __future__ import annotations

import re
from pathlib import Path
from typing import NamedTuple

from gemmserve.engine.errors import GemmserveError, shorten

_HUB_ID = re.compile(r"(?:https://huggingface\.co/)?(\w[\w.-]*/\w[\w.-]*)/?(?:@(\S+))?", re.ASCII)
_FILE_ENDINGS = (".onnx", ".safetensors", ".npy", ".json", ".tflite", ".bin", ".pt")
# The settings, weights and tokenizer at the top, and those of numbered modules such as 1_Pooling.
_FILES = ["config*.json", "modules.json", "sentence_*.json", "tokenizer*.json", "vocab.txt"]
_FILES += ["model.safetensors*", "model-*.safetensors"]
_WANTED = [*_FILES, *(f"[0-9]*/{name}" for name in _FILES)]


class HubId(NamedTuple):
    name: str  # owner/name
    revision: str | None = None

    def __str__(self) -> str:
        return f"{self.name}@{self.revision}" if self.revision else self.name


def hub_id_of(source: object) -> HubId | None:
    """None unless it is a string of that form, and neither is a path here nor looks like a file."""
    match = _HUB_ID.fullmatch(source.strip()) if isinstance(source, str) else None
    if match is None or Path(match[0]).exists() or match[1].lower().endswith(_FILE_ENDINGS):
        return None
    return HubId(*match.groups())


def download(hub_id: HubId) -> Path:
    """Its folder, whose name is the commit that was fetched."""
    from huggingface_hub import snapshot_download  # which takes longer to load than all else

    try:
        folder = snapshot_download(hub_id.name, revision=hub_id.revision, allow_patterns=_WANTED)
    except Exception as error:  # the library raises those of HTTP, of files and of its own
        cause = shorten(" ".join(str(error).split()), 400) or type(error).__name__
        message = f"{hub_id} is not a folder here, and could not be fetched from the hub: {cause}"
        raise GemmserveError(message, "unreadable", "model") from None
    return Path(folder)
