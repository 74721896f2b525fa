"""The files that show the saved figures, as they should read."""

from __future__ import annotations

import re
from pathlib import Path

from benchmarks.publish import chart, tables
from benchmarks.publish.cases import ROOT

_TABLE = re.compile(r"(<!-- table: (\w+) -->\n)(?:\|.*\n)*")


def contents() -> dict[Path, str]:
    page = ROOT / "docs/performance.md"
    text = _TABLE.sub(lambda found: found[1] + tables.markdown(found[2]), page.read_text("utf-8"))
    return {
        page: text,
        ROOT / "docs/speed.svg": chart.products(),
        ROOT / "docs/text-speed.svg": chart.text(),
    }
