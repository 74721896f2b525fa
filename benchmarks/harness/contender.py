"""What gemmserve and every peer look like to a benchmark."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from gemmserve.kernels.buffers import Array


@dataclass(frozen=True)
class Contender:
    """Weights are packed beforehand, and the input is already in the library's favourite layout."""

    run: Callable[[], object]  # the call to time
    output: Callable[[], Array]  # runs once, and gives the problem's type and layout
    kernel: str = ""  # what the library chose, if it tells


class UnsupportedError(Exception):
    """This library has no such operation."""
