"""A race saves turns, and still finds each peer's best batch."""

from collections import Counter

from benchmarks.harness.race import US, race, ratios

SECONDS = {
    US: {32: 2},
    "padded": {1: 6, 4: 7, 32: 20},
    "batched": {1: 12, 4: 8, 32: 5.8},
    "slow": {1: 9, 4: 8, 32: 9},
    "rough": {1: 3, 4: 4, 32: 9},
}
FAITHFUL = US, "padded", "batched", "slow"


def run(scale):
    turns = Counter()

    def turn(name, batch):
        turns[name, batch] += 1
        return scale * SECONDS[name][batch]

    best = race(turn, SECONDS, FAITHFUL, 3)
    batches = [(name, one.batch) for name, one in best.items()]
    assert batches == [(US, 32), ("rough", 1), ("batched", 32), ("padded", 1), ("slow", 4)]
    assert ratios(best, FAITHFUL) == (2.9, 1.5)
    return turns


def test_long_calls_are_repeated_only_near_the_lead():
    turns = run(1)
    repeated = {form for form, count in turns.items() if count > 1}
    assert repeated == {(US, 32), ("rough", 1), ("batched", 32), ("padded", 1)}
    assert not turns["padded", 32]


def test_quick_calls_try_every_batch_and_have_a_wider_margin():
    turns = run(1 / 64)
    assert (turns["padded", 4], turns["slow", 4], turns["padded", 32]) == (3, 3, 1)
