"""`serve --model`, `push` of a text model, and `embed`."""

import json
import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from gemmserve import Engine, GemmserveError
from gemmserve.service.cli.text_file import read_texts
from gemmserve.service.pipeline import first_import
from gemmserve.service.settings import read_settings
from tests.service.text_serving import LONG, TEXTS, copy_models
from tests.serving import server_process, serving, wait_until

COMMIT = "abcdef0123" * 4


@pytest.fixture(autouse=True)
def fetched(monkeypatch, folders, tmp_path):
    """Stands in for the hub, and lists what it was asked for."""
    asked, snapshot = [], shutil.copytree(folders["embedder"], tmp_path / COMMIT)
    monkeypatch.setattr(
        "gemmserve.engine.importers.sources.download",
        lambda id, _: asked.append(str(id)) or snapshot,
    )
    monkeypatch.setenv("GEMMSERVE_STORE", str(tmp_path / "store"))
    monkeypatch.setenv("GEMMSERVE_DEVICES", "cpu")
    return asked


def test_serve_imports_each_model_of_its_flags(folders, tmp_path):
    flags = "--model", str(folders["embedder"]), "--model", f"ranker={folders['reranker']}"
    with server_process(tmp_path / "store", *flags) as served:
        assert served.http.post("/v1/embeddings", content='{"input": "a cat"}').is_success
        assert served.client.models.list() == ["embedder", "ranker"]
        wait_until(lambda: served.http.get("/health/ready").is_success)


def test_the_variable_lists_models(monkeypatch):
    monkeypatch.setenv("GEMMSERVE_MODEL", "acme/tiny@v2, big = acme/tiny, ./models/mine/,")
    assert first_import.read_sources(read_settings().model) == {
        "tiny": "acme/tiny@v2",
        "big": "acme/tiny",
        "mine": "./models/mine/",
    }
    assert list(first_import.read_sources(("a.onnx", "b.tflite", "./c.5"))) == ["a", "b", "c.5"]
    with pytest.raises(GemmserveError, match="NAME=SOURCE"):
        first_import.read_sources(("acme/tiny", "other/tiny"))


def test_a_later_start_fetches_nothing_and_replaces_nothing(fetched, folders, tmp_path):
    digests = set()
    for source in "acme/tiny", "tiny=ACME/tiny@main", f"acme/tiny@{COMMIT[:8]}", "tiny":
        with serving(tmp_path / "store", model=source) as served:
            answer = served.http.post("/embed", json={"inputs": "a", "model": "acme/tiny"})
            digests.add(answer.headers["gemmserve-digest"])
            assert (
                served.http.post("/embed", json={"inputs": "a", "model": "a/b"}).status_code == 404
            )
    for source in "other/tiny", f"acme/tiny@{'0' * 40}", f"tiny={folders['embedder']}":
        with (
            pytest.raises(GemmserveError, match=f"holds acme/tiny@{COMMIT}.*push"),
            serving(tmp_path / "store", model=source),
        ):
            pass
    assert (fetched, len(digests)) == (["acme/tiny"], 1)


def test_of_replicas_that_start_together_the_first_wins(folders, tmp_path, monkeypatch):
    def download(*_):
        monkeypatch.setattr(
            "gemmserve.engine.importers.sources.download", lambda *_: tmp_path / COMMIT
        )
        with Engine(store=tmp_path / "store", devices="cpu") as other:
            other.models.put("tiny", "acme/tiny", precision="float32", truncate=True)
        return tmp_path / COMMIT

    monkeypatch.setattr("gemmserve.engine.importers.sources.download", download)
    with serving(tmp_path / "store", model="acme/tiny") as served:
        assert served.client.models.describe("tiny").text.truncate


def test_push(run, fetched, folders, tmp_path):
    with serving(tmp_path / "store") as served:
        url, describe = ("--url", served.url), served.client.models.describe
        digest = run("push", "m", "acme/tiny@v1", "--precision", "float32", "--truncate", *url)
        card = describe("m").text
        assert (digest, fetched) == (f"{describe('m').digest}\n", ["acme/tiny@v1"])
        assert (card.source, card.revision) == ("acme/tiny", COMMIT)
        assert (card.precision, card.truncate) == ("float32", True)
        assert run("push", "m", folders["reranker"], *url) == f"{describe('m').digest}\n"
        assert "auto, int8 or float32" in run("push", "m", "acme/tiny", "--precision", "f16", *url)
        assert "--precision" in run("push", "m", "acme/tiny", "--quantize", "int8", *url)
        assert "no file or folder" in run("push", "m", "w.npy", "--quantize", "int8", *url)
        assert "comes first" in run("push", "acme/tiny", "m", *url)
        np.save("w", [1.0])
        assert "for a model" in run("push", "m", "w.npy", "--truncate", *url)


