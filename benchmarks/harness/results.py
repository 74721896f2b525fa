"""What one case measured."""

from __future__ import annotations

import statistics
from collections.abc import Iterable
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Score:
    name: str
    seconds: float
    wrong: float  # the share of outputs
    kernel: str


@dataclass(frozen=True)
class Result:
    suite: str
    dtype: str
    shape: str
    operations: int
    target: float | None
    ours: Score
    peers: list[Score]
    peak: float | None = None  # GOP/s of bare multiply-adds in the same turns, times the threads
    rules: dict[str, float] = field(default_factory=dict)  # our times, over that under `float`

    @property
    def best_exact(self) -> Score | None:
        return _fastest(peer for peer in self.peers if not peer.wrong)

    @property
    def best_inexact(self) -> Score | None:
        return _fastest(peer for peer in self.peers if peer.wrong)

    @property
    def ratio(self) -> float | None:
        """Our speed over the best exact peer's. A wrong answer has no speed."""
        if self.best_exact is None or self.ours.wrong:
            return None
        return self.best_exact.seconds / self.ours.seconds

    def gops(self, score: Score) -> float:
        return self.operations / score.seconds / 1e9


def _fastest(scores: Iterable[Score]) -> Score | None:
    return min(scores, key=lambda score: score.seconds, default=None)


def mean_ratio(results: Iterable[Result]) -> float | None:
    ratios = [result.ratio for result in results if result.ratio]
    return statistics.geometric_mean(ratios) if ratios else None
