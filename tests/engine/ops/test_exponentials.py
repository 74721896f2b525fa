import numpy as np
import pytest

from gemmserve.engine.ops.parts import exponentials


@pytest.mark.parametrize("name", ["exp", "expm1", "tanh"])
def test_it_is_within_a_few_last_places_of_float64(name):
    x = np.random.default_rng(0).uniform(-1, 1, (500, 1)) * [1e-30, 0.01, 1, 20, 200]
    np.testing.assert_allclose(getattr(exponentials, name)(x), getattr(np, name)(x), rtol=1e-15)
