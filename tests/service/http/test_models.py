import io
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from gemmserve import Engine, GemmserveError, TensorInfo
from tests.engine.importers.networks import Net, images, quantized_model, run
from tests.serving import serving


def doubler():
    net = Net(("batch", 2))
    net.inputs[0].name = "Input.1"
    net.Relu(net.Add("Input.1", "Input.1"))
    return net.bytes()


def test_the_life_of_a_model(api, engine):
    model, x = quantized_model("resnet"), images()
    digest = api.models.put("life", model)
    assert "life" in api.models.list() and api.models.get("life") == model
    assert digest == engine.models.put("life", model)
    assert (info := api.models.describe("life")) == engine.models.describe("life")
    assert (info.digest, info.batched, info.device) == (digest, True, "cpu")
    assert (info.inputs["x"].shape, info.outputs["y"].shape) == ((-1, 3, 33, 31), (-1, 10))
    assert info.steps[2].node == "QLinearConv '/conv0_quant'" and "conv" in info.steps[2].kernel

    expected = run(engine, model, x)
    assert_array_equal(api.infer(f"life@{digest}", {"x": x})["y"].data, expected)
    assert_array_equal(api.infer("life", {"x": np.asfortranarray(x, float)})["y"].data, expected)
    described = api.validate("infer", model="life", inputs={"x": TensorInfo(x.shape)})
    assert described == TensorInfo((3, 10))

    with pytest.raises(GemmserveError, match="not a whole ONNX file"):
        api.models.put("life", model[:-200])
    assert_array_equal(api.infer("life", {"x": x})["y"].data, expected)
    api.models.put("life", doubler())
    assert_array_equal(api.infer(f"life@{digest}", {"x": x})["y"].data, expected)
    with pytest.raises(GemmserveError, match="now has the digest"):
        api.infer(f"life@sha256:{'0' * 64}", {"x": x})
    api.models.delete("life")
    with pytest.raises(GemmserveError, match="no stored models named life"):
        api.infer("life", {"x": x})


def test_every_encoding(server):
    stored = server.http.put("/models/twice", content=doubler()).json()
    assert stored["inputs"] == {"Input.1": {"dtype": "float32", "shape": [-1, 2]}}
    answer = server.http.post("/models/twice/infer", json={"inputs": {"Input.1": [[-1, 2]]}})
    assert answer.json() == {
        "outputs": {"y": {"dtype": "float32", "shape": [1, 2], "data": [[0, 4]]}}
    }
    assert answer.headers["Gemmserve-Device"] == "cpu"

    np.save(file := io.BytesIO(), np.array([[-1.0, 2]]))
    files = {"inputs.Input.1": ("x.npy", file.getvalue())}
    answer = server.http.post("/models/twice/infer", files=files, data={"outputs": "add0"})
    assert np.load(io.BytesIO(answer.content)).tolist() == [[-2, 4]]


def test_statuses(server):
    def status(net):
        return server.http.put("/models/bad", content=net.bytes()).status_code

    cyclic, unknown, huge = Net(), Net(), Net()
    cyclic.Relu("y"), unknown.Det("x"), huge.Add("x", huge.ConstantOfShape([1 << 20] * 3))
    assert [status(cyclic), status(unknown), status(huge)] == [422, 422, 413]
    for body in (b"", b"{}", doubler()[:40]):
        assert server.http.put("/models/bad", content=body).status_code == 400
    assert server.http.put("/models/bad", files={"model": doubler()}).status_code == 415
    assert server.http.get("/models/bad").status_code == 404
    assert server.http.post("/models/bad/infer", json={"inputs": {"x": [1]}}).status_code == 404


def test_replacement_under_load_gives_one_version_or_the_other_and_persists(engine, tmp_path):
    models, x = [quantized_model("resnet", seed=seed) for seed in (0, 1)], images(8)
    answers = [run(engine, model, x) for model in models]
    done = threading.Event()

    def ask(client, row):
        seen = set()
        while not done.is_set() or 1 not in seen:
            y = client.infer("net", {"x": x[row : row + 1]})["y"].data[0]
            seen.add([answer[row].tolist() for answer in answers].index(y.tolist()))

    with serving(tmp_path, threads=1) as served, ThreadPoolExecutor(len(x)) as threads:
        served.client.models.put("net", models[0])
        askers = [threads.submit(ask, served.client, row) for row in range(len(x))]
        try:
            for turn in range(1, 6):
                served.client.models.put("net", models[turn % 2])
                assert_array_equal(served.client.infer("net", {"x": x})["y"], answers[turn % 2])
        finally:
            served.client.models.put("net", models[1])
            done.set()
        for asker in askers:
            asker.result()
    with Engine(store=tmp_path, devices="cpu") as restarted:
        assert_array_equal(restarted.infer("net", {"x": x})["y"], answers[1])


def test_onnx_is_not_imported_until_a_model_is_used():
    code = "import sys, gemmserve.service.app, gemmserve.service.cli; print('onnx' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
