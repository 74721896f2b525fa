"""The file that each benchmark's --json writes: its setup, and then one case a line."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from pathlib import Path


def write(path: Path, setup: Mapping[str, object], cases: Iterable[Mapping[str, object]]) -> None:
    lines = ",\n".join(map(_line, cases))
    path.write_text(f'{{"setup":{_line(setup)},\n"cases":[\n{lines}\n]}}\n', "utf-8")


def _line(record: Mapping[str, object]) -> str:
    brief = json.loads(json.dumps(record), parse_float=lambda text: float(f"{float(text):.4g}"))
    return json.dumps(brief, ensure_ascii=False, separators=(",", ":"))
