"""The limits and results of requests for text models. Clients import it, so it needs no kernels."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from gemmserve.engine.errors import invalid
from gemmserve.engine.tensors.tensor import is_whole

# Of one request. The characters include a prompt or a query, once for each text.
MOST_TEXTS = 2048
MOST_REQUEST_CHARACTERS = 1 << 23
MOST_REQUEST_TOKENS = 1 << 21

_CHARACTERS_TO_SEND = 1 << 18  # even at a token for each byte, well within the limit of tokens


class Ranked(NamedTuple):
    index: int  # type: ignore[assignment]  # among the texts that were given
    score: float


class Prediction(NamedTuple):
    label: str
    score: float


def as_list(texts: object, field: str = "texts") -> list[Any]:
    """One string, or any collection of texts that has an order."""
    if isinstance(texts, str):
        return [texts]
    if not isinstance(texts, Iterable) or isinstance(texts, bytes | Mapping | set | frozenset):
        raise invalid(field, "must be a string or a list of strings; a photo goes in images=")
    return list(texts)


def characters(text: object) -> int:
    """Of a text or a pair. Anything else has none, and is refused later."""
    if isinstance(text, str):
        return len(text)
    parts = text[:2] if isinstance(text, list | tuple) else ()
    return sum(len(part) for part in parts if isinstance(part, str))


def in_requests(texts: Sequence[Any], query: object = "") -> Iterator[tuple[int, Sequence[Any]]]:
    """Any number of texts in runs that each fit a request, with the index of the run's first."""
    first, size, shared = 0, 0, characters(query)
    for index, text in enumerate(texts):
        size += (own := shared + characters(text))
        if index > first and (size > _CHARACTERS_TO_SEND or index - first == MOST_TEXTS):
            yield first, texts[first:index]
            first, size = index, own
    if texts:
        yield first, texts[first:]


def check_top_k(top_k: int | None, field: str = "top_k") -> None:
    if top_k is not None and not (is_whole(top_k) and top_k > 0):
        raise invalid(field, "must be a whole number from 1")


def best_first(ranked: Iterable[Ranked], top_k: int | None = None) -> list[Ranked]:
    """Equal scores keep the order of their texts."""
    return sorted(ranked, key=lambda one: (-one.score, one.index))[:top_k]
