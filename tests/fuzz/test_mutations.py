"""Seeded mutations of valid requests. They need no fuzzing engine, so they run on any machine."""

import random
from collections import Counter

import pytest

from tests.fuzz.mutations import Mutator
from tests.fuzz.seeds import SEEDS, UPLOADS
from tests.fuzz.subject import subject
from tests.kernels.cases.draw import SCALE

COUNT = round(500 * SCALE)


@pytest.fixture(scope="module")
def app():
    with subject(UPLOADS, threads=2) as app:
        yield app


@pytest.mark.parametrize("target", SEEDS)
def test_every_seed_is_valid(app, target):
    for seed in SEEDS[target]:
        status, body = app.attempt(seed)
        assert status == 200, (seed, body)


@pytest.mark.parametrize("target", SEEDS)
def test_no_mutation_is_a_fault(app, target):
    rng, statuses = random.Random(0), Counter()
    for _ in range(COUNT):
        request = Mutator(rng).request(rng.choice(SEEDS[target]))
        statuses[app.attempt(request)[0]] += 1
    assert {200, 400, 422} <= statuses.keys()  # or the mutations are too mild, or too wild
