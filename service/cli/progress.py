"""What long work shows on stderr. Progress bars go to a terminal only."""

from __future__ import annotations

import logging
import sys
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


def announce(doing: str) -> None:
    """For long work that draws bars of its own, as a download does."""
    if sys.stderr.isatty():
        print(f"{doing}…", file=sys.stderr)


@contextmanager
def printing_log() -> Iterator[None]:
    """Prints what the engine tells its log meanwhile, such as the report of a calibration."""
    log, handler = logging.getLogger("gemmserve"), logging.StreamHandler()
    level = log.level
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
