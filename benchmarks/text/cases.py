"""The work that is timed, as real texts, and how calls that may take seconds are timed."""

from __future__ import annotations

import random
import statistics
import time
from collections.abc import Callable

from benchmarks.peers.text.encoder import Encoder
from benchmarks.text import corpus

CASES = ("query", "passages", "long")
_TURN_SECONDS = 0.15
_SETTLE_SECONDS = 0.06  # for the last library's spinning workers to fall asleep


def texts_of(case: str, encoder: Encoder) -> list[str]:
    """One query of about 16 tokens, 32 passages of mixed length, or 8 texts at the limit."""
    if case == "query":
        return ["What happens when an exception is raised inside the body of a loop?"]
    rng, prose = random.Random(2), corpus.paragraphs()
    if case == "passages":
        return rng.sample(prose, 32)
    texts = [" ".join(rng.sample(prose, 40)) for _ in range(8)]
    # The last token is a special one.
    return [text[: encoder.tokenizer.encode(text).offsets[-2][1]] for text in texts]


def count_tokens(texts: list[str], encoder: Encoder) -> int:
    return sum(map(len, encoder.tokenizer.encode_batch(texts)))


def take_turn(call: Callable[[], object], threads: int = 1) -> float:
    """Seconds of a call. If there is time for more than one, the first only warms up."""
    time.sleep(_SETTLE_SECONDS * (threads > 1))
    durations: list[float] = []
    stop = time.perf_counter() + _TURN_SECONDS
    while (start := time.perf_counter()) < stop:
        call()
        durations.append(time.perf_counter() - start)
    return statistics.median(durations[1:] or durations)
