"""The kernel benchmark tells right answers from wrong ones, and compares only with the right."""

import json

import numpy as np
import pytest

from benchmarks.harness.problems import Offsets, float_problem, quantized_problem
from benchmarks.harness.results import Result, Score
from benchmarks.harness.shapes import Conv, Gemm
from benchmarks.kernels import ours, products
from benchmarks.kernels.exactness import RULES, Judge
from benchmarks.peers import LIBRARIES

OFFSETS = Offsets(bias=True, input=101, weights=3, output=140)


def our_output(problem, rounding="float"):
    with ours.contender(problem, 1, "portable", rounding) as us:
        return us.output()


@pytest.mark.parametrize("rounding", RULES)
@pytest.mark.parametrize("shape", [Gemm(9, 20, 30), Conv(9, 4, 6, 3, 2), Conv(8, 5, 5, 3, 1, True)])
def test_one_step_is_wrong_for_us_and_two_for_a_peer(shape, rounding):
    problem = quantized_problem(shape, OFFSETS, "uniform")
    judge, output = Judge(problem), our_output(problem, rounding)
    assert judge.of_ours(output, rounding) == judge.of_peer(output) == 0
    assert judge.of_ours(output ^ 1, rounding) == 1
    rounded_as_peers_do = our_output(problem)
    assert judge.of_peer(rounded_as_peers_do ^ 1) == 0
    assert judge.of_peer(rounded_as_peers_do ^ 2) == 1


def test_our_floats_must_be_exact_and_a_peers_within_the_bound():
    problem = float_problem(Conv(6, 3, 4, 3), OFFSETS)
    judge, output = Judge(problem), our_output(problem)
    assert judge.of_ours(output, "float") == 0
    nudged = np.nextafter(output, np.inf)
    assert (judge.of_ours(nudged, "float"), judge.of_peer(nudged)) == (1, 0)
    assert judge.of_peer(output.astype(np.float16)) > 0.5
    assert judge.of_peer(output * np.nan) == 1


def test_the_ratio_is_against_the_fastest_exact_peer():
    peers = [Score("slow", 6, 0, ""), Score("exact", 4, 0, ""), Score("saturating", 1, 0.1, "")]
    assert Result("core", "int8", "", 1, None, Score("us", 2, 0, ""), peers).ratio == 2
    assert Result("core", "int8", "", 1, None, Score("us", 2, 1e-6, ""), peers).ratio is None


def test_a_run_without_peers_reports_them_and_saves_our_figures(tmp_path, monkeypatch, capsys):
    for module in LIBRARIES:
        monkeypatch.setitem(LIBRARIES, module, "absent-peer")
    file = tmp_path / "figures.json"
    products.run(products.parse(["^64x64x64$", "--rounds", "1", "--json", str(file)]))
    assert "absent-peer is not installed" in capsys.readouterr().out
    cases = json.loads(file.read_text())["cases"]
    assert [(case["dtype"], case["right"], case["ratio"]) for case in cases] == [
        ("int8", True, None),
        ("float32", True, None),
    ]
