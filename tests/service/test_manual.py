"""The snippets of the README and the manual run, and print what their comments say."""

import re
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest
from pydantic import TypeAdapter

from gemmserve.engine.graph.signatures import SIGNATURES
from gemmserve.service.reply import STATUS
from gemmserve.service.settings import ServerSettings
from tests.engine.graph.networks import Net

ROOT = Path(__file__).resolve().parents[2]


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


@pytest.mark.parametrize("page", ["README.md", "docs/api.md"])
def test_curl_snippets(server, page):
    text = "".join(snippets(page, "sh")).replace("\n  ", " ")
    commands = re.findall(r"^curl (.*)\n(?:# (\{.*))?", text, re.MULTILINE)
    assert commands
    for arguments, stated in commands:
        command = "curl -sS --noproxy '*' --fail-with-body " + arguments
        command = command.replace("localhost:8000", server.url)
        printed = subprocess.check_output(command, shell=True, text=True)
        assert stated in printed


def test_every_setting_metric_and_error_is_described(server):
    page = (ROOT / "docs/operations.md").read_text()
    for name, field in ServerSettings.model_fields.items():
        flag = f"`--{name.replace('_', '-')}`"
        assert flag in page
        if name.startswith("max_"):
            [stated] = re.findall(rf"^\| {flag} \| (\S+)", page, re.MULTILINE)
            assert TypeAdapter(field.annotation).validate_python(stated) == field.default
    for metric in re.findall(r"# TYPE (gemmserve_\w+)", server.http.get("/metrics").text):
        assert f"`{metric}`" in page
    for code, status in STATUS.items():
        assert re.search(rf"\| [^|]*{status}.*`{code}`", (ROOT / "docs/api.md").read_text())


def test_the_page_on_models(server, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    net = Net()
    net.inputs.clear()
    x = net.conv(net.input("image", ("batch", 3, 224, 224)), 3, 8, (3, 3), 8)
    net.linear(net.Flatten(net.GlobalAveragePool(net.Relu(x))), 8, 1000)
    model = onnx.shape_inference.infer_shapes(net.model())
    model.graph.output[0].name = model.graph.node[-1].output[0] = "logits"
    onnx.save(model, "float32.onnx")
    np.save("images.npy", net.normal(2, 3, 224, 224))

    code, names = "".join(snippets("docs/models.md", "python")), {}
    exec(code.replace("localhost:8000", server.url.removeprefix("http://")), names)
    names["client"].close()
    assert capsys.readouterr().out.splitlines() == re.findall(r"print\(.*\)  # (.*)", code)
    text = (ROOT / "docs/models.md").read_text()
    [command] = re.findall(r"^curl (.*)", text.replace("localhost:8000", server.url), re.MULTILINE)
    subprocess.check_call(f"curl -sS --noproxy '*' --fail {command}", shell=True)
    assert np.array_equal(np.load("logits.npy")[:1], names["logits"])
    assert not [op for op in SIGNATURES if f"`{op}`" not in text]
