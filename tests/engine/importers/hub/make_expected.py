"""Records what transformers and sentence-transformers make of the cases, in float32.

With both installed, run `python -m tests.engine.importers.hub.make_expected` after changing one.
"""

import json
import os
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from tests.engine.importers.hub.cases import CASES, EXPECTED, PAIRS, RESAVED, SAVED, TEXTS
from tests.text_models import MAX_TOKENS

# transformers would take our folder for a package of fused kernels. We want its plain code.
sys.modules["kernels"], os.environ["USE_HUB_KERNELS"] = None, "0"

from sentence_transformers import CrossEncoder, SentenceTransformer  # noqa: E402
from transformers import pipeline  # noqa: E402


def load(folder, case):
    kind = CrossEncoder if case.labels else SentenceTransformer
    model = kind(
        str(folder), device="cpu", local_files_only=True, model_kwargs={"dtype": "float32"}
    )
    # The library would overrun a table of positions that starts after the padding token.
    model.max_seq_length = min(model.max_seq_length, MAX_TOKENS)
    return model


def answers(model, case, side):
    model.tokenizer.truncation_side = side
    if not case.labels:
        return model.encode(list(TEXTS), prompt_name=case.prompt)
    if len(case.labels) == 1 or "activation" in str(case.files):
        return model.predict(list(PAIRS)).reshape(len(PAIRS), -1)
    classify = pipeline("text-classification", model.model, tokenizer=model.tokenizer, top_k=None)
    pairs = [{"text": [first], "text_pair": [second]} for first, second in PAIRS]
    scores = [
        {one["label"]: one["score"] for one in row} for row in classify(pairs, truncation=True)
    ]
    return np.float32([[row[label] for label in case.labels] for row in scores])


def from_both_sides(model, case):
    return np.stack([answers(model, case, side) for side in ("right", "left")])


def main(scratch):
    expected, saved = {}, {}
    for name, case in CASES.items():
        model = load(case.write(scratch / name), case)
        if name in RESAVED:
            model.save(str(folder := scratch / "saved" / name), create_model_card=False)
            saved[name] = {
                path.relative_to(folder).as_posix(): json.loads(path.read_text())
                for path in sorted(folder.rglob("*.json"))
            }
            expected[f"saved {name}"] = from_both_sides(load(folder, case), case)
        expected[name] = from_both_sides(model, case)
    np.savez_compressed(EXPECTED, **expected)
    lines = ",\n".join(f"{json.dumps(name)}: {json.dumps(saved[name])}" for name in saved)
    SAVED.write_text(f"{{\n{lines}\n}}\n")


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        main(Path(scratch))
