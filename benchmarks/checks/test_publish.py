"""The published tables and the chart are those of the saved figures."""

import re

from benchmarks.publish.pages import PAGES, contents
from benchmarks.publish.tables import TABLES


def test_the_tables_and_the_chart_show_the_saved_figures():
    for path, text in contents().items():
        assert path.read_text() == text, "run python -m benchmarks.publish"
    shown = re.findall(r"<!-- table: (\w+)", "".join(page.read_text() for page in PAGES))
    assert sorted(shown) == sorted(TABLES)
