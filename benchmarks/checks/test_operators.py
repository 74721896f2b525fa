"""The operator benchmark's cases run, and their checks can fail."""

import pytest

from benchmarks.kernels import operators
from gemmserve import Engine, Function


@pytest.fixture
def engine(monkeypatch):
    monkeypatch.setattr(operators, "_SIZE", 1 << 20)
    with Engine(threads=1, devices="cpu") as engine:
        yield engine


MEMORY_BOUND = [case for name, case in operators.cases() if not name.startswith(("top_k", "qlstm"))]


def test_every_answer_is_right(engine):
    assert all(case(engine).right for case in MEMORY_BOUND)
    assert operators.top_k(engine, rows=2000).right


def test_a_wrong_answer_is_reported(engine, capsys, monkeypatch):
    run = Function.run

    def spoiled(function, **inputs):
        result = run(function, **inputs)
        result.data.flat[0] += 1
        return result

    monkeypatch.setattr(Function, "run", spoiled)
    races = [case(engine) for case in MEMORY_BOUND]
    assert not any(race.right for race in races)
    assert not operators.measure("case", races[0], rounds=1)["right"]
    assert capsys.readouterr().out.endswith("WRONG\n")
