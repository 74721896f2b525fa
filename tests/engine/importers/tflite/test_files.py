"""What users see of a file: its names, its quantization, its state and its batches."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from gemmserve import Tensor, TensorInfo
from gemmserve.engine.graph.graph import TensorSpec, held
from gemmserve.engine.importers import bundles, manual
from gemmserve.engine.importers.formats import read_graph
from gemmserve.engine.importers.saved import graph_members
from gemmserve.engine.importers.tflite.operators import SECTIONS
from gemmserve.engine.store.record import ALONE
from tests.engine.expected import refused
from tests.engine.importers.tflite import cases
from tests.engine.importers.tflite.files import File

PAGE = Path(__file__).resolve().parents[4] / "docs" / "tflite.md"
INT8, INT16 = np.dtype("int8"), np.dtype("int16")


def classifier(seed=0):
    """Of any number of 8 × 8 images, into 5 classes."""
    f = File(seed)
    x = f.input((1, 8, 8, 3), "int8", scale=0.5, zero=-128, signature=(-1, 8, 8, 3), name="image")
    weights, bias, levels = cases.product(f, x, (16, 3, 3, 3), 0, 9000)
    window = {"StrideH": 1, "StrideW": 1}
    features = f.add("CONV_2D", [x, weights, bias], levels | {"name": "features"}, **window)
    pooled = f.add("MEAN", [f.add("ADD", [features, features]), f.constant([1, 2])])
    weights, bias, levels = cases.product(f, pooled, (5, 16), 0, 9000)
    f.tensors[weights]["scale"], f.tensors[bias]["scale"], levels["scale"] = 1e-4, 4e-4, 0.05
    logits = f.add("FULLY_CONNECTED", [pooled, weights, bias], levels)
    scores = {"dtype": "int8", "scale": 1 / 256, "zero": -128, "name": "scores"}
    f.outputs = [f.add("SOFTMAX", [logits], scores, Beta=1.0)]
    return f


def stream(any_batch=False):
    """An LSTM with its batch first."""
    f = File(next(seed for seed in range(99) if not _is_time_major(seed)))
    cases.lstm(f, "UNIDIRECTIONAL_SEQUENCE_LSTM", "int8")
    f.signature = {0: "signal", f.outputs[0]: "denoised"}
    if any_batch:
        f.tensors[0]["signature"] = (-1, -1, 5)
    return f


def _is_time_major(seed):
    cases.lstm(f := File(seed), "UNIDIRECTIONAL_SEQUENCE_LSTM", "int8")
    return f.operators[0][4]["TimeMajor"]


def test_inputs_and_outputs_state_their_quantization(api):
    api.models.put("lite", data := (f := classifier()).save())
    info, [x] = api.models.describe("lite"), f.feed.values()
    assert info.inputs == {"image": TensorSpec(INT8, (-1, 8, 8, 3), 0.5, -128)}
    assert info.outputs == {"scores": TensorSpec(INT8, (-1, 5), 1 / 256, -128)}
    assert api.models.get("lite") == data
    scores = api.infer("lite", {"image": x})["scores"]
    assert scores.dequantize().sum() == pytest.approx(1, abs=0.02)
    assert np.array_equal(
        api.infer("lite", {"image": Tensor(x, 0.5, -128)})["scores"].data, scores.data
    )
    with refused("inputs.image.scale", "0.5"):
        api.infer("lite", {"image": Tensor(x, 0.25, -128)})


def test_a_batch_changes_no_byte(engine):
    engine.models.put("lite", (f := classifier()).save())
    assert engine.models.describe("lite").batched
    images = f.values((7, 8, 8, 3), "int8") // np.int8(np.arange(1, 8)[:, None, None, None])
    alone = [engine.infer("lite", {"image": one[None]})["scores"].data[0] for one in images]
    assert len(np.unique(alone, axis=0)) > 3
    for count in (2, 3, 7):
        assert np.array_equal(
            engine.infer("lite", {"image": images[:count]})["scores"].data, alone[:count]
        )


@pytest.mark.parametrize(
    "kind", ["RESIZE_BILINEAR", "TRANSPOSE_CONV", "SOFTMAX", "AVERAGE_POOL_2D"]
)
def test_sizes_that_share_a_program_keep_their_rows_apart(engine, kind):
    cases.CASES[kind](f := File(1), kind, "int8")
    shape = f.tensors[index := f.operators[0][1][2 * (kind == "TRANSPOSE_CONV")]]["shape"]
    f.feed = {index: None}
    f.tensors[index] |= {"signature": (-1, *shape[1:]), "name": "x"}
    engine.models.put("lite", f.save())
    assert engine.models.describe("lite").batched
    x, name = f.values((6, *shape[1:]), "int8"), f"t{f.outputs[0]}"
    alone = [engine.infer("lite", {"x": one[None]})[name].data[0] for one in x]
    for count in (2, 3, 6):
        assert np.array_equal(engine.infer("lite", {"x": x[:count]})[name].data, alone[:count])


def test_a_configured_function_takes_what_infer_does(engine):
    engine.models.put("lite", (f := classifier()).save())
    [x], expected = f.feed.values(), engine.infer("lite", f.inputs())["scores"]
    function = engine.configure("infer", model="lite", inputs={"image": TensorInfo(x.shape, INT8)})
    for given in (x, np.asfortranarray(x), x.tolist()):
        assert np.array_equal(function.run(inputs={"image": given}).data, expected.data)
    with refused("inputs.other"):
        function.run(inputs={"image": x, "other": x})
    with refused("image"):
        function.run(image=x)


def test_weights_after_the_flatbuffer_and_a_stored_graph_give_the_same(engine):
    f = classifier()
    graph = read_graph({ALONE: held(np.frombuffer(f.save(), np.uint8))})
    results = []
    for data in f.save(), f.save(appended=True), b"".join(bundles.pack(graph_members(graph))):
        engine.models.put("lite", data + b"PK metadata" * (data[4:8] == b"TFL3"))
        results.append(engine.infer("lite", f.inputs())["scores"])
    assert len({(one.data.tobytes(), one.info) for one in results}) == 1


def test_names_come_from_the_signature_and_can_all_be_typed(engine):
    f = File()
    x = f.input((3,), "float32", name="serving_default_x:0")
    for name in ("", "same", "same", "a\nb", "x", "tensor_1", "Call:0"):
        x = f.add("NEG", [x], {"dtype": "float32", "name": name})
    f.signature, f.outputs = {0: "x", x: "y"}, [x, 3]
    engine.models.put("lite", f.save())
    info = engine.models.describe("lite")
    assert (list(info.inputs), list(info.outputs)) == (["x"], ["y", "same"])
    signs = {"tensor_1": -1, "tensor_2": 1, "same": -1, "tensor_4": 1, "tensor_5": -1, "Call:0": -1}
    results = engine.infer("lite", {"x": [1, 1, 1]}, outputs=list(signs))
    assert {name: one.data[0] for name, one in results.items()} == signs


@pytest.mark.parametrize("rows", [1, 3, 5])
def test_a_stream_in_pieces_equals_the_whole(api, rows):
    api.models.put("lite", (f := stream(any_batch=True)).save())
    info, signal = api.models.describe("lite"), f.values((rows, 6, 5), "int8")
    assert info.batched and info.inputs["lstm0_cell_in"].optional
    whole, states = api.infer("lite", {"signal": signal}), {}
    for start in (0, 3):
        piece = api.infer("lite", {"signal": signal[:, start : start + 3], **states})
        assert np.array_equal(piece["denoised"].data, whole["denoised"].data[:, start : start + 3])
        states = {f"lstm0_{kind}_in": piece[f"lstm0_{kind}_out"] for kind in ("hidden", "cell")}
    assert np.array_equal(states.pop("lstm0_cell_in").data, whole["lstm0_cell_out"].data)
    with refused("inputs.lstm0_cell_in", "all states or none", "missing_field"):
        api.infer("lite", {"signal": signal, **states})


def test_the_inference_protocol_takes_a_state_as_optional(server):
    server.http.put("/models/lite", content=(f := stream()).save()).raise_for_status()
    inputs = server.http.get("/v2/models/lite/config").json()["input"]
    assert [one.get("optional") for one in inputs] == [None, True, True]
    signal = {"name": "signal", "datatype": "INT8", "shape": [3, 4, 5], "data": f.feed[0].tolist()}
    answer = server.http.post("/v2/models/lite/infer", json={"inputs": [signal]}).json()
    expected = server.client.infer("lite", {"signal": f.feed[0]})
    assert {one["name"]: one["data"] for one in answer["outputs"]} == {
        name: one.data.ravel().tolist() for name, one in expected.items()
    }


def test_a_classifier_takes_images_and_keeps_its_own_softmax(engine, tmp_path):
    (path := tmp_path / "model.tflite").write_bytes((f := classifier()).save())
    pixels = f.values((8, 8, 3), "uint8")
    engine.models.put("lite", path, labels=list("abcde"), rescale=0.5, mean=0, std=1)
    own = engine.infer("lite", {"image": (pixels[None] ^ 128).view(np.int8)})["scores"].dequantize()
    [ranked] = engine.classify("lite", images=[Image.fromarray(pixels)], top_k=5)
    assert {one.label: one.score for one in ranked} == dict(zip("abcde", own[0], strict=True))


def test_the_manual_lists_the_operators():
    assert manual.with_table(PAGE.read_text(), SECTIONS) == PAGE.read_text()
