"""One model of the everyday benchmark, whatever its format."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from gemmserve.kernels.buffers import Array


@dataclass(frozen=True)
class Case:
    name: str
    path: Path
    feed: dict[str, Array]
    peer: str
    run_peer: Callable[[], object]  # on the same file and feed, with one thread
    others: Mapping[str, Callable[[], object]] = field(default_factory=dict)  # timed, not compared
