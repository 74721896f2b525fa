"""Fetches a model from the Hugging Face Hub, into that library's usual cache."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from gemmserve.engine.errors import GemmserveError, shorten

_HUB_ID = re.compile(r"(?:https://huggingface\.co/)?(\w[\w.-]*/\w[\w.-]*)/?(?:@(\S+))?", re.ASCII)
_FILE_ENDINGS = (".onnx", ".safetensors", ".npy", ".json", ".tflite", ".bin", ".pt")
# Each is wanted at the top, and in the folders of numbered modules such as 1_Pooling.
_SETTINGS = (
    *("config.json", "adapter_config.json", "modules.json", "sentence_*_config.json"),
    "preprocessor_config.json",
)
_SETTINGS_AND_DATA = (
    *_SETTINGS,
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.txt", "model.safetensors", "model.safetensors.index.json", "model-*-of-*.safetensors"),
)


class HubId(NamedTuple):
    name: str  # owner/name
    revision: str | None = None

    def __str__(self) -> str:
        return f"{self.name}@{self.revision}" if self.revision else self.name


def hub_id_of(source: object) -> HubId | None:
    """None unless it is a string of that form, and neither is a path here nor looks like a file."""
    match = _HUB_ID.fullmatch(source.strip()) if isinstance(source, str) else None
    if match is None or os.path.exists(match[0]) or match[1].lower().endswith(_FILE_ENDINGS):
        return None
    return HubId(*match.groups())


def download(hub_id: HubId, check: Callable[[Path], object]) -> Path:
    """Its folder, whose name is the commit that was fetched.

    `check` sees the folder with its settings alone, so that a refusal costs no gigabytes.
    """
    folder = _fetch(hub_id, _SETTINGS)
    check(folder)
    return _fetch(hub_id._replace(revision=folder.name), _SETTINGS_AND_DATA)


def _fetch(hub_id: HubId, names: tuple[str, ...]) -> Path:
    from huggingface_hub import errors, snapshot_download  # which takes longer than all else

    wanted = ["config_sentence_transformers.json", *names, *(f"[0-9]*/{name}" for name in names)]
    log_in = "run hf auth login, or set HF_TOKEN"
    try:
        return Path(snapshot_download(hub_id.name, revision=hub_id.revision, allow_patterns=wanted))
    except errors.GatedRepoError:
        complaint = f"is gated; accept its terms on its page of the hub, and then {log_in}"
    except errors.RepositoryNotFoundError:
        complaint = f"is neither a folder here nor a model on the hub; if it is private, {log_in}"
    except errors.RevisionNotFoundError:
        complaint = "names a revision that the hub does not have; use a branch, a tag or a commit"
    except Exception as error:  # the library raises those of HTTP, of files and of its own
        cause = shorten(" ".join(str(error.__cause__ or error).split()), 300)
        complaint = (
            f"is not a folder here, and could not be fetched from the hub ({cause}); "
            "check the network, or give the path of a copy"
        )
    raise GemmserveError(f"{shorten(str(hub_id))} {complaint}", "unreadable", "model")
