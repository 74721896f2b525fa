"""Tiny text models, as folders and on a server."""

import pytest

from gemmserve import Engine
from tests.serving import serving
from tests.text_models import text_model

PROMPTS = {"query": "query: ", "passage": "passage: "}
TEXTS = ["a cat on a mat", "the dog ran", "", "what is a good film? " * 9, "a"]
LONG = "a cat " * 100  # 202 tokens, where the models take 128


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("text-models")
    return {
        "embedder": text_model(root / "embedder", normalize=False, prompts=PROMPTS),
        "reranker": text_model(root / "reranker", labels=["relevant"]),
        "sentiment": text_model(root / "sentiment", "distilbert", labels=["NEGATIVE", "POSITIVE"]),
    }


@pytest.fixture(scope="session")
def local(folders):
    """An engine with those models. What it gives is the right answer for every route."""
    with Engine(devices="cpu", threads=1) as engine:
        for name, folder in folders.items():
            engine.models.put(name, folder, precision="int8")
        yield engine


@pytest.fixture(scope="session")
def texts_server(local, tmp_path_factory):
    """It is shared, and has one model for each task. Leave it so."""
    with serving(tmp_path_factory.mktemp("store"), threads=2) as served:
        copy_models(local, served.client)
        yield served


def copy_models(source, target, *names):
    for name in names or source.models.list():
        target.models.put(name, source.models.get(name))
