"""What is stored depends on the source alone, and an upload of it is not trusted."""

import json
from functools import partial

import numpy as np
import pytest
from safetensors.numpy import load, save

from gemmserve import GemmserveError
from gemmserve.engine.importers.hub import fallback
from gemmserve.kernels.cpu import CpuBackend, available_isas
from tests.engine.importers.hub.cases import CASES
from tests.text_models import text_model


@pytest.mark.parametrize("family", ["mpnet", "modernbert"])
def test_no_instruction_set_thread_count_or_path_changes_the_digest(
    engine, tmp_path, monkeypatch, family
):
    digests = {engine.models.put("same", text_model(tmp_path / "first", family))}
    for index, isa in enumerate(available_isas()):
        monkeypatch.setattr(fallback, "CpuBackend", partial(CpuBackend, threads=1 + index, isa=isa))
        digests.add(engine.models.put("same", text_model(tmp_path / isa, family)))
    assert len(digests) == 1
    assert engine.models.put("same", text_model(tmp_path / "other", family, seed=1)) not in digests


@pytest.mark.parametrize("name", ["older token files", "dense", "shards"])
def test_files_saved_on_windows_give_the_same_digest(engine, tmp_path, name):
    put = partial(engine.models.put, "windows", CASES[name].write(tmp_path), precision="float32")
    digest = put()
    for path in [*tmp_path.rglob("*.json"), *tmp_path.rglob("*.txt")]:
        text = path.read_text()
        if path.suffix == ".json":
            text = json.dumps(json.loads(text), indent=2, sort_keys=True)
        path.write_text(text + "\n", encoding="utf-8-sig", newline="\r\n")
    assert put() == digest


@pytest.fixture(scope="module")
def bundle(engine, tmp_path_factory):
    engine.models.put("bundle", text_model(tmp_path_factory.mktemp("model")), precision="int8")
    return engine.models.get("bundle")


def test_a_bundle_can_be_put_again(engine, bundle):
    engine.models.put("copy", bundle)
    assert engine.models.get("copy") == bundle


def in_json(member, *path, value):
    def change(arrays):
        place = root = json.loads(arrays[member].tobytes())
        for key in path[:-1]:
            place = place[key]
        place[path[-1]] = value
        arrays[member] = np.frombuffer(json.dumps(root).encode(), np.uint8)

    return change


card, graph, words = (partial(in_json, f"{name}.json") for name in ("card", "graph", "tokenizer"))
TABLE = "weights/embeddings.word_embeddings.weight"


def last(operation, *inputs, **fields):
    node = {"operation": operation, "fields": fields, "inputs": inputs, "output": "output"}
    return graph("nodes", -1, value=node)


DAMAGES = {
    "no card": lambda arrays: arrays.pop("card.json"),
    "no graph": lambda arrays: arrays.pop("graph.json"),
    "no tokenizer": lambda arrays: arrays.pop("tokenizer.json"),
    "no table": lambda arrays: arrays.pop(TABLE),
    "short table": lambda arrays: arrays.update({TABLE: arrays[TABLE][:9]}),
    "table of integers": lambda arrays: arrays.update({TABLE: np.int32(arrays[TABLE])}),
    "constant for an input": lambda arrays: arrays.update({"weights/lengths": np.int32([99] * 3)}),
    "cut card": lambda arrays: arrays.update({"card.json": arrays["card.json"][:9]}),
    "later card": card("something_new", value=1),
    "other task": card("task", value="classify"),
    "other width": card("dimensions", value=63),
    "longer than its attention": card("max_tokens", value=129),
    "unknown default prompt": card("default_prompt", value="query"),
    "later operation": graph("nodes", 1, "operation", value="convolution"),
    "other ends": graph("nodes", 0, "inputs", value=["skipped"]),
    "ends as indices": last("embedding", TABLE.removeprefix("weights/"), "ends"),
    "softmax across texts": last("softmax", "pool.mean", axis=0),
    "loop": graph("nodes", 0, "inputs", value=["ends"]),
    "unknown output": graph("outputs", value=["nothing"]),
    "no vocabulary": words("model", value={}),
    "stray id": words("model", "vocab", "cat", value=10_000),
    "stray special id": words("post_processor", "cls", value=["[CLS]", 2**31]),
    "no unknown token": words("model", "unk_token", value="none"),
    "bad character map": words("normalizer", value={"type": "Precompiled"}),
    "random": words(
        "model", value={"type": "BPE", "vocab": {"a": 0}, "merges": [], "dropout": 0.5}
    ),
}


@pytest.mark.parametrize("name", DAMAGES)
def test_a_damaged_bundle_is_refused_and_replaces_nothing(engine, bundle, name):
    engine.models.put("bundle", bundle)
    arrays = load(bundle)
    DAMAGES[name](arrays)
    with pytest.raises(GemmserveError) as caught:
        engine.models.put("bundle", save(arrays))
    assert caught.value.field == "model"
    assert engine.models.get("bundle") == bundle
