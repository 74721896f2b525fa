"""The snippets of the README and the manual run, and print what their comments say."""

import json
import re
import subprocess
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
import typer
from pydantic import TypeAdapter
from typer.testing import CliRunner

from gemmserve.service.cli import app as command_line
from gemmserve.service.http.errors import STATUS
from gemmserve.service.settings import ServerSettings
from tests.engine.api.test_lstm_converter import FEATURES, float_lstm, state_dict
from tests.engine.importers.networks import Net
from tests.image_models import LABELS, PHOTOS, onnx_classifier, resnet
from tests.service.text_serving import copy_models
from tests.serving import serving

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", *ROOT.glob("docs/*.md")]


def snippets(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


@pytest.mark.parametrize(
    "snippet",
    snippets("README.md", "python") + snippets("docs/python.md", "python"),
    ids=lambda _: "",
)
def test_python_snippets(server, snippet, capsys):
    exec(snippet.replace("localhost:8000", server.url.removeprefix("http://")), {})
    assert capsys.readouterr().out.splitlines() == re.findall(r"print\(.*\)  # (.*)", snippet)


def curl_commands(page, server):
    """Runs them in order, and checks any answer that the next line states."""
    text = "".join(snippets(page, "sh")).replace("\n  ", " ").replace("localhost:8000", server.url)
    commands = re.findall(r"^curl (.*)\n(?:# (\{.*))?", text, re.MULTILINE)
    assert commands
    for arguments, stated in commands:
        command = "curl -sS --noproxy '*' --fail-with-body " + arguments
        assert stated in subprocess.check_output(command, shell=True, text=True)


def with_photos(client, folder):
    """A tiny model stands in for the hub's."""
    PHOTOS[0].save(folder / "cat.jpg")
    PHOTOS[1].save(folder / "dog.png")
    client.models.put("resnet", resnet(folder / "resnet"))


def test_the_page_on_images(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    code, names = "".join(snippets("docs/images.md", "python")), {}
    with serving(tmp_path / "store") as served:
        with_photos(served.client, tmp_path)
        curl_commands("docs/images.md", served)
        exec(code.replace("localhost:8000", served.url.removeprefix("http://")), names)
        names["client"].close()
        assert capsys.readouterr().out.splitlines() == re.findall(r"print\(.*\)  # (.*)", code)

        Path("model.onnx").write_bytes(onnx_classifier(("n", 3, 224, 224)))
        Path("classes.txt").write_text("\n".join(LABELS))
        [push] = re.findall("gemmserve (push mine .*)", "".join(snippets("docs/images.md", "sh")))
        assert CliRunner().invoke(command_line, f"{push} --url {served.url}").exit_code == 0
        assert served.client.classify("mine", images="cat.jpg")[0][0].label in LABELS


def test_curl_snippets(local, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with serving(tmp_path / "store") as served:
        with_photos(served.client, tmp_path)
        copy_models(local, served.client, "embedder")
        for page in "README.md", "docs/deployment.md":
            curl_commands(page, served)


def test_the_page_on_the_api(server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("a.npy", [[1.0, 2.0]])
    np.save("b.npy", [[3.0], [4.0]])
    curl_commands("docs/api.md", server)
    assert np.load("product.npy") == server.client.gemm([[1, 2]], "fc2").data == 11
    forms = re.sub("//.*", "", snippets("docs/api.md", "jsonc")[0]).splitlines()
    server.client.weights.put("fc1", [[1]])
    for form in forms:
        assert server.client.requantize(json.loads(form), output="float32").data.size


def test_the_page_on_the_lstm(server):
    signal = np.random.default_rng(0).normal(size=(400, 2, FEATURES))
    names = {"lstm": SimpleNamespace(state_dict=state_dict), "typical": signal, "signal": signal}
    [code] = snippets("docs/qlstm.md", "python")
    exec(code.replace("localhost:8000", server.url.removeprefix("http://")), names)
    assert np.allclose(names["y"], float_lstm(state_dict(), signal)[320:], atol=0.05)


def test_the_page_on_text_models(local, tmp_path, monkeypatch, capsys):
    """Tiny models stand in for those of the hub."""
    from huggingface_hub import close_session

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("LANGSMITH_TRACING", "false")
    code, names = "".join(snippets("docs/text.md", "python")), {}
    with serving(tmp_path) as served:
        copy_models(local, served.client, "reranker", "sentiment")
        served.client.models.put("all-MiniLM-L6-v2", local.models.get("embedder"))
        curl_commands("docs/text.md", served)
        exec(code.replace("localhost:8000", served.url.removeprefix("http://")), names)
        names["client"].close()
        names["langchain"].client._client.close()
        names["ranker"]._client_wrapper.httpx_client.httpx_client.close()
        close_session()
    assert capsys.readouterr().out.splitlines() == re.findall(r"print\(.*\)  # (.*)", code)


def test_no_page_has_snippets_that_nothing_runs():
    runs = {
        "```python": {
            "README.md",
            "python.md",
            "models.md",
            "qlstm.md",
            "quantizing.md",
            "text.md",
            "triton.md",
        },
        "\ncurl ": {"README.md", "api.md", "models.md", "deployment.md", "text.md"},
    }
    for mark, pages in runs.items():
        pages.add("images.md")
        pages.add("tflite.md")  # which is run beside its importer's tests
        assert {page.name for page in PAGES if mark in page.read_text()} == pages


def test_every_command_that_is_shown_exists_with_its_flags():
    commands = typer.main.get_command(command_line).commands
    text = "".join(page.read_text() for page in PAGES)
    lines = "".join(code for page in PAGES for code in snippets(page, "sh")).splitlines()
    code = "\n".join(lines + re.findall(r"`(gemmserve [^`]*)`", text))
    shown = re.findall(r"^gemmserve (\w+)(.*)", code, re.MULTILINE)
    assert {name for name, _ in shown} == commands.keys()
    for name, rest in shown:
        flags = {flag for parameter in commands[name].params for flag in parameter.opts}
        assert set(re.findall(r"[ [](--?[a-z][\w-]*)", rest)) <= flags, name + rest


def test_every_setting_metric_and_error_is_described(server, monkeypatch):
    monkeypatch.setattr("gemmserve.engine.settings.memory_limit", lambda: 8 << 30)
    defaults = ServerSettings()
    page = (ROOT / "docs/operations.md").read_text()
    for name, field in ServerSettings.model_fields.items():
        flag = f"`--{name.replace('_', '-')}`"
        assert flag in page
        if name.startswith("max_"):
            [stated] = re.findall(rf"^\| {flag} \| (\S+)", page, re.MULTILINE)
            assert TypeAdapter(field.annotation).validate_python(stated) == getattr(defaults, name)
    for metric in re.findall(r"# TYPE (gemmserve_\w+)", server.http.get("/metrics").text):
        assert f"`{metric}`" in page
    for code, status in STATUS.items():
        assert re.search(rf"\| [^|]*{status}.*`{code}`", (ROOT / "docs/api.md").read_text())


def save_model_and_images(side, count):
    net = Net()
    net.inputs.clear()
    x = net.conv(net.input("image", ("batch", 3, side, side)), 3, 8, (3, 3), 8)
    net.linear(net.Flatten(net.GlobalAveragePool(net.Relu(x))), 8, 1000)
    model = onnx.shape_inference.infer_shapes(net.model())
    model.graph.output[0].name = model.graph.node[-1].output[0] = "logits"
    onnx.save(model, "float32.onnx")
    np.save("images.npy", net.normal(count, 3, side, side))


def test_the_page_on_quantizing(server, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    save_model_and_images(32, 100)
    code = "".join(snippets("docs/quantizing.md", "python"))
    exec(code.replace("localhost:8000", server.url.removeprefix("http://")), {})
    assert capsys.readouterr().out.splitlines() == re.findall(r"print\(.*\)  # (.*)", code)
    commands = "".join(snippets("docs/quantizing.md", "sh")).splitlines()
    for command in (line.split()[1:] for line in commands if "microsoft/" not in line):
        status = command_line([*command, "--url", server.url], standalone_mode=False)
        assert not status, command


def test_the_page_on_models(server, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    save_model_and_images(224, 2)
    exec(snippets("docs/quantizing.md", "python")[-1], {})  # which makes int8.onnx
    code, names = "".join(snippets("docs/models.md", "python")), {}
    exec(code.replace("localhost:8000", server.url.removeprefix("http://")), names)
    names["client"].close()
    assert capsys.readouterr().out.splitlines() == re.findall(r"print\(.*\)  # (.*)", code)
    curl_commands("docs/models.md", server)
    assert np.array_equal(np.load("logits.npy")[:1], names["logits"])


def test_the_page_on_triton(local, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    net = Net()
    net.inputs.clear()
    net.linear(net.Flatten(net.GlobalAveragePool(net.input("image", ("n", 3, 224, 224)))), 3, 1000)
    model = onnx.shape_inference.infer_shapes(net.model())
    model.graph.output[0].name = model.graph.node[-1].output[0] = "logits"
    np.save("images.npy", net.normal(2, 3, 224, 224))
    code = "".join(snippets("docs/triton.md", "python"))
    monkeypatch.setenv("no_grpc_proxy", "127.0.0.1")
    with serving(tmp_path / "store", grpc_port=0) as served:
        served.client.models.put("resnet", model.SerializeToString())
        served.client.models.put("all-MiniLM-L6-v2", local.models.get("embedder"))
        exec(code.replace("localhost:50051", served.grpc), {})
    assert capsys.readouterr().out.splitlines() == re.findall(r"print\(.*\)  # (.*)", code)
