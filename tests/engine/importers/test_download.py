"""Hub ids, against a mock of the hub on loopback."""

import json
import os
import socket
import subprocess
import sys

import pytest

from gemmserve.engine.importers.download import HubId, hub_id_of
from tests.engine.importers.hub import cases
from tests.hub import COMMIT, fake_hub
from tests.text_models import write_json

UNWANTED = ["pytorch_model.bin", "onnx/model.onnx", "onnx/config.json", "openvino/model.xml"]
UNWANTED += ["2_Dense/pytorch_model.bin", "model-fp16.safetensors", "modeling.py", "README.md"]
# The library reads its address once, so each run is a process of its own.
IMPORT = """
import json, sys
from gemmserve import GemmserveError
from gemmserve.engine.importers.options import ImportOptions
from gemmserve.engine.importers.sources import model_members
for source in sys.argv[1:]:
    try:
        print(model_members(source, ImportOptions("float32"))["card.json"].tobytes().decode())
    except GemmserveError as error:
        print(json.dumps({"code": error.code, "field": error.field, "message": str(error)}))
"""


def imported(port, cache, *sources):
    """The card or the error of each."""
    env = {key: value for key, value in os.environ.items() if not key.startswith("HF_")}
    env |= {"HF_ENDPOINT": f"http://127.0.0.1:{port}", "HF_HOME": str(cache), "no_proxy": "*"}
    env |= {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_XET": "1"}
    command = [sys.executable, "-c", IMPORT, *sources]
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return dict(zip(sources, map(json.loads, done.stdout.splitlines()), strict=True))


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    with fake_hub(tmp_path_factory.mktemp("hub")) as hub:
        hub.cache = tmp_path_factory.mktemp("cache")
        cases.shard(cases.CASES["dense"].write(hub.root / "tiny"))
        cases.CASES["older token files"].write(hub.root / "old")
        cases.Case(files={"config.json": {"model_type": "qwen3"}}).write(hub.root / "large")
        hub.needed = {one.relative_to(hub.root).as_posix() for one in hub.root.rglob("*.*")}
        for name in UNWANTED:
            write_json(hub.root / "tiny" / name, {})
        names = "tiny", "tiny@v1", f"tiny@{COMMIT}", "old", "large", "gated", "typo", "tiny@v9"
        hub.results = imported(hub.server_port, hub.cache, *(f"us/{one}" for one in names))
    return hub


@pytest.mark.parametrize("source", ["us/tiny", "us/tiny@v1", f"us/tiny@{COMMIT}"])
def test_the_revision_is_the_commit(hub, source):
    assert (hub.results[source]["source"], hub.results[source]["revision"]) == ("us/tiny", COMMIT)


def test_only_what_is_needed_is_fetched(hub):
    refused = {f"large/{name}" for name in ("model.safetensors", "tokenizer.json", cases.TOKENIZER)}
    assert hub.fetched == hub.needed - refused
    assert "qwen3" in hub.results["us/large"]["message"]


@pytest.mark.parametrize(
    ("source", "word"), [("us/gated", "terms"), ("us/typo", "folder"), ("us/tiny@v9", "branch")]
)
def test_a_failure_names_its_cure(hub, source, word):
    error = hub.results[source]
    assert (error["code"], error["field"]) == ("unreadable", "model")
    assert source in error["message"] and word in error["message"]


def test_without_a_network_only_the_cache_serves(hub):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        results = imported(closed.getsockname()[1], hub.cache, "us/tiny", "us/other")
    assert results["us/tiny"] == hub.results["us/tiny"]
    assert "network" in results["us/other"]["message"]


def test_what_counts_as_an_id(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "models/mine").mkdir(parents=True)
    assert hub_id_of(" us/tiny-v1.5@refs/pr/2\n") == HubId("us/tiny-v1.5", "refs/pr/2")
    assert hub_id_of("https://huggingface.co/us/tiny/") == HubId("us/tiny")
    for source in "models/mine", "models/net.onnx", "./us/tiny", "/us/tiny", "a/b/c", "tiny":
        assert hub_id_of(source) is None
