"""Vectors published by other projects. They are not part of this repository, and may be absent."""

import json
from pathlib import Path

import numpy as np
import pytest

FOLDER = Path(__file__).resolve().parents[2] / "shared" / "conformance"


def vectors(*operators):
    """Each case of these operators by its name. Skips the test if there are none."""
    paths = [path for name in operators for path in sorted(FOLDER.glob(f"{name}_*.json"))]
    if not FOLDER.exists():
        pytest.skip("the conformance vectors are absent")
    assert paths
    return {path.stem: json.loads(path.read_text()) for path in paths}


def quantization(tensor):
    return {key: tensor[key] for key in ("dtype", "scale", "zero_point", "axis") if key in tensor}


def assert_matches(result, expected, case, exact, name):
    assert (result["dtype"], result["shape"]) == (expected["dtype"], expected["shape"]), name
    got = np.array(result["data"], expected["dtype"]).ravel().astype(np.float64)
    want = np.array(expected["data"], expected["dtype"]).astype(np.float64)
    allowed = 0 if exact else case["tolerance"] + case.get("rtol", 0) * np.abs(want)
    assert np.all(np.abs(got - want) <= allowed), name
