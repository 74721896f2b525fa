"""The manual hangs together. tests/service/test_manual.py runs its snippets."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
PAGES = sorted(ROOT.glob("docs/*.md"))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [ROOT / "README.md", *PAGES], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [
        page.name
        for page in PAGES
        if f"| [{page.read_text().splitlines()[0][2:]}](docs/{page.name})" not in readme
    ] == []


def test_the_source_files_that_are_named_exist():
    text = "".join(page.read_text() for page in PAGES)
    named = re.findall(r"`((?:engine|service|kernels|tests|benchmarks)/[\w/.]*)`", text)
    assert named
    folders = ROOT, ROOT / "benchmarks"
    assert [name for name in named if not any((one / name).exists() for one in folders)] == []
