"""The manual's tables of operators, which are generated from what the importers declare."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

_HEAD = "| Kind | Operators | Notes |\n|---|---|---|\n"


class Section(NamedTuple):
    """A row of a table."""

    kind: str
    notes: str = ""


def with_table(page: str, sections: Mapping[str, Section]) -> str:
    """A page with its table of operators replaced, given the section of each."""
    table = _HEAD
    for section in dict.fromkeys(sections.values()):
        names = [f"`{name}`" for name in sorted(sections) if sections[name] == section]
        table += f"| {section.kind} | {', '.join(names)} | {section.notes} |\n"
    page, found = re.subn(rf"{re.escape(_HEAD)}(\|.*\n)*", lambda _: table, page)
    assert found == 1, "the page needs the head of the table, once"
    return page


def rewrite(path: Path, sections: Mapping[str, Section]) -> None:
    path.write_text(with_table(path.read_text(), sections))
