"""`gemmserve compare`, and `push --calibrate`, whose results it is for."""

import re
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from safetensors.numpy import save_file

from gemmserve.service.cli import main
from tests.engine.importers.networks import Net, float_model, images, quantized_model
from tests.engine.quantizer.test_inputs import TFLITE
from tests.image_models import CASES, photo
from tests.serving import serving

X = images(2)
NAMES = ["conv0", "relu1", "maxpool2", "add6", "y"]


@pytest.fixture(scope="module")
def client(server):
    server.client.models.put("floats", float_model("resnet"))
    server.client.models.put("ints", quantized_model("resnet"))
    return server.client


@pytest.fixture
def compare(server, client, monkeypatch, capsys, tmp_path):
    """Gives the exit status or the complaint, each row's cells by its name, and all the output."""
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", X)

    def compare(model, reference, *more, inputs="x.npy", where=("--url", server.url)):
        arguments = map(str, ["compare", model, reference, inputs, *where, *more])
        monkeypatch.setattr(sys, "argv", ["gemmserve", *arguments])
        with pytest.raises(SystemExit) as stop:
            main()
        text = capsys.readouterr().out
        rows = [re.split(r"  +", line) for line in text.partition("\n\n")[0].splitlines()[1:]]
        return stop.value.code, {name: cells for name, *cells in rows}, text

    return compare


def tensors(client, model="floats", names=NAMES):
    return {name: one.data for name, one in client.infer(model, {"x": X}, outputs=names).items()}


def test_it_finds_the_layer_whose_weights_were_changed(compare, client):
    model = onnx.load_from_string(float_model("resnet"))
    [conv] = [node for node in model.graph.node if node.output[0] == "conv5"]
    [bias] = [one for one in model.graph.initializer if one.name == conv.input[2]]
    changed = numpy_helper.to_array(bias) + np.float32(0.25) * (np.arange(16) == 3)
    bias.CopyFrom(numpy_helper.from_array(changed, bias.name))
    client.models.put("changed", model.SerializeToString())
    status, rows, text = compare("changed", "floats")
    assert status == 1 and "First difference: conv5, from Conv '/conv5': 144 of 2304" in text
    spread = tensors(client, names=["conv5"])["conv5"].std()
    assert rows["conv5"] == ["1×16×9×8", "6.25%", "0.25", f"{100 * 0.25 / 4 / spread:.3g}%"]
    assert rows["relu4"][1:] == ["0", "0", "0"] and len(rows) == len(model.graph.node) + 1
    assert compare("changed", "floats", "--tolerance", 0.2)[0] == 0
    assert compare("floats", "floats")[0] == 0


@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
def test_onnx_runtimes_files_line_up_with_their_original(compare, client, form):
    client.models.put("theirs", quantized_model("resnet", form))
    for pair in ("theirs", "floats"), ("floats", "theirs"):
        status, rows, _ = compare(*pair, "--tolerance", 0.1)
        assert status == 0 and len(rows) >= 14


def test_saved_tensors_in_each_kind_of_file(compare, client):
    saved = tensors(client) | {"other": np.ones(2, np.float32)}
    np.savez_compressed("all.npz", **saved)
    save_file(saved, "all.safetensors")
    Path("all").mkdir()
    for name, array in saved.items():
        np.save(f"all/{name}.npy", array)
    for path in "all.npz", "all.safetensors", "all":
        status, rows, text = compare("floats", path)
        assert (status, list(rows)[:5]) == (0, NAMES) and "lacks 1 of the saved tensors" in text
    np.save("whatever.npy", saved["y"])
    assert compare("floats", "whatever.npy")[0] == 0
    saved["add6"][1, 2, 3, 4] = np.nan
    np.savez("all.npz", **saved)
    status, _, text = compare("floats", "all.npz", "--tolerance", 0.5)
    assert status == 1 and re.search("First difference: add6.*: 1 of 2304 .* inf", text)


def test_names_that_a_file_could_not_hold_and_a_layout_that_shapes_cannot_tell(compare, client):
    net = Net(("n", 3, 8, 8))
    net.Relu(net.conv("x", 3, 8))
    net.nodes[0].output[0] = net.nodes[1].input[0] = "/stem/Conv_output_0"
    client.models.put("square", net.bytes())
    np.save("x.npy", x := net.normal(1, 3, 8, 8))
    conv, y = client.infer("square", {"x": x}, outputs=["/stem/Conv_output_0", "y"]).values()
    saved = {"_stem_Conv_output_0": conv.data.transpose(0, 2, 3, 1), "y:0": y.data[0]}
    np.savez("saved.npz", **saved)
    status, rows, _ = compare("square", "saved.npz")
    assert status == 0 and rows["/stem/Conv_output_0"][-1].endswith("channels last")


