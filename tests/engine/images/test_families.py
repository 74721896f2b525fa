"""Hub models give what their own libraries do, and the same bytes in any batch and anywhere."""

import hashlib
import json
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.numpy import load_file, save_file

from gemmserve import GemmserveError
from gemmserve.engine.images.decoding import read_pixels
from gemmserve.engine.images.front import as_input
from gemmserve.engine.importers.hub import image_precision
from gemmserve.engine.text.vectors import cosines
from tests import image_models
from tests.image_models import CASES, LABELS, PHOTOS

EXPECTED = dict(np.load(Path(__file__).with_name("expected.npz")))
PIXELS = np.random.RandomState(0).randint(0, 256, (3, 32, 32, 3)).astype(np.uint8)
DIGESTS = {
    "resnet-float32": ("a1cfb7db1919e329", "c1d8c276db6154f8"),
    "vit-float32": ("5c55e36a9185d7dd", "2239135f853ad266"),
    "vit-int8": ("a0ed4a9ba55835ca", "5c982b22545b0b4b"),
}


@pytest.fixture(scope="module")
def bundles(engine, tmp_path_factory):
    folder, found = tmp_path_factory.mktemp("image-models"), {}
    for name, precision in ("resnet", "float32"), ("vit", "float32"), ("vit", "int8"):
        source = CASES[name](folder / precision / name)
        engine.models.put(key := f"{name}-{precision}", source, precision=precision)
        found[key] = engine.models.get(key)
    return found


@pytest.mark.parametrize("name", CASES)
def test_float32_is_what_the_models_own_library_gives(engine, tmp_path, name):
    engine.models.put("hub", CASES[name](tmp_path / name), precision="float32")
    card = engine.models.describe("hub").image
    x = as_input(np.stack([read_pixels(one, card.preprocessing) for one in PHOTOS]), card)
    assert_allclose(x[:, :, ::5, ::5], EXPECTED[f"{name} input"], atol=1e-6)
    vectors = engine.embed("hub", images=PHOTOS)
    assert_allclose(vectors, EXPECTED[f"{name} embedding"], rtol=1e-4, atol=1e-4)
    plain = engine.infer("hub", {"pixel_values": x}, outputs=["embedding"])
    assert_array_equal(plain["embedding"].data, vectors)
    if (logits := EXPECTED.get(f"{name} logits")) is None:
        assert card.labels == ()
        return
    scores = np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True)
    for row, expected in zip(engine.classify("hub", images=PHOTOS), scores, strict=True):
        best = np.argsort(-expected)[:5]
        assert [one.label for one in row] == [LABELS[index] for index in best]
        assert_allclose([one.score for one in row], expected[best], atol=1e-4)


@pytest.mark.parametrize("name", ["vit", "vit-bare", "dinov2-labels"])
def test_transformers_become_int8_and_stay_close(engine, tmp_path, name):
    engine.models.put("hub", CASES[name](tmp_path / name))
    info = engine.models.describe("hub")
    assert info.image.precision == "int8" and info.image.fidelity.worst_cosine > 0.997
    assert "QuantizeNormalized" in {step.step for step in info.steps}
    assert cosines(engine.embed("hub", images=PHOTOS), EXPECTED[f"{name} embedding"]).min() > 0.999


def test_what_int8_harms_stays_in_float32(engine, tmp_path):
    """Large queries and keys make the weights of attention hang on their last bits."""
    folder = image_models.transformer(tmp_path / "sharp")
    weights, at = load_file(folder / "model.safetensors"), "vit.encoder.layer.0.attention.attention"
    for part in "query", "key":
        weights[f"{at}.{part}.weight"] *= 60
    save_file(weights, folder / "model.safetensors")
    engine.models.put("forced", folder, precision="int8")
    engine.models.put("chosen", folder)
    forced, chosen = (engine.models.describe(name).image for name in ("forced", "chosen"))
    assert (
        forced.fidelity.worst_cosine < 1 - image_precision.MOST_LOSS < chosen.fidelity.worst_cosine
    )
    assert (
        chosen.precision == "mixed" and "encoder.layer.0.attention.attention.qkv" in chosen.widened
    )


