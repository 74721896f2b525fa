"""What the tiny text models answer, and its committed digests.

Users' stored vectors rest on these, so none may change. `python -m tests.text_digests` adds those
of new cases.
"""

import hashlib
import json
import random
import tempfile
from functools import cache
from pathlib import Path

import numpy as np

from gemmserve import Engine
from tests.text_models import FAMILIES, WORDS, text_model

PATH = Path(__file__).with_suffix(".json")
_HEADS = dict.fromkeys(FAMILIES, ("embed",)) | {
    "bert": ("embed", "rerank"),
    "distilbert": ("embed", "classify"),
    "modernbert": ("embed", "classify"),
}
_LABELS = {"embed": (), "rerank": ("relevant",), "classify": ("bad", "fair", "good")}
CASES = [
    f"{family}-{task}-{precision}"
    for family, tasks in _HEADS.items()
    for task in tasks
    for precision in ("int8", "float32")
]


def sentences(lengths, seed=0):
    """Each word is one token."""
    draw = random.Random(seed).random  # its sequence is the same in every release of Python
    return [" ".join(WORDS[int(draw() * len(WORDS))] for _ in range(n)) for n in lengths]


TEXTS = [*sentences([1, 6, 15, 31, 63, 120]), "", "Zürich 🙂 שלום\0 42?"]


@cache
def bundle(case):
    family, task, precision = case.split("-")
    with tempfile.TemporaryDirectory() as folder, Engine(devices="cpu", threads=1) as engine:
        source = text_model(Path(folder), family, labels=_LABELS[task])
        engine.models.put("model", source, precision=precision)
        return engine.models.get("model")


def answers(engine, case, texts=TEXTS):
    """A float32 row for each text, from the model that is stored under the name of the case."""
    if "-embed-" in case:
        return engine.embed(case, texts)
    if "-rerank-" in case:
        return np.float32([[one.score] for one in sorted(engine.rerank(case, "a cat", texts))])
    return np.float32([[one.score for one in sorted(row)] for row in engine.classify(case, texts)])


def digest(engine, case):
    engine.models.put(case, bundle(case))
    return hashlib.sha256(answers(engine, case).tobytes()).hexdigest()[:32]


def committed(case):
    return json.loads(PATH.read_text())[case]


if __name__ == "__main__":
    with Engine(devices="cpu") as own:
        known = json.loads(PATH.read_text())
        known |= {case: digest(own, case) for case in CASES if case not in known}
        PATH.write_text(json.dumps(known, indent=2) + "\n")
