"""Hub ids, against a mock of the hub on loopback."""

import hashlib
import json
import os
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest

from gemmserve.engine.importers.download import HubId, hub_id_of
from tests.engine.importers.hub import cases
from tests.text_models import write_json

COMMIT = "c0ffee" + "0" * 34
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


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path = urlsplit(self.path).path.removeprefix("/api/models")
        _, owner, name, verb, revision, *file = [*path.split("/"), "", ""]
        folder, file = self.server.root / name, "/".join(filter(None, file))
        if name == "gated":
            self.answer(403, error="GatedRepo")
        elif not folder.is_dir():
            self.answer(404, error="RepoNotFound")
        elif revision not in ("", "main", "v1", COMMIT):
            self.answer(404, error="RevisionNotFound")
        elif verb == "resolve":
            self.server.fetched.add(f"{name}/{file}")
            self.answer(200, (folder / file).read_bytes())
        else:
            paths = [one.relative_to(folder).as_posix() for one in folder.rglob("*.*")]
            sizes = {one: (folder / one).stat().st_size for one in paths}
            tree = [{"type": "file", "path": one, "size": sizes[one], "oid": "0"} for one in paths]
            siblings = [{"rfilename": one} for one in paths]
            info = {"id": f"{owner}/{name}", "sha": COMMIT, "siblings": siblings}
            self.answer(200, json.dumps(tree if verb == "tree" else info).encode())

    do_HEAD = do_GET

    def answer(self, status, body=b"", error=""):
        self.send_response(status)
        self.send_header("Content-Length", len(body))
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("X-Error-Code", error)
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    def log_message(self, *arguments):
        pass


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
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        hub.root, hub.cache = tmp_path_factory.mktemp("hub"), tmp_path_factory.mktemp("cache")
        cases.shard(cases.CASES["dense"].write(hub.root / "tiny"))
        cases.CASES["older token files"].write(hub.root / "old")
        cases.Case(files={"config.json": {"model_type": "qwen3"}}).write(hub.root / "large")
        hub.needed = {one.relative_to(hub.root).as_posix() for one in hub.root.rglob("*.*")}
        hub.fetched = set()
        for name in UNWANTED:
            write_json(hub.root / "tiny" / name, {})
        threading.Thread(target=hub.serve_forever, args=[0.01]).start()
        try:
            names = "tiny", "tiny@v1", f"tiny@{COMMIT}", "old", "large", "gated", "typo", "tiny@v9"
            hub.results = imported(hub.server_port, hub.cache, *(f"us/{one}" for one in names))
        finally:
            hub.shutdown()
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
