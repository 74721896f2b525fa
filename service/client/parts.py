"""What texts and images share when one call of a client takes several requests."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from gemmserve.engine.errors import GemmserveError, invalid


def model_that_answered(headers: Mapping[str, str]) -> str:
    """Later requests ask for just this, so that all results are of one model."""
    return f"{headers['gemmserve-model']}@{headers['gemmserve-digest']}"


@contextmanager
def counting_from(first: int, sent_as: str, given_as: str) -> Iterator[None]:
    """An error names an item by its place in a request. The caller knows its place in the whole."""
    try:
        yield
    except GemmserveError as error:
        name, _, index = (error.field or "").partition(".")
        if name != sent_as:
            raise
        field = f"{given_as}.{first + int(index)}" if index else given_as
        raise invalid(field, str(error).removeprefix(f"{error.field} "), error.code) from None
