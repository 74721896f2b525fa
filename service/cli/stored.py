"""`gemmserve list`, `describe`, `history`, `rollback` and `remove`: what a server has stored."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from enum import StrEnum
from typing import Annotated

import typer

from gemmserve.engine.api.model_info import ModelInfo
from gemmserve.engine.api.weights import WeightsInfo
from gemmserve.engine.errors import GemmserveError, shorten, suggest
from gemmserve.engine.tensors.tensor import TensorInfo
from gemmserve.service.cli.flags import Url, flag
from gemmserve.service.client.blocking import Client, RemoteModels, RemoteWeights
from gemmserve.service.client.endpoint import DEFAULT_URL


class Kind(StrEnum):
    MODEL = "model"
    WEIGHTS = "weights"


Row = tuple[str, str]
OneKind = Annotated[
    Kind | None, flag("KIND", "Only this kind: model or weights.", case_sensitive=False)
]
Model = Annotated[str, typer.Argument(help="The name of a stored model.")]

_MOST_LISTED = 8  # of a card's labels or prompts
_INNER = {"input", "embedding", "logits", "margin", "token_types"}  # of a card: for the engine


def list_stored(url: Url = DEFAULT_URL, kind: OneKind = None) -> None:
    """List a server's models and weights."""
    with _connect(url) as client:
        _print((one, name) for one, names in _names(client, kind).items() for name in names)


def describe(
    name: Annotated[str, typer.Argument(help="A stored name. It may end in @sha256:…")],
    url: Url = DEFAULT_URL,
    kind: OneKind = None,
) -> None:
    """Show what a model takes and gives, or what weights hold."""
    with _connect(url) as client:
        stored, bare = _names(client, kind), name.partition("@")[0]
        group = bare.partition("/")[0]  # weights have members, and a hub id is not a stored name
        for one in _kinds_of(group if group in stored.get(Kind.WEIGHTS, ()) else bare, stored):
            info = _store(client, one).describe(name)
            rows = _model_rows(info) if isinstance(info, ModelInfo) else _weights_rows(info)
            _print([(one, info.name), ("digest", info.digest), *rows])


def history(name: Model, url: Url = DEFAULT_URL) -> None:
    """List the digests of a model and of those before it."""
    with _connect(url) as client:
        _kinds_of(name.partition("@")[0], _names(client, Kind.MODEL))
        _print(
            (
                one.digest or "corrupt",
                f"replaced {one.replaced:%F %T} UTC" if one.replaced else "current",
            )
            for one in client.models.history(name)
        )


def rollback(
    name: Model,
    digest: Annotated[
        str | None, typer.Argument(help="One from its history. By default, the one before.")
    ] = None,
    url: Url = DEFAULT_URL,
) -> None:
    """Return to an earlier model, and print its digest. Doing it again undoes it."""
    name, _, pin = name.partition("@") if digest is None else (name, "", digest)
    with _connect(url) as client:
        _kinds_of(name, _names(client, Kind.MODEL))
        print(client.models.rollback(name, pin or digest))


def remove(
    names: Annotated[list[str], typer.Argument(help="Stored names.")],
    url: Url = DEFAULT_URL,
    kind: OneKind = None,
) -> None:
    """Remove weights, or models with their histories. If a name is wrong, nothing is removed."""
    with _connect(url) as client:
        stored = _names(client, kind)
        found = {name: _kinds_of(name, stored) for name in names}
        for name, kinds in found.items():
            if len(kinds) > 1:
                raise GemmserveError(f"{name} names both a model and weights; choose with --kind")
        for name, [one] in found.items():
            _store(client, one).delete(name)
            print(f"Removed the {one} {name}")


def _connect(url: str) -> Client:
    return Client(url, timeout=600, retries=3)


def _store(client: Client, kind: Kind) -> RemoteModels | RemoteWeights:
    return client.models if kind == Kind.MODEL else client.weights


def _names(client: Client, kind: Kind | None) -> dict[Kind, list[str]]:
    return {one: _store(client, one).list() for one in Kind if kind in (None, one)}


def _kinds_of(name: str, stored: dict[Kind, list[str]]) -> list[Kind]:
    if kinds := [kind for kind, names in stored.items() if name in names]:
        return kinds
    others = [other for names in stored.values() for other in names]
    cure = suggest(name, others) if others else "add it with gemmserve push"
    raise GemmserveError(f"no {' or '.join(stored)} named {shorten(name)}; {cure}", "not_found")


def _model_rows(info: ModelInfo) -> Iterator[Row]:
    for side, specs in (("input", info.inputs), ("output", info.outputs)):
        for name, spec in specs.items():
            notes = f", scale {spec.scale:.7g}, zero point {spec.zero_point}" if spec.scale else ""
            notes += ", optional" * spec.optional
            yield side, f"{shorten(name)}  {spec.dtype} {list(spec.shape)}{notes}"
    if card := info.text or info.image:
        yield from _fields(card.model_dump(exclude_none=True).items())
    yield "batched", "yes" if info.batched else "no"
    if info.device:
        yield "device", info.device


def _fields(fields: Iterable[tuple[str, object]]) -> Iterator[Row]:
    for key, value in fields:
        if key in _INNER:
            continue
        if isinstance(value, bool):
            yield key, "yes" if value else "no"
        elif isinstance(value, dict) and key != "prompts":
            yield from _fields(value.items())
        elif not isinstance(value, dict | tuple | list):
            yield key, shorten(str(value))
        elif items := [shorten(str(item), 40) for item in value]:
            # ImageNet's labels have commas.
            gap = "; " if any("," in item for item in items) else ", "
            more = f"{gap}… ({len(items)} in all)" * (len(items) > _MOST_LISTED)
            yield key, gap.join(items[:_MOST_LISTED]) + more


def _weights_rows(info: WeightsInfo) -> Iterator[Row]:
    if isinstance(info.contents, TensorInfo):
        yield "tensor", _tensor(info.contents)
    else:
        yield from (("member", f"{shorten(k)}  {_tensor(one)}") for k, one in info.contents.items())


def _tensor(info: TensorInfo) -> str:
    text = f"{info.dtype} {list(info.shape)}"
    if info.axis is not None:
        return f"{text}, quantized along axis {info.axis}"
    if info.scale is not None or info.zero_point:
        scale = 1 if info.scale is None else info.scale
        return f"{text}, scale {scale!s}, zero point {info.zero_point}"
    return text


def _print(rows: Iterable[Row]) -> None:
    listed = list(rows)
    width = max((len(key) for key, _ in listed), default=0)
    for key, value in listed:
        print(f"{key:<{width}}  {value}")
