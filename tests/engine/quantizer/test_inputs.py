"""What people calibrate on: untidy folders, files of arrays, and objects in Python."""

import asyncio
import tracemalloc
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from gemmserve import AsyncClient, GemmserveError
from gemmserve.engine.fidelity.samples import Sample, SampleReader
from gemmserve.engine.graph.graph import Graph, TensorSpec
from gemmserve.engine.images.decoding import read_pixels
from gemmserve.engine.quantizer.holdout import hold_out
from tests.engine.importers.networks import Net
from tests.image_models import CASES, encoded, onnx_classifier, photo

PHOTOS = [photo(seed) for seed in range(20)]
IMAGE = {"mean": 0.5, "std": 0.25}
TFLITE = Path(__file__).resolve().parents[4] / "shared/tflite/pretrainedResnet.tflite"


def put(engine, inputs, model=None, **options):
    return engine.models.put("int8", model or onnx_classifier(), calibrate=inputs, **options)


def test_an_untidy_folder_gives_the_digest_of_its_photos(engine, tmp_path, caplog):
    for folder in ("b/deep", "a", ".thumbnails"):
        (tmp_path / folder).mkdir(parents=True)
    for index, image in enumerate(PHOTOS):
        name = (f"b/deep/{index}.PNG", f"a/größe {99 - index}.png", f"no suffix {index}")[index % 3]
        (tmp_path / name).write_bytes(encoded(image))
    strays = {
        "copy.webp": encoded(PHOTOS[0], "WEBP", lossless=True),
        ".thumbnails/small.png": encoded(photo(77)),
        "broken.JPG": encoded(photo(78), "JPEG")[:400],
        "empty.jpeg": b"",
        ".DS_Store": b"\0\0\0\1Bud1",
        "labels.csv": b"a,b",
    }
    for name, data in strays.items():
        (tmp_path / name).write_bytes(data)
    (tmp_path / "a/circle").symlink_to(tmp_path)
    (tmp_path / "gone.png").symlink_to(tmp_path / "nothing")

    digest = put(engine, tmp_path, **IMAGE)
    assert all(name in caplog.text for name in ("broken.JPG", "empty.jpeg", "labels.csv"))
    assert "DS_Store" not in caplog.text
    info = engine.models.describe("int8")
    assert info.calibration.calibrated_on + info.calibration.held_out == len(PHOTOS)
    pixels = np.stack([read_pixels(image, info.image.preprocessing) for image in PHOTOS])
    for same in (PHOTOS, map(encoded, PHOTOS[::-1]), list(map(np.asarray, PHOTOS)), pixels):
        assert put(engine, same, **IMAGE) == digest


def test_a_copy_at_another_size_is_held_out_with_its_original(engine):
    engine.models.put("float32", onnx_classifier(("n", 3, 48, 48)), **IMAGE)
    card = engine.models.describe("float32").image
    graph = Graph({"x": TensorSpec(np.dtype("f"), (-1, 3, 48, 48))})
    copies = [encoded(image.resize((122, 94)), "JPEG", quality=90) for image in PHOTOS]
    with ExitStack() as stack:
        sides = hold_out(SampleReader(graph, card, stack).read([*PHOTOS, *copies]))
    shown, held_out = ({int(one.label.split()[1]) % 20 for one in side} for side in sides)
    assert len(held_out) == 4 and held_out.isdisjoint(shown)


def test_images_that_all_look_alike_are_still_split():
    frames = np.full((10, 1, 16, 16, 3), 100, np.uint8)
    frames[:, 0, 0, 0, 0] += np.arange(10, dtype=np.uint8)
    sides = hold_out(Sample("", lambda frame=frame: {"x": frame}, True) for frame in frames)
    assert list(map(len, sides)) == [8, 2]


def test_a_hub_model_still_classifies_and_embeds(engine, server, tmp_path):
    folder = CASES["resnet"](tmp_path / "resnet")
    engine.models.put("float32", folder)
    digest = engine.models.put("int8", folder, calibrate=PHOTOS, precision="int8")
    ours, exact = (engine.embed(name, images=[photo(50)])[0] for name in ("int8", "float32"))
    assert 0.999 < ours @ exact / np.linalg.norm(ours) / np.linalg.norm(exact) < 1
    [ours], [exact] = (engine.classify(name, images=[photo(50)]) for name in ("int8", "float32"))
    assert ours[0].label == exact[0].label
    assert engine.models.describe("int8").image.precision == "int8"

    async def upload():
        async with AsyncClient(server.url) as client:
            return await client.models.put("int8", folder, calibrate=PHOTOS, precision="int8")

    assert asyncio.run(upload()) == digest