@pytest.fixture(params=["server", "store"])
def embed(request, run, texts_server, local, tmp_path):
    """Runs the command on a file of these bytes."""
    where = ["--url", texts_server.url]
    if request.param == "store":
        with Engine(store=tmp_path / "store", devices="cpu", threads=1) as engine:
            copy_models(local, engine, "embedder")
        where = []

    def embed(name, content, *flags):
        Path(name).write_bytes(content)
        return run("embed", "embedder", name, "-o", "out.npy", *where, *flags)

    return embed


def test_embed_gives_a_row_for_each_text(embed, local):
    texts = [*TEXTS, *map(str, range(300))]
    printed = embed("in.txt", "\n".join(texts).encode())
    assert printed == f"embedder@{local.models.describe('embedder').digest}\n"
    assert_array_equal(np.load("out.npy"), local.embed(None, texts), strict=True)

    lines = "\n".join(json.dumps({"id": 1, "body": text}) for text in (LONG, "a\nb"))
    flags = "--truncate", "--normalize", "--dimensions=8", "--prompt-name=query", "--field=body"
    embed("in", lines.encode(), *flags)
    options = {"truncate": True, "normalize": True, "dimensions": 8, "prompt_name": "query"}
    assert_array_equal(np.load("out.npy"), local.embed(None, [LONG, "a\nb"], **options))


def test_embed_names_the_line_and_keeps_the_old_file(embed, run):
    Path("out.npy").write_bytes(b"precious")
    good = b'{"text": "a"}\n\n' * 300
    error = embed("in.jsonl", good + json.dumps({"text": LONG}).encode())
    assert "in.jsonl, line 601: its text has 202 tokens" in error and "--truncate" in error
    assert "line 601: its text has half of a" in embed("in.jsonl", good + rb'{"text": "\ud83d"}')
    assert "holds no texts" in embed("in.jsonl", b"\n")
    assert "JSON Lines" in embed("in.CSV", b"id,text\n1,a\n")
    assert "cannot be replaced" in run("embed", "embedder", "out.npy", "-o", "out.npy")
    assert [path.read_bytes() for path in Path().glob("out*")] == [b"precious"]


def test_embed_imports_a_hub_id_once_and_never_stores_a_folder(run, fetched, folders):
    Path("in.txt").write_text("a cat\n")
    vectors = set()
    for model in "acme/tiny", "acme/tiny", "tiny", folders["embedder"]:
        assert "@sha256:" in run("embed", model, "in.txt", "-o", "out.npy")
        vectors.add(Path("out.npy").read_bytes())
    assert (fetched, len(vectors)) == (["acme/tiny"], 1)
    assert run("embed", "typo", "in.txt", "-o", "out.npy").endswith("use one of tiny")


@pytest.mark.parametrize("start", ["", "\ufeff"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_files_as_people_save_them(tmp_path, start, end):
    def read(name, *lines):
        (path := tmp_path / name).write_bytes((start + end.join(lines)).encode())
        return [line[:2] for line in read_texts(path, None)]

    found = read("a.txt", "é\u2028x", "", f"{start}b", "", " ", "")
    assert found == [(1, "é\u2028x"), (2, ""), (3, "b")]
    found = read("a.JSONL", '{"text": "é"}', "", '{"text": "", "n": NaN}')
    assert found == [(1, "é"), (3, "")]


@pytest.mark.parametrize(
    ("second", "cause"),
    [
        (b'{"text": "\xe9"}', "UTF-8"),
        ("a".encode("utf-16-le"), "UTF-8"),
        (b'{"text": "a', "not JSON"),
        (b'["a"]', "not an object"),
        (b'{"body": "a"}', "--field: body"),
        (b'{"text": null}', "must be a string"),
    ],
)
def test_lines_that_cannot_be_read(tmp_path, second, cause):
    (path := tmp_path / "a.jsonl").write_bytes(b'{"text": "a"}\n' + second)
    with pytest.raises(GemmserveError, match=f"line 2: .*{cause}"):
        list(read_texts(path, None))


def test_embed_holds_neither_the_file_nor_its_vectors(run, texts_server, monkeypatch):
    def wide(session, calls):
        return np.zeros((256, 1024), np.float32)

    monkeypatch.setattr("gemmserve.service.client.blocking.Session.send_all", wide)
    Path("in.txt").write_text(f"{'a' * 250}\n" * 256 * 40)
    command = "embed", "embedder", "in.txt", "-o", "out.npy", "--url", texts_server.url
    run(*command)  # which loads its modules
    tracemalloc.start()
    run(*command)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert np.load("out.npy", "r").shape == (256 * 40, 1024) and peak < 4 << 20
