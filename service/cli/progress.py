"""Progress bars. They go to a terminal only."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.progress import Progress, ProgressColumn


def progress_bar(*columns: str | ProgressColumn) -> Progress:
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    return Progress(*columns, console=console, transient=True, disable=not console.is_terminal)


def announce(doing: str) -> None:
    """For long work that draws bars of its own, as a download does."""
    if sys.stderr.isatty():
        print(f"{doing}…", file=sys.stderr)