def test_a_transformer_is_told_that_it_needs_none(engine, tmp_path):
    with pytest.raises(GemmserveError, match="needs none"):
        put(engine, PHOTOS, CASES["vit"](tmp_path / "vit"))


@pytest.mark.skipif(not TFLITE.exists(), reason="the shared models are not here")
def test_a_tflite_file_with_its_channels_last(engine):
    put(engine, PHOTOS, TFLITE, mean=0, std=1, rescale=1)
    info = engine.models.describe("int8")
    kept = info.calibration.kept_float
    assert info.calibration.fidelity > 0.98 and info.calibration.int8_layers + len(kept) == 10
    assert kept and all(map(str.isprintable, kept))


@pytest.mark.parametrize("batch", [1, 3])
def test_a_fixed_batch_is_filled(engine, batch):
    model = onnx_classifier((batch, 3, 16, 16))
    put(engine, PHOTOS, model, **IMAGE)
    put(engine, Net().normal(31, 3, 16, 16), model)
    report = engine.models.describe("int8").calibration
    assert report.calibrated_on + report.held_out == 31 // batch


def test_arrays_give_one_digest_in_any_file(engine, tmp_path):
    rows = Net().normal(5, 3, 16, 16)
    np.save(tmp_path / "rows.npy", np.asfortranarray(rows, np.float64))
    np.savez_compressed(tmp_path / "rows.npz", rows[:, None])
    save_file({"any name": rows}, tmp_path / "rows.safetensors")
    (tmp_path / "each").mkdir()
    for index, row in enumerate(rows):
        np.save(tmp_path / f"each/{index}.npy", row)
    sources = (rows, list(rows), {"x": rows}, *tmp_path.iterdir())
    assert len({put(engine, source, min_fidelity=0) for source in sources}) == 1


def test_several_inputs_of_any_type_and_length(engine, tmp_path):
    net = Net(("n", "length", 8))
    ids = net.input("ids", ("n", "length"), np.int64)
    net.MatMul(net.Add("x", net.Gather(net.normal(9, 8), ids)), net.normal(8, 4))
    feeds = [
        {"x": net.normal(2, n, 8), "ids": np.arange(2 * n).reshape(2, n) % 9} for n in (3, 5, 9)
    ]
    put(engine, feeds, net.bytes())
    assert engine.models.describe("int8").calibration.calibrated_on == 5
    with pytest.raises(GemmserveError, match="lacks the model's input 'ids'"):
        put(engine, {"x": feeds[0]["x"]}, net.bytes())
    with pytest.raises(GemmserveError, match="as many"):
        put(engine, feeds[0] | {"ids": feeds[0]["ids"][:1]}, net.bytes())


def test_memory_does_not_grow_with_the_inputs(engine, tmp_path):
    model, peaks = onnx_classifier(("n", 3, 96, 96)), []
    for count in (5, 10, 25):
        np.savez(tmp_path / "rows.npz", Net().normal(count, 3, 96, 96))
        tracemalloc.start()
        put(engine, tmp_path / "rows.npz", model)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < peaks[1] + 5 * 3 * 96 * 96 * 4


@pytest.mark.parametrize(
    ("inputs", "cure"),
    [
        (PHOTOS, "--mean"),
        (np.zeros((9, 16, 16, 3), np.float32), r"is float32 \[-1, 3, 16, 16\]"),
        (np.zeros((9, 3, 16, 16), np.uint8), "is float32"),
        (np.zeros((0, 3, 16, 16), np.float32), "stack"),
        (True, "must be a folder"),
        ([], "at least 5"),
    ],
)
def test_inputs_that_do_not_fit_are_refused(engine, inputs, cure):
    with pytest.raises(GemmserveError, match=cure):
        put(engine, inputs)


@pytest.mark.parametrize("name", ["x.npy", "x.npz", "x.safetensors", "x.txt", "folder"])
@pytest.mark.parametrize("data", [b"", b"\x93NUMPY\1\0\x08\0{'a': 1}"])
def test_a_file_that_cannot_be_read_is_named(engine, tmp_path, name, data):
    path = tmp_path / name
    path.mkdir() if name == "folder" else path.write_bytes(data)
    with pytest.raises(GemmserveError, match=name) as caught:
        put(engine, path)
    assert caught.value.code == "unreadable"
