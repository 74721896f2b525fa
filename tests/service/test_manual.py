"""The snippets of the README and the manual run, and print what their comments say."""

import json
import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from pydantic import TypeAdapter

from gemmserve.service.http.errors import STATUS
from gemmserve.service.settings import ServerSettings
from tests.engine.api.test_lstm_converter import FEATURES, float_lstm, state_dict
from tests.engine.importers.networks import Net
from tests.engine.importers.tflite.test_files import classifier, stream
from tests.image_models import LABELS, PHOTOS, onnx_classifier, photo, resnet
from tests.service.manual import COMMANDS, ROOT, shell_commands, snippets
from tests.sharing import scaling_model

PAGES = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
HUB_IDS = {
    "embedder": "sentence-transformers/all-MiniLM-L6-v2",
    "reranker": "cross-encoder/ms-marco-MiniLM-L6-v2",
    "sentiment": "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
}
# These need a build, minutes of timing, a container engine, a cluster or NVIDIA's own client.
NOT_RUN = {"make", "source", "export", "for", "printf", "pip", "pipx", "python", "python3"}
NOT_RUN |= {"docker", "kubectl", "ray", "serve", "perf_analyzer"}


@pytest.fixture
def stand_ins(reader, folders):
    """Tiny models under the names of the hub's, and two photos."""
    for kind, hub_id in HUB_IDS.items():
        Path(hub_id).parent.mkdir()
        Path(hub_id).symlink_to(folders[kind])
    Path("microsoft").mkdir()
    resnet(Path("microsoft/resnet-50"))
    PHOTOS[0].save("cat.jpg")
    PHOTOS[1].save("dog.png")


def save_model_and_images(side, count):
    net = Net()
    net.inputs.clear()
    x = net.conv(net.input("image", ("batch", 3, side, side)), 3, 8, (3, 3), 8)
    net.linear(net.Flatten(net.GlobalAveragePool(net.Relu(x))), 8, 1000)
    model = onnx.shape_inference.infer_shapes(net.model())
    model.graph.output[0].name = model.graph.node[-1].output[0] = "logits"
    onnx.save(model, "float32.onnx")
    np.save("images.npy", net.normal(count, 3, side, side))


def test_the_readme(reader, stand_ins):
    Path("model.tflite").write_bytes((file := classifier()).save())
    np.save("images.npy", file.values((2, 8, 8, 3), "int8"))
    reader.run_shell("README.md")
    reader.run_python("README.md")
    assert np.load("scores.npy").shape == (2, 5)


def test_the_page_on_text_models(reader, stand_ins, monkeypatch):
    from huggingface_hub import close_session

    monkeypatch.setenv("LANGSMITH_TRACING", "false")
    Path("lines.txt").write_text("a cat on a mat\n")
    Path("papers.jsonl").write_text('{"abstract": "a cat on a mat"}\n')
    reader.run_shell("docs/text.md")
    names = reader.run_python("docs/text.md")
    names["langchain"].client._client.close()
    names["ranker"]._client_wrapper.httpx_client.httpx_client.close()
    close_session()
    assert np.array_equal(np.load("vectors.npy"), [names["one"]])


def test_the_page_on_images(reader, stand_ins):
    Path("model.onnx").write_bytes(onnx_classifier(("n", 3, 224, 224)))
    Path("classes.txt").write_text("\n".join(LABELS))
    reader.run_shell("docs/images.md")
    reader.run_python("docs/images.md")
    assert reader.client.classify("mine", images="cat.jpg")[0][0].label in LABELS


def test_the_pages_on_onnx_models(reader):
    save_model_and_images(224, 2)
    exec(snippets("docs/quantizing.md", "python")[-1], {})  # which makes int8.onnx
    reader.run_shell("docs/models.md")
    names = reader.run_python("docs/models.md", "docs/matching.md")
    assert np.array_equal(np.load("logits.npy")[:1], names["logits"])


def test_the_page_on_tflite_files(reader):
    Path("classifier.tflite").write_bytes(classifier().save())
    Path("denoiser.tflite").write_bytes((file := stream()).save())
    np.save("images.npy", file.values((2, 8, 8, 3), "int8"))
    reader.run_shell("docs/tflite.md")
    pytest.importorskip("ai_edge_litert")
    names = reader.run_python("docs/tflite.md", frames=[file.feed[0]] * 3)
    assert np.array_equal(np.load("scores.npy"), names["scores"].data)