@pytest.mark.parametrize("name", DIGESTS)
def test_a_source_gives_one_digest_and_one_answer(engine, bundles, name):
    logits = engine.infer(name, {"pixels": PIXELS})["logits"].data
    found = engine.models.describe(name).digest[7:23], hashlib.sha256(logits).hexdigest()[:16]
    assert found == DIGESTS[name]


@pytest.mark.parametrize("name", ["resnet-float32", "vit-float32", "vit-int8"])
def test_the_same_bytes_on_every_backend_and_in_any_batch(engine, each_engine, bundles, name):
    expected = engine.infer(name, {"pixels": PIXELS})["logits"].data
    each_engine.models.put(name, bundles[name])
    for span in slice(2, 3), slice(0, 3), slice(1, 3):  # the last two share a program
        got = each_engine.infer(name, {"pixels": PIXELS[span]})["logits"].data
        assert_array_equal(got, expected[span])


@pytest.mark.parametrize("name", ["resnet-float32", "vit-int8"])
def test_sizes_share_a_program_and_pixels_take_one_pass(engine, bundles, name):
    work = engine._core.images.infer({"model": name}, 1)
    plans = [engine._core.plans.resized(work.plan, count) for count in (5, 7)]
    assert plans[0].program is plans[1].program
    first = [type(step).__name__ for step in plans[0].program.steps[:2]]
    assert first == ["Elementwise", "Conv"]


def test_timm_models_of_a_thousand_classes_get_the_labels_of_imagenet(engine, tmp_path):
    engine.models.put("hub", image_models.timm_resnet(tmp_path / "timm", classes=1000))
    labels = engine.models.describe("hub").image.labels
    assert (labels[0], labels[285]) == ("tench, Tinca tinca", "Egyptian cat")


@pytest.mark.parametrize(
    ("case", "file", "change", "word"),
    [
        ("vit", "config", {"architectures": ["ViTForMaskedImageModeling"]}, "architectures"),
        ("vit", "config", {"num_attention_heads": 5}, "heads"),
        ("vit", "config", {"num_hidden_layers": 3}, "layer.2"),
        ("vit", "config", {"num_channels": 4}, "channels"),
        ("vit", "config", {"model_type": "swin"}, "dinov2"),
        ("vit", "preprocessor_config", {"size": 64}, "positions"),
        ("vit", "preprocessor_config", {"size": {"longest_edge": 32}}, "size"),
        ("vit", "preprocessor_config", {"size": {"shortest_edge": 32}}, "do_center_crop"),
        ("vit", "preprocessor_config", {"image_std": [1, 0, 1]}, "std"),
        ("vit", "preprocessor_config", {"image_processor_type": "DetrImageProcessor"}, "Detr"),
        ("vit", "preprocessor_config", None, "preprocessor_config.json"),
        ("dinov2", "config", {"use_swiglu_ffn": True}, "use_swiglu_ffn"),
        ("dinov2", "preprocessor_config", {"crop_size": 40}, "crop"),
        ("resnet", "config", {"hidden_act": "gelu"}, "hidden_act"),
        ("resnet", "config", {"depths": [1, 2, 2]}, "stages"),
        ("timm", "config", {"architecture": "resnet50d"}, "resnet50d"),
        ("timm", "config", {"global_pool": "max"}, "global_pool"),
    ],
)
def test_what_would_change_the_result_is_refused_by_name(
    engine, tmp_path, case, file, change, word
):
    path = CASES[case](tmp_path / case) / f"{file}.json"
    if change is None:
        path.unlink()
    else:
        path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(GemmserveError, match=word) as caught:
        engine.models.put("refused", path.parent)
    assert caught.value.field == "model" and "refused" not in engine.models.list()


def test_a_convolutional_network_needs_samples_for_int8(engine, tmp_path):
    with pytest.raises(GemmserveError, match="--calibrate"):
        engine.models.put("refused", CASES["resnet"](tmp_path / "resnet"), precision="int8")
