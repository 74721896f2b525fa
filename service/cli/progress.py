"""Progress bars. They go to a terminal only, and leave nothing behind."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.progress import Progress, ProgressColumn


def progress_bar(*columns: str | ProgressColumn) -> Progress:
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    return Progress(*columns, console=console, transient=True, disable=not console.is_terminal)


@contextmanager
def waiting(doing: str) -> Iterator[None]:
    """For work whose length is not known."""
    from rich.progress import SpinnerColumn, TimeElapsedColumn

    with progress_bar(SpinnerColumn(), doing, TimeElapsedColumn()) as bar:
        bar.add_task(doing, total=None)
        yield
