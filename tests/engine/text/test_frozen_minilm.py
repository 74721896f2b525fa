"""A real model's vectors never change. This downloads 90 MB once, and is left out if it cannot."""

import hashlib

import pytest

from gemmserve import Engine, GemmserveError
from gemmserve.engine.importers.download import HubId, download
from tests.kernels.opencl.devices import LEFT_OUT

MINILM = HubId("sentence-transformers/all-MiniLM-L6-v2", "1110a243fdf4706b3f48f1d95db1a4f5529b4d41")
TEXTS = [
    "a cat on a mat",
    "",
    "Zürich 🙂 שלום 42?",
    "The ferry leaves at six, unless the fog is too thick to see the harbour wall. " * 20,
]
DIGESTS = {
    "auto": "c7ce60a74bb584392e87f39c8262dbc6",
    "float32": "0156165ee65c7f1483009c2bfa81438e",
}


@pytest.fixture(scope="module")
def folder():
    try:
        return download(MINILM, check=lambda folder: None)
    except GemmserveError as error:
        pytest.skip(f"{LEFT_OUT}{error}")


@pytest.mark.parametrize("precision", DIGESTS)
def test_minilm_gives_its_committed_vectors(folder, precision):
    with Engine(devices="cpu") as engine:
        engine.models.put("minilm", folder, precision=precision, truncate=True)
        vectors = engine.embed("minilm", TEXTS)
    assert hashlib.sha256(vectors).hexdigest()[:32] == DIGESTS[precision]
