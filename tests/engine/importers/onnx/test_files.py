"""A model's files: external data, bundles, digests, and weights that are mapped from the store."""

import gc
import hashlib
import tracemalloc

import numpy as np
import onnx
import pytest
from numpy.testing import assert_array_equal

from gemmserve import Engine, GemmserveError
from gemmserve.engine.importers import bundles
from gemmserve.engine.importers.sources import model_members
from tests.engine.importers.networks import Net, float_model, images, refusal, run


@pytest.fixture
def path(tmp_path):
    """Of a model whose weights are in the file `weights`."""
    model, path = onnx.load_from_string(float_model("mobilenet")), tmp_path / "in" / "model.onnx"
    path.parent.mkdir()
    onnx.save(model, path, save_as_external_data=True, location="weights", size_threshold=0)
    return path


def test_external_data_comes_along_with_a_path_and_is_never_opened_for_bytes(
    api, path, monkeypatch
):
    monkeypatch.chdir(path.parent)
    assert "gemmserve push" in refusal(api, path.read_bytes(), "unsupported")
    expected = run(api, float_model("mobilenet"), images())
    assert_array_equal(run(api, path, images()), expected)
    assert api.models.get("model") == onnx.load(path).SerializeToString()


def test_a_model_too_large_for_one_file_is_stored_as_named_tensors(api, path, monkeypatch):
    expected = run(api, path, images())
    monkeypatch.setattr(bundles, "LARGEST_FILE", 2 * path.stat().st_size)
    assert "external data" in refusal(api, float_model("mobilenet"), "too_large")
    assert_array_equal(run(api, path, images()), expected)
    digest, bundle = api.models.describe("model").digest, api.models.get("model")
    assert bundles.unpack(bundle)["weights/c0"].shape == (8, 3, 3, 3)
    (saved := path.with_name("bundle")).write_bytes(bundle)
    assert api.models.put("model", bundle) == api.models.put("model", saved) == digest


def test_a_bundle_must_hold_the_weights_that_its_model_names(engine, path, monkeypatch):
    monkeypatch.setattr(bundles, "LARGEST_FILE", 2 * path.stat().st_size)
    monkeypatch.chdir(path.parent)
    members = model_members(path) | {"model.onnx": np.fromfile(path, np.uint8)}
    members["weights/c0"] = members["weights/c0"][:1]
    assert "c0" in refusal(engine, b"".join(bundles.pack(members)), "invalid")
    del members["weights/c0"]
    assert "another file" in refusal(engine, b"".join(bundles.pack(members)), "unsupported")


@pytest.mark.parametrize("fault", ["missing", "short", "empty", "outside", "linked"])
def test_external_data_must_be_whole_and_within_the_models_folder(engine, path, fault):
    weights = path.with_name("weights")
    moved = weights.rename(path.parent.with_name("weights"))
    if fault in ("short", "empty"):
        weights.write_bytes(moved.read_bytes()[: -1 if fault == "short" else 0])
    elif fault == "linked":
        weights.symlink_to(moved)
    elif fault == "outside":
        model = onnx.load(path, load_external_data=False)
        for tensor in model.graph.initializer:
            tensor.external_data[0].value = "../weights"
        path.write_bytes(model.SerializeToString())
    with pytest.raises(GemmserveError, match="weights") as caught:
        engine.models.put("model", path)
    assert (caught.value.code, caught.value.field) == ("unreadable", "model")


def test_a_pin_is_the_digest_or_the_sum_of_the_file(api):
    (net := Net((1,))).Relu("x")
    digest, summed = api.models.put("model", net.bytes()), hashlib.sha256(net.bytes()).hexdigest()
    for pin in (digest, f"sha256:{summed}"):
        assert api.infer(f"model@{pin}", {"x": [2]})["y"].data.tolist() == [2]
        assert api.models.describe(f"model@{pin}").digest == digest
    net.Tanh("x")
    api.models.put("model", net.bytes())
    assert api.infer(f"model@sha256:{summed}", {"x": [2]})["y"].data.tolist() == [2]
    with pytest.raises(GemmserveError) as caught:
        api.infer(f"model@sha256:{summed[::-1]}", {"x": [2]})
    assert caught.value.code == "digest_mismatch"


@pytest.mark.parametrize("form", ["one file", "a bundle"])
def test_opening_a_stored_model_copies_no_weights(tmp_path, monkeypatch, form):
    net = Net(("batch", 1024))
    net.linear(net.Relu(net.linear("x", 1024, 1024)), 1024, 1024)
    onnx.save(net.model(), path := tmp_path / "m.onnx", save_as_external_data=True)
    if form == "a bundle":
        monkeypatch.setattr(bundles, "LARGEST_FILE", 1 << 20)
    x, options = net.normal(1, 1024), {"store": tmp_path / "store", "devices": "cpu", "threads": 1}
    with Engine(**options) as engine:
        expected = run(engine, path, x)
    with Engine(**options) as engine:
        tracemalloc.start()  # it sees NumPy's memory, but not the kernels' packed weights
        try:
            engine.validate("infer", model="model", inputs={"x": x})
            opening = tracemalloc.get_traced_memory()[1]
            assert_array_equal(engine.infer("model", {"x": x})["y"].data, expected)
            gc.collect()
            kept = tracemalloc.get_traced_memory()[0]
        finally:
            tracemalloc.stop()
    assert max(opening, kept) < 1 << 20  # of 8 MiB
