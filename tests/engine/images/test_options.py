"""Preprocessing and labels that a model's owner gives for a file."""

import json

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from gemmserve import GemmserveError
from tests.engine.importers.networks import Net
from tests.image_models import CASES, LABELS, PHOTOS, PROCESSORS, onnx_classifier

MEAN, STD = (0.4, 0.5, 0.6), (0.2, 0.3, 0.4)
FLOATS = {"mean": MEAN, "std": STD}


def squashed(size=(16, 16)):
    return np.stack([one.resize(size, Image.Resampling.BILINEAR) for one in PHOTOS])


def only(results):
    [tensor] = results.values()
    return tensor.data


@pytest.mark.parametrize(
    ("shape", "axes"), [(("n", 3, 16, 12), (0, 3, 1, 2)), (("n", 16, 12, 3), (0, 1, 2, 3))]
)
def test_the_layout_and_the_size_come_from_the_model(api, shape, axes):
    api.models.put("file", onnx_classifier(shape), labels=LABELS, **FLOATS)
    pixels = squashed((12, 16))
    x = np.float32((pixels / 255 - MEAN) / STD).transpose(axes)
    logits = only(api.infer("file", images=PHOTOS))
    assert_allclose(logits, only(api.infer("file", {"x": x})), atol=1e-5)
    assert_array_equal(logits, only(api.infer("file", {"pixels": pixels})))
    assert api.validate("infer", model="file", images=PHOTOS).shape == logits.shape
    best = api.classify("file", images=PHOTOS, top_k=1, raw_scores=True)
    assert best == [[(LABELS[row.argmax()], row.max())] for row in logits]
    assert api.models.describe("file").image.preprocessing.crop == (16, 12)


@pytest.mark.parametrize("batch", ["n", 1, 3])
def test_any_number_of_images_whatever_the_batch_and_one_softmax(engine, batch):
    engine.models.put("logits", onnx_classifier(), labels=LABELS, **FLOATS)
    engine.models.put("scores", onnx_classifier((batch, 3, 16, 16), True), labels=LABELS, **FLOATS)
    assert engine.classify("scores", images=PHOTOS) == engine.classify("logits", images=PHOTOS)


def test_the_score_of_a_single_label_is_a_sigmoid(engine):
    net = Net(("n", 3, 16, 16))
    net.ReduceMean("x", axes=[1, 2, 3], keepdims=0)
    engine.models.put("one", net.model().SerializeToString(), labels=["bright"], mean=0, std=1)
    scores = [best.score for [best] in engine.classify("one", images=PHOTOS)]
    assert_allclose(scores, 1 / (1 + np.exp(-squashed().mean(axis=(1, 2, 3)) / 255)), rtol=1e-5)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_a_model_with_integers_at_both_ends(engine, dtype):
    net, least = Net(("n", 16, 16, 3), dtype), np.iinfo(dtype).min
    reals = net.DequantizeLinear("x", np.float32(2 / 255), dtype(least + 128))
    means = net.ReduceMean(reals, axes=[1, 2], keepdims=0)
    net.Flatten(net.QuantizeLinear(means, np.float32(1 / 256), dtype(least + 100)))
    file = net.model().SerializeToString()
    expected = (squashed() - 128.0).mean(axis=(1, 2)) * 2 / 255
    for options in {"channels": "RGB"}, {"mean": 128 / 255, "std": "1/2"}:
        engine.models.put("bytes", file, **options)
        assert_allclose(engine.embed("bytes", images=PHOTOS), expected, atol=0.51 / 256)


def test_options_as_people_type_them(engine):
    file = onnx_classifier(("n", 3, "h", "w"))
    exact = {"resize": 20, "crop": (16, 12), "mean": MEAN, "std": 0.5, "interpolation": "bicubic"}
    typed = {
        "resize": " 20",
        "crop": "16x12",
        "mean": "[0.4, 0.5, 0.6]",
        "std": np.float32([0.5] * 3),
    }
    typed |= {"interpolation": "BICUBIC ", "rescale": "1/255"}
    assert engine.models.put("a", file, **exact) == engine.models.put("b", file, **typed)