def test_the_pages_on_quantizing_and_comparing(reader, stand_ins):
    save_model_and_images(32, 100)
    Path("photos").mkdir()
    for seed in range(20):
        photo(seed).save(f"photos/{seed}.png")
    reader.run_python("docs/quantizing.md", "docs/comparing.md")
    reader.run_shell("docs/quantizing.md")
    reader.run_shell("docs/comparing.md")
    assert reader.client.models.describe("resnet").calibration.calibrated_on


def test_the_page_on_the_lstm(reader):
    signal = np.random.default_rng(0).normal(size=(400, 2, FEATURES))
    lstm = SimpleNamespace(state_dict=state_dict)
    names = reader.run_python("docs/qlstm.md", lstm=lstm, typical=signal, signal=signal)
    assert np.allclose(names["y"], float_lstm(state_dict(), signal)[320:], atol=0.05)


def test_the_page_on_python(reader):
    reader.run_python("docs/python.md")


def test_the_page_on_the_api(reader):
    np.save("a.npy", [[1.0, 2.0]])
    np.save("b.npy", [[3.0], [4.0]])
    reader.run_shell("docs/api.md")
    assert np.load("product.npy") == reader.client.gemm([[1, 2]], "fc2").data == 11
    reader.client.weights.put("fc1", [[1]])
    for form in re.sub("//.*", "", snippets("docs/api.md", "jsonc")[0]).splitlines():
        assert reader.client.requantize(json.loads(form), output="float32").data.size


def test_the_page_on_triton(reader, local, monkeypatch):
    monkeypatch.setenv("no_grpc_proxy", "127.0.0.1")
    save_model_and_images(224, 2)
    reader.client.models.put("resnet", "float32.onnx")
    reader.client.models.put("all-MiniLM-L6-v2", local.models.get("embedder"))
    reader.run_shell("docs/triton.md")
    reader.run_python("docs/triton.md")


def test_the_pages_on_running_a_server(reader, stand_ins):
    for page in "commands", "devices", "operations", "deployment":
        reader.run_shell(f"docs/{page}.md")
    first = reader.client.models.put("resnet", scaling_model(1))
    Path("better.onnx").write_bytes(scaling_model(2))
    reader.run_shell("docs/store.md")
    assert reader.client.models.describe("resnet").digest == first


def test_no_page_has_snippets_that_nothing_runs():
    both = {"README", "text", "images", "models", "quantizing", "comparing", "triton", "tflite"}
    python = {page.stem for page in PAGES if snippets(page, "python")}
    assert python == both | {"matching", "qlstm", "python"}
    shell = set()
    for page in PAGES:
        for command, _ in shell_commands(page):
            program = Path(re.sub(r"^(\w+=\S+ )*", "", command).split()[0]).name
            if program not in NOT_RUN:
                assert command.startswith(("curl ", "gemmserve ")), command
                shell.add(page.stem)
    assert shell == both | {"api", "commands", "devices", "operations", "deployment", "store"}


def test_every_target_and_module_that_is_shown_exists():
    text = "".join(page.read_text() for page in PAGES)
    targets = re.search(r"^\.PHONY: (.*)", (ROOT / "Makefile").read_text(), re.MULTILINE)[1]
    shown = re.findall(r"(?:^|`)make((?: [a-z][a-z0-9-]*)+)(?=`|$| +#| ARGS)", text, re.MULTILINE)
    assert shown and set("".join(shown).split()) <= set(targets.split())
    for module in re.findall(r"python -m ((?:benchmarks|examples|tests)[a-z_.]*[a-z])\b", text):
        path = ROOT / module.replace(".", "/")
        assert path.is_dir() or path.with_suffix(".py").exists(), module


def test_every_command_that_is_shown_exists_with_its_flags():
    text = "".join(page.read_text() for page in PAGES)
    lines = "".join(code for page in PAGES for code in snippets(page, "sh")).splitlines()
    code = "\n".join(lines + re.findall(r"`(gemmserve [^`]*)`", text))
    shown = re.findall(r"(?:^|; do )gemmserve ([a-z]+)(.*)", code, re.MULTILINE)
    assert {name for name, _ in shown} == COMMANDS.keys()
    for name, rest in shown:
        flags = {flag for parameter in COMMANDS[name].params for flag in parameter.opts}
        assert set(re.findall(r"[ [](--?[a-z][\w-]*)", rest)) <= flags | {"--help"}, name + rest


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
