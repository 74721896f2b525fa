"""Every release must open the stores of those before it. Never rewrite what is in stores/."""

import hashlib
import shutil
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from gemmserve import Engine, Tensor
from gemmserve.engine.store import record
from tests.engine.store.common import code_of
from tests.sharing import scaling_model
from tests.text_models import text_model

DIGESTS = {
    "floats": "sha256:307f4f7f6f91dffd3f28b32095652f40875a1d5a1f1f0bb7dc2b622cf08116b2",
    "Channels.v1": "sha256:2c70709a11103e345d2500f40530981cd1e5118708318d2598198c5cb32507d3",
    "group": "sha256:5b8484297954869416a61a71aa7c981a0ce40505447d3af4155f2303c9bba96d",
}
MODEL_DIGEST = "sha256:5f756f019034565d719c2fd5dc5495553be82ae20a96cfabfed7390d22b2e668"
TEXT_DIGEST = "sha256:30dc65e5ebbee4ae6b6cecc719aa43c8cdd6a61ca8033d391e5e8b5535d3d5b2"
IMAGE_MODELS = {
    "onnx": ("cf6fc2d7d4635626", "61985b9ebad08b85"),
    "resnet": ("a16b68c38cc4fb02", "2cdc781321c41b21"),
    "vit": ("a0ed4a9ba55835ca", "4995ffd5feea8f71"),
}
TENSORS = {
    "floats": Tensor([[1.5, -2], [3, 4]]),
    "Channels.v1": Tensor(np.int8([[1, 2], [3, 4]]), [0.5, 0.25], [0, 1], axis=1),
    "group/layer/1.weight": Tensor(np.uint8([[130, 7]]), 0.125, 128),
    "group/bias": Tensor(np.int32([5, 6])),
    "group/état": Tensor(np.int16([-300]), 2),
}


@pytest.fixture
def engine(tmp_path):
    store = shutil.copytree(Path(__file__).parent / "stores" / "format1", tmp_path / "store")
    with Engine(store=store, devices="cpu", threads=1) as engine:
        yield engine


def test_its_weights_are_as_they_were(engine):
    assert {name: engine.weights.describe(name).digest for name in engine.weights.list()} == DIGESTS
    for name, expected in TENSORS.items():
        got = engine.weights.get(name)
        assert got.info == expected.info
        assert_array_equal(got.data, expected.data, strict=True)


def test_its_model_runs(engine):
    assert engine.models.list() == ["tiny"]
    got = engine.infer(f"tiny@{MODEL_DIGEST}", {"x": [[1, 1], [-1, 0]]})
    assert got["y"].data.tolist() == [[4, 0], [0, 2]]


def test_the_same_contents_still_get_the_same_digest(engine):
    for name, digest in DIGESTS.items():
        assert engine.weights.put(name, engine.weights.get(name)) == digest


def test_its_model_is_pinned_by_the_checksum_of_its_file_too(engine, monkeypatch):
    pinned = f"tiny@sha256:{hashlib.sha256(engine.models.get('tiny')).hexdigest()}"
    assert engine.models.describe(pinned).digest == MODEL_DIGEST
    monkeypatch.setattr(record, "hashlib", None)  # the file is hashed only once
    assert engine.infer(pinned, {"x": [[1, 1]]})["y"].data.tolist() == [[4, 0]]
    assert code_of(engine.models.describe, f"tiny@sha256:{'0' * 64}") == "digest_mismatch"


def test_a_stored_text_model_opens_and_keeps_its_vectors(tmp_path):
    """It is the int8 import of the folder that is written here."""
    store = shutil.copytree(Path(__file__).parent / "stores" / "text1", tmp_path / "store")
    folder = text_model(tmp_path / "folder", prompts={"query": "query: "})
    texts = ["a cat on a mat", "", "what is a good film? " * 9]
    with Engine(store=store, devices="cpu", threads=1) as engine:
        engine.models.put("exact", folder, precision="float32")
        info = engine.models.describe("tiny")
        got, exact = (engine.embed(name, texts, prompt_name="query") for name in ("tiny", "exact"))
    assert (info.digest, info.text.precision) == (TEXT_DIGEST, "int8")
    assert (got * exact).sum(axis=1) == pytest.approx([1] * 3, abs=0.0005)
    assert hashlib.sha256(got).hexdigest()[:32] == "7bc5df8336dce86041c813b2ff72d8f7"


@pytest.mark.parametrize(("old", "digest"), [("format1", MODEL_DIGEST), ("text1", TEXT_DIGEST)])
def test_its_model_can_be_replaced_and_returned_to(tmp_path, old, digest):
    """The format stays as it was, so those releases still open the store afterwards."""
    source = Path(__file__).parent / "stores" / old
    with Engine(store=shutil.copytree(source, tmp_path / old), devices="cpu", threads=1) as engine:
        assert [one.digest for one in engine.models.history("tiny")] == [digest]
        engine.models.put("tiny", scaling_model(2))
        assert engine.models.describe(f"tiny@{digest}").digest == digest
        assert engine.models.rollback("tiny") == digest
    for file in (source / "format.json", *source.glob("models/*")):
        assert (tmp_path / old / file.relative_to(source)).read_bytes() == file.read_bytes()


def test_stored_image_models_open_and_keep_their_scores(tmp_path):
    """Two graphs of our own, a ResNet and a ViT in int8, and an ONNX file with preprocessing."""
    store = shutil.copytree(Path(__file__).parent / "stores" / "images1", tmp_path / "store")
    image = np.random.RandomState(0).randint(0, 256, (32, 32, 3)).astype(np.uint8)
    found = {}
    with Engine(store=store, devices="cpu", threads=1) as engine:
        for name in engine.models.list():
            [row] = engine.classify(name, images=image, top_k=7)
            answer = hashlib.sha256(repr([tuple(one) for one in row]).encode()).hexdigest()
            found[name] = engine.models.describe(name).digest[7:23], answer[:16]
    assert found == IMAGE_MODELS
