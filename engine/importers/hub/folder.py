"""Reads the files of a model's folder: settings in JSON, and weights in safetensors."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import orjson

from gemmserve.engine.errors import GemmserveError, shorten
from gemmserve.engine.graph.refusals import malformed, unsupported
from gemmserve.engine.tensors import safetensors
from gemmserve.kernels.buffers import FLOAT32, UINT8, Array

T = TypeVar("T")

# What config.json says of a model without remote code, quantized or moved weights, or pruning.
UNALTERED: dict[str, object] = {
    "auto_map": None,
    "quantization_config": None,
    "transformers_weights": None,
    "pruned_heads": {},
}

_WEIGHTS, _SHARDS = "model.safetensors", "model.safetensors.index.json"
_OLD_NAMES = {"gamma": "weight", "beta": "bias"}
_GIT_POINTER = "version https://git-lfs"


def unreadable(reason: str) -> GemmserveError:
    return GemmserveError(reason, "unreadable", "model")


def read_text(path: Path) -> str:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except FileNotFoundError:
        raise unreadable(f"the model has no {path.name}") from None
    except UnicodeDecodeError:
        raise unreadable(f"the model's {path.name} must be saved as UTF-8") from None
    _refuse_pointer(path, text)
    return text


def read_json(path: Path) -> Any:
    try:
        return orjson.loads(read_text(path))
    except ValueError as error:
        raise unreadable(f"the model's {path.name} is not JSON in UTF-8: {error}") from None


def within(folder: Path, name: object) -> Path:
    """A path that one of the model's files names, which must not lead out of its folder."""
    if not (isinstance(name, str) and name.isprintable()) or (
        Path(name).is_absolute() or ".." in Path(name).parts
    ):
        raise malformed(f"the model names {shorten(str(name))}, which is outside its folder")
    return folder / name


class Settings:
    """An object of JSON, whose complaints name its file and key."""

    def __init__(self, values: object, name: str) -> None:
        if not isinstance(values, dict):
            raise malformed(f"the model's {name} must be a JSON object")
        self.values: dict[str, Any] = {k: v for k, v in values.items() if v is not None}
        self.name = name

    @classmethod
    def read(cls, path: Path, optional: bool = False) -> Settings:
        return cls({} if optional and not path.exists() else read_json(path), path.name)

    def get(self, key: str, kind: type[T], default: T | None = None) -> T:
        """Without a default, it must be there."""
        value = self.values.get(key, default)
        value = float(value) if kind is float and type(value) is int else value
        if type(value) is not kind:
            problem = "is missing" if value is None else f"must be of the type {kind.__name__}"
            raise malformed(f"{key} in the model's {self.name} {problem}")
        return value

    def part(self, key: str) -> Settings:
        return Settings(self.values.get(key, {}), f"{self.name} ({key})")

    def choose(self, key: str, choices: Mapping[str, T], default: str | None = None) -> T:
        if (value := self.get(key, str, default)) not in choices:
            raise self.refusal(key, value, choices)
        return choices[value]

    def allow(self, **allowed: object) -> None:
        """Refuses any of these settings that has another value."""
        for key, value in allowed.items():
            if self.values.get(key, value) != value:
                raise self.refusal(key, self.values[key], [value] if value else [])

    def allow_only(self, known: Collection[str]) -> None:
        """Refuses the other settings, unless they are empty or off."""
        self.allow(**{key: None for key, on in self.values.items() if on and key not in known})

    def refusal(self, key: str, value: object, known: Collection[object] = ()) -> GemmserveError:
        complaint = f"{shorten(key)} is {shorten(str(value), 80)} in the model's {self.name}"
        choices = f"; gemmserve runs {', '.join(map(str, known))}" if known else ""
        return unsupported(f"{complaint}, which is not supported{choices}")


def refuse_adapter(folder: Path) -> None:
    if (folder / "adapter_config.json").exists():
        cure = "merge it with merge_and_unload, and call save_pretrained"
        raise unsupported(f"the model is an adapter, as its adapter_config.json says; {cure}")


def has_classifier(config: Settings, ending: str, harmless: Collection[str] = ()) -> bool:
    """By how the name of its class ends. Any head but these is refused."""
    name = str(next(iter(config.get("architectures", list, [])), "Model"))
    if not name.endswith(("Model", ending, *harmless)):
        raise config.refusal("architectures", name, ["embeddings", f"models {ending}"])
    return name.endswith(ending)


class Checkpoint:
    """A folder's weights, which stay in their files until they are asked for."""

    def __init__(self, folder: Path, prefixes: Collection[str] = ()) -> None:
        """Names lose any of `prefixes`, which a model with a head puts before its encoder's."""
        self._entries: dict[str, tuple[safetensors.Entry, memoryview]] = {}
        for path in _weight_files(folder):
            file = _map(path)
            for name, entry in _entries(path, file).items():
                *parts, last = name.split(".")
                parts = parts[1:] if parts and parts[0] in prefixes else parts
                self._entries[".".join([*parts, _OLD_NAMES.get(last, last)])] = entry, file

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def optional(self, name: str) -> Array | None:
        return self[name] if name in self._entries else None

    def __getitem__(self, name: str) -> Array:
        if name not in self._entries:
            raise malformed(f"the model's weights have no {name}")
        entry, file = self._entries[name]
        array = entry.view(file)
        if array.dtype.kind != "f":
            raise unsupported(f"the model's {name} is {array.dtype}; use its unquantized weights")
        if not array.ndim:
            raise malformed(f"the model's {name} is a single number")
        with np.errstate(over="ignore"):
            array = np.require(array, FLOAT32, ["C", "A"])
        if not np.isfinite([array.min(), array.max()]).all():
            raise malformed(f"the model's {name} holds NaN or an infinity")
        return array


def _weight_files(folder: Path) -> list[Path]:
    if (folder / _WEIGHTS).exists():
        return [folder / _WEIGHTS]
    if (folder / _SHARDS).exists():
        names = Settings.read(folder / _SHARDS).get("weight_map", dict).values()
        return sorted({within(folder, name) for name in names})
    cure = "gemmserve opens no pickle, so convert any pytorch_model.bin with save_pretrained"
    raise unsupported(f"the model has no {_WEIGHTS}; {cure}")


def _map(path: Path) -> memoryview:
    with path.open("rb") as file:
        start = file.read(len(_GIT_POINTER))
    _refuse_pointer(path, start.decode(errors="replace"))
    return np.memmap(path, UINT8, "r").data if start else memoryview(b"")


def _entries(path: Path, file: memoryview) -> dict[str, safetensors.Entry]:
    try:
        return safetensors.read_header(file, len(file)).entries
    except GemmserveError as error:
        raise unreadable(f"the model's {path.name} cannot be read: {error}") from None


def _refuse_pointer(path: Path, start: str) -> None:
    if start.startswith(_GIT_POINTER):
        raise unreadable(f"the model's {path.name} is only a pointer; run git lfs pull")
