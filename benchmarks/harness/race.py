"""Times calls that may take seconds, with few turns for the peers that cannot win."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from benchmarks.harness.timing import SETTLE_SECONDS

US = "gemmserve"
_TURN_SECONDS = 0.15
# A form is timed again while it trails the best peer of its fidelity by less than both of these.
# They allow for a first call, in which OpenVINO takes some 25 ms to prepare each new shape.
_LAG_SHARE, _LAG_SECONDS = 0.5, 1.0


class Best(NamedTuple):
    seconds: float
    batch: int


def take_turn(call: Callable[[], object], threads: int = 1) -> float:
    """Seconds of a call. If there is time for more than one, the first only warms up."""
    time.sleep(SETTLE_SECONDS * (threads > 1))
    durations: list[float] = []
    stop = time.perf_counter() + _TURN_SECONDS
    while (start := time.perf_counter()) < stop:
        call()
        durations.append(time.perf_counter() - start)
    return statistics.median(durations[1:] or durations)


def race(
    turn: Callable[[str, int], float],
    batches: Mapping[str, Sequence[int]],
    faithful: Collection[str],
    rounds: int,
) -> dict[str, Best]:
    """Each contender's best turn, the fastest first.

    `turn` gives the seconds of a contender at one of its `batches`, which are in rising order.
    """
    best = dict.fromkeys(batches, Best(math.inf, 0))

    def may_win(name: str, last: Best) -> bool:
        lead = fastest_peer(best, faithful if name in faithful else best)
        return last.seconds - lead < min(_LAG_SHARE * lead, _LAG_SECONDS)

    for _ in range(rounds):
        turns: dict[str, list[Best]] = {name: [] for name in batches}
        for name, sizes in batches.items():
            for size in sizes:
                turns[name].append(last := Best(turn(name, size), size))
                best[name] = min(best[name], last)
                if last.seconds > best[name].seconds > _LAG_SECONDS / _LAG_SHARE:
                    break  # a larger batch would take long, and only add padding
        batches = {
            name: [last.batch for last in each if name == US or may_win(name, last)]
            for name, each in turns.items()
        }
    return dict(sorted(best.items(), key=lambda item: item[1]))


def fastest_peer(best: Mapping[str, Best], among: Collection[str]) -> float:
    return min((best[name].seconds for name in among if name != US), default=math.nan)


def ratios(best: Mapping[str, Best], faithful: Collection[str]) -> tuple[float, float]:
    """Our speed over the fastest faithful peer, and over the fastest of any fidelity."""
    ours = best[US].seconds
    return fastest_peer(best, faithful) / ours, fastest_peer(best, best) / ours


def verdict(over_faithful: float, over_any: float) -> str:
    return (
        f"{over_faithful:.2f}× the fastest faithful peer, "
        f"{over_any:.2f}× the fastest of any fidelity"
    )
