"""python -m benchmarks.publish: rewrites the page's tables, and the chart."""

from __future__ import annotations

import re
from pathlib import Path

from benchmarks.publish import chart, tables
from benchmarks.publish.figures import ROOT

_TABLE = re.compile(r"(<!-- table: (\w+) -->\n)(?:\|.*\n)*")


def contents() -> dict[Path, str]:
    page = ROOT / "docs/performance.md"
    text = _TABLE.sub(lambda found: found[1] + tables.markdown(found[2]), page.read_text("utf-8"))
    return {page: text, ROOT / "docs/speed.svg": chart.svg()}


if __name__ == "__main__":
    for path, text in contents().items():
        path.write_text(text, "utf-8")
