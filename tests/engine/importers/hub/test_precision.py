"""`auto` takes int8 where it is faithful, and keeps in float32 the products that would spoil it."""

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from gemmserve import GemmserveError
from tests.text_digests import TEXTS
from tests.text_models import FAMILIES, text_model

WIDEN, NARROW = "encoder.layer.1.intermediate.dense", "encoder.layer.1.output.dense"


def edited(folder, change):
    weights = load_file(text_model(folder) / "model.safetensors")
    change(weights)
    save_file(weights, folder / "model.safetensors")
    return folder


def worst_cosine(engine, folder, precision):
    """Against float32, and the model's card."""
    engine.models.put("exact", folder, precision="float32")
    engine.models.put("quick", folder, precision=precision)
    exact, quick = (engine.embed(name, TEXTS) for name in ("exact", "quick"))
    return np.sum(exact * quick, axis=1).min(), engine.models.describe("quick").text


@pytest.mark.parametrize("family", FAMILIES)
def test_an_ordinary_model_becomes_int8(engine, tmp_path, family):
    cosine, card = worst_cosine(engine, text_model(tmp_path, family), "auto")
    assert (card.precision, card.widened) == ("int8", ())
    assert 0.999 < cosine < 0.999999
    assert 0.999 < card.fidelity.worst_cosine <= card.fidelity.mean_cosine < 1
    steps = {step.step for step in engine.models.describe("quick").steps}
    assert {"IntegerAttention", "QuantizeNormalized"} <= steps


def test_only_a_product_that_spoils_the_result_is_widened(engine, tmp_path):
    def cancelling(weights):
        """Two channels carry the same large value, and the next product takes their difference."""
        weights[f"{WIDEN}.weight"][:2] = 0
        weights[f"{WIDEN}.bias"][:2] = 300
        weights[f"{NARROW}.weight"][:, :2] = weights[f"{NARROW}.weight"][:, 2:3] * [9, -9]

    folder = edited(tmp_path, cancelling)
    cosine, card = worst_cosine(engine, folder, "int8")
    assert cosine < 0.998 and card.fidelity.worst_cosine < 0.998
    cosine, card = worst_cosine(engine, folder, "auto")
    assert cosine > 0.999
    assert (card.precision, card.widened) == ("mixed", (NARROW,))


def test_activations_beyond_float16_stay_float32(engine, tmp_path):
    def huge(weights):
        weights[f"{WIDEN}.bias"][0] = 1e5
        weights[f"{NARROW}.weight"][:, 0] *= 1e-5

    folder = edited(tmp_path, huge)
    with pytest.raises(GemmserveError, match="auto"):
        engine.models.put("quick", folder, precision="int8")
    cosine, card = worst_cosine(engine, folder, "auto")
    assert cosine > 0.999
    assert card.precision == "mixed"
