"""The quantizer's benchmark can fail, and its saved figures pass."""

import numpy as np

from benchmarks.models.calibration import is_faithful, measure, shortfalls
from benchmarks.publish.cases import load


def test_a_noisier_quantizer_falls_short():
    exact, noise = np.random.default_rng(0).normal(0, 4, (2, 50, 10))
    near, far = (measure(exact + share * noise, exact) for share in (0.1, 0.8))
    assert round(near["error"], 1) == 0.1
    assert (shortfalls(near, {"far": far}), len(shortfalls(far, {"near": near}))) == ([], 4)


def test_the_saved_figures_pass():
    cases = load("calibration")
    theirs = {name: case for name, case in cases.items() if name.startswith("ONNX Runtime")}
    assert theirs and shortfalls(cases["gemmserve"], theirs) == []
    assert is_faithful(cases["gemmserve"])
    assert not is_faithful(cases["gemmserve, int8 throughout"])
