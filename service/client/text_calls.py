"""The clients' methods for text models. Each yields its calls, and is sent what they give.

Given images instead, `embed` and `classify` hand over to image_calls.py.
"""

from __future__ import annotations

import json
from base64 import b64decode
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal
from urllib.parse import quote

import numpy as np
import orjson
from numpy.typing import NDArray

from gemmserve.engine.images.decoding import ImageSource
from gemmserve.engine.images.requests import only_images, plain_options
from gemmserve.engine.text.requests import (
    Prediction,
    Ranked,
    as_list,
    best_first,
    check_top_k,
    in_requests,
)
from gemmserve.service.client import image_calls
from gemmserve.service.client.calls import Calls, RemoteCall
from gemmserve.service.client.parts import counting_from, model_that_answered
from gemmserve.service.wire import media

Side = Literal["right", "left"]

_SENDS_JSON = {"Content-Type": media.JSON}


def embed(
    model: str | None,
    texts: str | Iterable[str] | None = None,
    *,
    images: ImageSource | Iterable[ImageSource] | None = None,
    prompt_name: str | None = None,
    dimensions: int | None = None,
    normalize: bool | None = None,
    truncate: bool | None = None,
    truncation_direction: Side = "right",
    device: str | None = None,
) -> Calls[NDArray[np.float32]]:
    """A row for each of any number of texts or images, or one vector for just one.

    An option that is None is the model's own choice. `dimensions` are cut before normalizing.
    """
    if images is not None:
        only_images(texts, prompt_name=prompt_name, dimensions=dimensions, truncate=truncate)
        options = plain_options(normalize=normalize, device=device)
        return (yield from image_calls.embed(model, images, **options))
    items, vectors = as_list(texts), np.empty((0, 0), np.float32)
    fields = _options(model, prompt_name, truncate, truncation_direction, device)
    fields |= {"dimensions": dimensions, "normalize": normalize, "encoding_format": "base64"}
    for first, part in _parts(items):
        answer = yield from _ask("/v1/embeddings", fields, "input", part, first)
        rows = [np.frombuffer(b64decode(row["embedding"]), "<f4") for row in answer["data"]]
        if not first:
            vectors = np.empty((len(items), len(rows[0])), np.float32)
        vectors[first : first + len(rows)] = rows
    return vectors[0] if isinstance(texts, str) else vectors


def rerank(
    model: str | None,
    query: str,
    texts: Iterable[str],
    *,
    top_k: int | None = None,
    raw_scores: bool = False,
    prompt_name: str | None = None,
    truncate: bool | None = None,
    truncation_direction: Side = "right",
    device: str | None = None,
) -> Calls[list[Ranked]]:
    """The index and score of each text, best first. Raw scores are those before the sigmoid."""
    check_top_k(top_k)
    items, ranked = as_list(texts), list[Ranked]()
    fields = _options(model, prompt_name, truncate, truncation_direction, device)
    fields |= {"query": query, "raw_scores": raw_scores}
    for first, part in _parts(items, query):
        answer = yield from _ask("/rerank", fields, "texts", part, first)
        ranked += (Ranked(first + one["index"], one["score"]) for one in answer)
    return best_first(ranked[: len(items)], top_k)


def classify(
    model: str | None,
    texts: str | Iterable[str | Sequence[str]] | None = None,
    *,
    images: ImageSource | Iterable[ImageSource] | None = None,
    top_k: int | None = None,
    raw_scores: bool = False,
    prompt_name: str | None = None,
    truncate: bool | None = None,
    truncation_direction: Side = "right",
    device: str | None = None,
) -> Calls[list[list[Prediction]]]:
    """For each text, pair of texts or image, its `top_k` labels with their scores, best first.

    By default a text gets every label, and an image five.
    """
    check_top_k(top_k)
    if images is not None:
        only_images(texts, prompt_name=prompt_name, truncate=truncate)
        options = plain_options(top_k=top_k, raw_scores=raw_scores, device=device)
        return (yield from image_calls.classify(model, images, **options))
    items, predictions = as_list(texts), list[list[Prediction]]()
    fields = _options(model, prompt_name, truncate, truncation_direction, device)
    fields |= {"raw_scores": raw_scores}
    for first, part in _parts(items):
        lists = [one if isinstance(one, list | tuple) and len(one) > 1 else [one] for one in part]
        answer = yield from _ask("/predict", fields, "inputs", lists, first)
        predictions += ([Prediction(one["label"], one["score"]) for one in row] for row in answer)
    return [row[:top_k] for row in predictions[: len(items)]]


def pin(model: str) -> RemoteCall[str]:
    """`name@digest` of what a name or a hub id stands for now."""
    path = f"/v1/models/{quote(model, safe='', errors='replace')}"
    return RemoteCall("GET", path, lambda answer: "{id}@{digest}".format_map(orjson.loads(answer)))


def _options(
    model: str | None, prompt: str | None, truncate: bool | None, side: Side, device: str | None
) -> dict[str, object]:
    cutting = {"truncate": truncate, "truncation_direction": side}
    return {"model": model, "prompt_name": prompt, **cutting, "device": device}


def _parts(items: list[Any], query: str = "") -> Iterable[tuple[int, Sequence[Any]]]:
    """With no texts, one is made up, to check the model and to learn its dimensions."""
    return in_requests(items or ["a"], query)


def _ask(
    path: str, fields: dict[str, object], field: str, part: Sequence[Any], first: int
) -> Calls[Any]:
    """Sends `part` as `field`. Its answer pins the model in `fields`, so no other can follow."""

    def keep_to_model(headers: Mapping[str, str]) -> None:
        fields["model"] = model_that_answered(headers)

    # Unlike orjson, this writes half of a surrogate pair, whose text the server then names.
    body = json.dumps({**fields, field: part}, default=_plain).encode()
    with counting_from(first, field, "texts"):
        return (yield RemoteCall("POST", path, orjson.loads, [body], _SENDS_JSON, keep_to_model))


def _plain(value: object) -> object:
    """What JSON cannot hold goes as an empty object, which is refused by its field's name."""
    return value.item() if isinstance(value, np.generic) else {}