def test_labels_as_people_save_them(engine, tmp_path):
    by_index = dict(reversed(list(enumerate(LABELS))))
    files = {
        "plain.txt": "\n".join(LABELS),
        "windows.txt": "\ufeff" + " \r\n".join(LABELS) + "\r\n\r\n",
        "list.json": json.dumps(LABELS),
        "index.JSON": json.dumps(by_index),
        "config.json": json.dumps({"id2label": by_index, "other": 1}),
    }
    for name, text in files.items():
        (tmp_path / name).write_bytes(text.encode())
        engine.models.put("file", onnx_classifier(), labels=tmp_path / name, **FLOATS)
        assert engine.models.describe("file").image.labels == LABELS


def test_options_change_what_a_preprocessor_or_a_stored_model_says(engine, tmp_path):
    (path := tmp_path / "preprocessor_config.json").write_text(json.dumps(PROCESSORS["resnet"]))
    engine.models.put("file", onnx_classifier(("n", 3, "h", "w")), preprocessor=path, std=1)
    steps = engine.models.describe("file").image.preprocessing
    assert (steps.resize, steps.crop, steps.mean[0], steps.std) == (36, (32, 32), 0.485, (1, 1, 1))
    engine.models.put("file", engine.models.get("file"), labels=LABELS)
    assert engine.models.describe("file").image.preprocessing == steps
    engine.models.put("hub", CASES["resnet"](tmp_path / "resnet"), labels=list("abcdefg"))
    assert len(engine.classify("hub", images=PHOTOS[0])[0][0].label) == 1


def test_other_inputs_go_beside_the_images_and_names_may_clash(api):
    net = Net(("n", 1, 1, 1))
    net.Mul(net.input("pixels", ("n", 3, 16, 16)), "x")
    api.models.put("two", net.model().SerializeToString(), mean=0, std=1, rescale=1)
    twos = np.full((4, 1, 1, 1), 2, np.float32)
    got = only(api.infer("two", {"x": twos}, images=PHOTOS))
    assert_array_equal(got, 2.0 * squashed().transpose(0, 3, 1, 2))
    assert_array_equal(got, only(api.infer("two", {"x": twos, "image.pixels": squashed()})))
    with pytest.raises(GemmserveError, match="use infer"):
        api.embed("two", images=PHOTOS)


@pytest.mark.parametrize(
    ("options", "field", "word"),
    [
        ({"labels": LABELS}, "mean", "--std"),
        ({"mean": 0.5}, "std", "missing"),
        ({"mean": 127.5, "std": 127.5}, "mean", "--rescale 1"),
        ({"mean": 0, "std": 255}, "std", "--rescale 1"),
        ({"labels": set(LABELS), **FLOATS}, "labels", "in order"),
        ({"labels": ["caf\udce9"] * 7, **FLOATS}, "labels", "Unicode"),
        ({"mean": (1, 0), "std": 1}, "mean", "each channel"),
        ({"mean": "nan", "std": 1}, "mean", "finite"),
        ({"mean": 0, "std": 0}, "std", "greater"),
        ({"labels": LABELS[1:], **FLOATS}, "labels", "7 classes"),
        ({"labels": "absent.txt", **FLOATS}, "labels", "absent.txt"),
        ({"labels": range(7), **FLOATS}, "labels", "string"),
        ({"resize": 8, **FLOATS}, "resize", "16x16"),
        ({"resize": "big", **FLOATS}, "resize", "HEIGHTxWIDTH"),
        ({"resize": 10**6, **FLOATS}, "resize", "4096"),
        ({"crop": 12, **FLOATS}, "model", "--crop"),
        ({"interpolation": "best", **FLOATS}, "interpolation", "bicubic"),
        ({"means": 0}, "means", "did you mean mean"),
    ],
)
def test_options_that_cannot_be_right_are_refused(engine, options, field, word):
    with pytest.raises(GemmserveError, match=word) as caught:
        engine.models.put("refused", onnx_classifier(), **options)
    assert caught.value.field == field