def test_other_types_and_layouts_are_noted(compare, client):
    names = ["conv0_quantized", "maxpool2_quantized", "conv3_quantized", "conv5_quantized", "y"]
    found = client.infer("ints", {"x": X}, outputs=names)
    signed, flat, real, moved, half = found.values()
    moved = moved.data.copy()
    moved[0, 0, 0, 0] ^= 1
    saved = [
        (signed.data.astype(np.int16) - 128).astype(np.int8),
        flat.data.transpose(0, 2, 3, 1).ravel(),
        real.dequantize().astype(np.float64),
        moved,
        half.data.astype(np.float16),
    ]
    np.savez("saved.npz", **dict(zip(names, saved, strict=True)))
    status, rows, text = compare("ints", "saved.npz")
    assert [cells[2] for cells in rows.values()] == ["0", "0", "0", "1", "0"] and status == 1
    notes = ["moved by 128", "channels last", "dequantized", "in steps", "as float16"]
    assert all(note in cells[-1] for note, cells in zip(notes, rows.values(), strict=True))
    assert "First difference: conv5_quantized" in text


def test_what_cannot_be_compared_says_why_and_fails(compare, client):
    saved = tensors(client)
    saved["conv0"], saved["relu1"] = saved["conv0"][:, :5], saved["relu1"].astype(np.uint8)
    saved["add6"] = saved["add6"][:1]
    np.savez("saved.npz", **saved)
    status, rows, text = compare("floats", "saved.npz")
    assert status == 1 and "Agreeing: 2 of 5" in text and "Not compared: 3" in text
    for name, cause in ("conv0", "shapes"), ("relu1", "no scale"), ("add6", "stack"):
        assert cause in rows[name][-1]
    np.savez("saved.npz", x=X, a=X)
    assert "no result has the same name" in compare("floats", "saved.npz")[0]
    assert "no tensors in" in compare("floats", "missing.npz")[0]
    assert "no file" in compare("floats", "floats", inputs="missing.npy")[0]
    assert "nobody" in compare("floats", "nobody")[0]


def test_a_server_with_small_limits_is_asked_for_less_at_once(compare, tmp_path):
    with serving(tmp_path / "store", max_output_size=20_000) as served:
        served.client.models.put("floats", float_model("resnet"))
        status, rows, _ = compare("floats", "floats", where=("--url", served.url))
    assert status == 0 and len(rows) == 20
    assert compare("floats", "floats", where=("--store", tmp_path / "store"))[:2] == (0, rows)


def test_from_photos_to_a_comparison(compare, server, monkeypatch, capsys, tmp_path):
    folder = CASES["resnet"](tmp_path / "resnet")
    Path("photos").mkdir()
    for seed in range(10):
        photo(seed).save(f"photos/{seed}.jpg")
    server.client.models.put("original", folder)
    push = ["push", "quantized", folder, "--calibrate", "photos", "--keep-float", "logits"]
    monkeypatch.setattr(sys, "argv", ["gemmserve", *map(str, push), "--url", server.url])
    with pytest.raises(SystemExit) as stop:
        main()
    printed, info = capsys.readouterr(), server.client.models.describe("quantized")
    assert (stop.value.code, printed.out) == (0, f"{info.digest}\n")
    assert str(info.calibration) in printed.err and "few to calibrate" in printed.err
    assert (info.image.precision, info.image.widened) == ("mixed", ("logits",))

    status, rows, text = compare("quantized", "original", inputs="photos")
    assert status == 1 and "on 10 inputs" in text
    assert rows.keys() == compare("original", "original", inputs="photos/0.jpg")[1].keys()
    assert 0 < float(rows["logits"][3].rstrip("%")) < 5


@pytest.mark.skipif(not TFLITE.exists(), reason="the shared models are not here")
def test_real_numbers_are_quantized_for_a_file_with_an_8_bit_input(compare, client):
    client.models.put("lite", TFLITE)
    client.models.put("lite8", TFLITE.with_stem("pretrainedResnet_quant"))
    np.save("x.npy", np.float32([photo(seed, (32, 32)) for seed in range(2)]))
    status, rows, _ = compare("lite8", "lite", "--tolerance", 0.5)
    others = list(rows.values())[1:]
    assert status == 0 and len(others) > 10 and all("dequantized" in row[-1] for row in others)
