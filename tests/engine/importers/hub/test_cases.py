"""Each form of folder gives what the libraries give."""

import json

import numpy as np
import pytest

from tests.engine.importers.hub.cases import CASES, EXPECTED, PAIRS, RESAVED, SAVED, TEXTS
from tests.text_models import write_json


def answers(engine, case, side):
    options = {"prompt_name": case.prompt, "truncation_direction": side}
    if not case.labels:
        return engine.embed("case", TEXTS, **options)
    if len(case.labels) == 1:
        return [[engine.rerank("case", a, [b], **options)[0].score] for a, b in PAIRS]
    rows = engine.classify("case", PAIRS, **options)
    scores = [{one.label: one.score for one in row} for row in rows]
    return [[row[label] for label in case.labels] for row in scores]


def check(engine, folder, case, key):
    engine.models.put("case", folder, precision="float32", truncate=True)
    found = [answers(engine, case, side) for side in ("right", "left")]
    with np.load(EXPECTED) as expected:
        np.testing.assert_allclose(found, expected[key], rtol=1e-5, atol=2e-5)


@pytest.mark.parametrize("name", CASES)
def test_a_folder_gives_what_the_libraries_give(engine, tmp_path, name):
    check(engine, CASES[name].write(tmp_path), CASES[name], name)


@pytest.mark.parametrize("name", RESAVED)
def test_so_does_one_that_they_saved(engine, tmp_path, name):
    for path in CASES[name].write(tmp_path).rglob("*.json"):
        path.unlink()
    for path, value in json.loads(SAVED.read_text())[name].items():
        write_json(tmp_path / path, value)
    check(engine, tmp_path, CASES[name], f"saved {name}")


def test_the_tolerance_tells_the_two_forms_of_gelu_apart(engine, tmp_path):
    with pytest.raises(AssertionError, match="tolerance"):
        check(engine, CASES["gelu_new"].write(tmp_path), CASES["bert"], "bert")
