"""The one exception that callers see, from an `Engine` and from a `Client` alike."""

from __future__ import annotations

import difflib
from collections.abc import Iterable

# What other libraries call our things.
_OURS_FOR = {
    "gpu": "opencl",
    "cuda": "opencl",
    "padding": "pads",
    "offset": "zero_point",
    "zp": "zero_point",
    "type": "dtype",
    "values": "data",
    "dim": "axis",
    "k": "top_k",
    "matmul": "gemm",
    "/matmul": "/gemm",
}


class GemmserveError(Exception):
    """A sentence that names the cause and the cure, a stable `code`, and the `field` at fault."""

    def __init__(self, message: str, code: str = "invalid", field: str | None = None) -> None:
        super().__init__(message)
        self.code = code
        self.field = field


def invalid(field: str, complaint: str, code: str = "invalid") -> GemmserveError:
    """An error whose sentence starts with the field's name."""
    field = shorten(field)
    return GemmserveError(f"{field} {complaint}", code, field)


def nested(parent: str, error: GemmserveError) -> GemmserveError:
    """An error made by `invalid`, as seen from the object that holds its field."""
    parent = shorten(parent)
    return GemmserveError(f"{parent}.{error}", error.code, f"{parent}.{error.field}")


def unknown_field(field: str, known: Iterable[str]) -> GemmserveError:
    cure = suggest(field.rpartition(".")[2], known)
    return invalid(field, f"is not a known field; {cure}", "unknown_field")


def suggest(word: str, known: Iterable[str]) -> str:
    """The end of a sentence that helps whoever typed `word`."""
    choices, word = list(known), shorten(word).lower()
    if close := difflib.get_close_matches(_OURS_FOR.get(word, word), choices, n=1):
        return f"did you mean {close[0]}?"
    return f"use one of {', '.join(choices[:16])}{', …' if len(choices) > 16 else ''}"


def shorten(text: str, limit: int = 140) -> str:
    """Users' text, made short and printable enough to quote in a message."""
    printable = "".join(c if c.isprintable() else "?" for c in text[:limit])
    return printable + "…" * (len(text) > limit)


def human_size(nbytes: float) -> str:
    for unit in ("bytes", "KiB", "MiB", "GiB"):
        if nbytes < 1024:
            return f"{nbytes:.4g} {unit}"
        nbytes /= 1024
    return f"{nbytes:.4g} TiB"


def too_large(
    subject: str, nbytes: int, limit: int, setting: str, field: str | None = None
) -> GemmserveError:
    return GemmserveError(
        f"{subject} takes {human_size(nbytes)}, over the limit of {human_size(limit)}; "
        f"send less at once, or raise --{setting.replace('_', '-')}",
        "too_large",
        field,
    )


def too_late() -> GemmserveError:
    return GemmserveError("the request's deadline passed before it was done", "deadline")
