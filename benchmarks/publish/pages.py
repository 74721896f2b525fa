"""The files that show the saved figures, as they should read."""

from __future__ import annotations

import re
from pathlib import Path

from benchmarks.publish import chart, tables
from benchmarks.publish.cases import ROOT

PAGES = ROOT / "docs/performance.md", ROOT / "docs/operator-speed.md"
_TABLE = re.compile(r"(<!-- table: (\w+) -->\n)(?:\|.*\n)*")


def _with_tables(text: str) -> str:
    return _TABLE.sub(lambda found: found[1] + tables.markdown(found[2]), text)


def contents() -> dict[Path, str]:
    return {
        **{page: _with_tables(page.read_text("utf-8")) for page in PAGES},
        ROOT / "docs/speed.svg": chart.products(),
        ROOT / "docs/text-speed.svg": chart.text(),
    }
