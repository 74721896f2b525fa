"""The work that is timed, as real texts."""

from __future__ import annotations

import random

from benchmarks.peers.text.encoder import Encoder
from benchmarks.text import corpus

CASES = ("query", "passages", "long")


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
