"""A text's answer is the same bytes on every backend, and whatever runs with it."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from gemmserve import Engine
from gemmserve.kernels.reference.backend import ReferenceBackend
from tests.serving import BorrowedDevice, engine_with
from tests.text_digests import CASES, TEXTS, answers, bundle, committed, digest, sentences

each_case = pytest.mark.parametrize("case", CASES)


@each_case
def test_the_committed_answers_are_those_of_the_reference(case):
    with engine_with(BorrowedDevice(ReferenceBackend())) as engine:
        assert digest(engine, case) == committed(case)


@each_case
def test_on_any_backend_alone_and_in_any_place(each_engine, case):
    assert digest(each_engine, case) == committed(case)
    expected = answers(each_engine, case)
    for order in [0], [5], [7, 2, 2, 4], [*range(8), 3, 1, 5, 0][::-1]:
        found = answers(each_engine, case, [TEXTS[index] for index in order])
        assert found.tobytes() == expected[order].tobytes()


@pytest.mark.parametrize("case", ["mpnet-embed-int8", "modernbert-classify-float32"])
def test_on_any_backend_in_a_large_run(each_engine, engine, case):
    texts = sentences([*range(0, 126, 2), *[1] * 200])
    for one in each_engine, engine:
        one.models.put(case, bundle(case))
    assert answers(each_engine, case, texts).tobytes() == answers(engine, case, texts).tobytes()


@pytest.mark.parametrize("threads", [2, 5])
def test_beside_other_threads(threads):
    with Engine(devices="cpu", threads=threads) as engine, ThreadPoolExecutor(8) as callers:
        assert [digest(engine, case) for case in CASES] == [committed(case) for case in CASES]
        for case in CASES:
            calls = [callers.submit(answers, engine, case, [text]) for text in TEXTS * 2]
            alone = b"".join(call.result().tobytes() for call in calls)
            assert alone == answers(engine, case).tobytes() * 2
