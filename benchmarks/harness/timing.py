"""Timing that survives a machine whose speed drifts: contenders take short turns."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Mapping

_TURN_SECONDS = 0.002
_TURN_SECONDS_WITH_THREADS = 0.02  # since cores that have slept take milliseconds to reach speed
_SECONDS_A_ROUND = 0.006  # for each contender
_LEAST_CALLS = 3
# Long enough for one library's spinning workers to fall asleep before the next one starts.
SETTLE_SECONDS = 0.06


def time_interleaved(
    calls: Mapping[str, Callable[[], object]], rounds: int, threads: int
) -> dict[str, float]:
    """Seconds a call, in each one's best turn."""
    return best_turns(take_turns(calls, rounds, threads))


def best_turns(turns: Mapping[str, list[float]]) -> dict[str, float]:
    return {name: min(each) for name, each in turns.items()}


def paired_ratio(turns: list[float], base: list[float]) -> float:
    """For a difference too small for the best turns to show, since those are partly luck."""
    return statistics.median(a / b for a, b in zip(turns, base, strict=True))


def take_turns(
    calls: Mapping[str, Callable[[], object]], rounds: int, threads: int
) -> dict[str, list[float]]:
    """The median seconds of a call, in each round.

    Quick calls get more than `rounds`, so that each is likely to meet a quiet moment.
    """
    medians: dict[str, list[float]] = {name: [] for name in calls}
    turn = _TURN_SECONDS if threads == 1 else _TURN_SECONDS_WITH_THREADS
    stop = time.perf_counter() + rounds * len(calls) * _SECONDS_A_ROUND
    while (rounds := rounds - 1) >= 0 or time.perf_counter() < stop:
        for name, call in calls.items():
            if threads > 1:
                time.sleep(SETTLE_SECONDS)
            medians[name].append(_take_turn(call, turn))
    return medians


def _take_turn(call: Callable[[], object], seconds: float) -> float:
    call()  # wakes the workers and refills the caches
    durations: list[float] = []
    stop = time.perf_counter() + seconds
    while (start := time.perf_counter()) < stop or len(durations) < _LEAST_CALLS:
        call()
        durations.append(time.perf_counter() - start)
    return statistics.median(durations)
