"""The texts of a file, one a line or one in each object of JSON Lines, read as they are needed."""

from __future__ import annotations

import json
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from gemmserve.engine.errors import GemmserveError, shorten

_JSON_ENDINGS = (".jsonl", ".ndjson", ".json")
_TABLE_ENDINGS = (".csv", ".tsv", ".xlsx", ".parquet")
_LONGEST_LINE = 1 << 24  # characters


class Line(NamedTuple):
    number: int
    text: str
    end: int  # about how many of the file's bytes lie before the next line


def read_texts(path: Path, field: str | None) -> Iterator[Line]:
    """The file is JSON Lines if a `field` is named, or if its name says so."""
    if path.suffix.lower() in _TABLE_ENDINGS:  # its header and other columns would be embedded
        cure = "save it as JSON Lines, or as a .txt file with one text on each line"
        raise GemmserveError(f"{path} is a table, which cannot be read; {cure}")
    if field is None and path.suffix.lower() not in _JSON_ENDINGS:
        return _plain_texts(path)
    return _json_texts(path, field or "text")


def at_line(path: Path, number: int, complaint: str) -> GemmserveError:
    return GemmserveError(f"{path}, line {number}: {complaint}")


def _plain_texts(path: Path) -> Iterator[Line]:
    """A blank line before the last text is an empty one, so rows keep their lines' numbers."""
    last = 0
    for line in _lines(path):
        yield from (Line(blank, "", line.end) for blank in range(last + 1, line.number))
        yield line
        last = line.number


def _json_texts(path: Path, field: str) -> Iterator[Line]:
    for line in _lines(path):
        try:
            record = json.loads(line.text)
        except (ValueError, RecursionError) as error:
            reason = getattr(error, "msg", "too deep or too long").removesuffix(" at")
            complaint = f"it is not JSON ({reason}); write one whole object on each line"
            raise at_line(path, line.number, complaint) from None
        if not isinstance(record, dict):
            raise at_line(path, line.number, "it is not an object; write one on each line")
        if field not in record:
            cure = f"name one of its own with --field: {shorten(', '.join(record)) or 'none'}"
            raise at_line(path, line.number, f"it has no field {shorten(field)}; {cure}")
        if not isinstance(record[field], str):
            raise at_line(path, line.number, f"its {shorten(field)} must be a string")
        yield line._replace(text=record[field])


def _lines(path: Path) -> Iterator[Line]:
    """Those that are not blank."""
    end = 0
    # Bytes that are not UTF-8 are let through at first, so that the error can name their line.
    with path.open(encoding="utf-8", errors="surrogateescape") as file:
        for number, line in enumerate(iter(lambda: file.readline(_LONGEST_LINE), ""), 1):
            if len(line) == _LONGEST_LINE:
                raise at_line(path, number, f"it has {_LONGEST_LINE} characters or more; split it")
            try:
                end += len(line.encode())
            except UnicodeEncodeError:
                raise at_line(path, number, "it is not UTF-8; save the file as that") from None
            if "\0" in line:
                raise at_line(path, number, "it has a NUL, as UTF-16 does; save it as UTF-8 text")
            # Files that were joined have a byte order mark on later lines too.
            if (text := line.removeprefix("\ufeff").removesuffix("\n")).strip():
                yield Line(number, text, end)
