"""A text model and an image model from the hub, for trials that replace them under load."""

from __future__ import annotations

import io
from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np
import orjson

from benchmarks.serving.raw_http import http_request
from benchmarks.text.corpus import paragraphs
from gemmserve import Engine

# Three versions of each name, which give different answers.
_VERSIONS: dict[str, list[tuple[str, dict[str, Any]]]] = {
    "text": [
        ("sentence-transformers/all-MiniLM-L6-v2", {"precision": "int8"}),
        ("sentence-transformers/all-MiniLM-L6-v2", {"precision": "float32"}),
        ("intfloat/e5-small-v2", {"precision": "int8"}),
    ],
    "image": [("timm/resnet18.a1_in1k", {"resize": side}) for side in (224, 256, 288)],
}
NAMES = tuple(_VERSIONS)


@cache
def bundle(name: str, version: int) -> bytes:
    source, options = _VERSIONS[name][version]
    with Engine(devices="cpu") as engine:
        engine.models.put(name, source, **options)
        return engine.models.get(name)


def photo(seed: int) -> bytes:
    """A JPEG of smooth colours, in a size of its own."""
    from PIL import Image

    rng, file = np.random.default_rng(seed), io.BytesIO()
    width, height = rng.integers(200, 640, 2).tolist()
    Image.fromarray(rng.integers(0, 256, (9, 9, 3), np.uint8)).resize((width, height)).save(
        file, "JPEG"
    )
    return file.getvalue()


def requests(name: str) -> Iterator[bytes]:
    if name == "image":
        for seed in range(10):
            yield http_request(f"POST /models/{name}/classify", photo(seed), "image/jpeg")
        return
    texts = [text[:80] for text in paragraphs()]
    for first in range(40):
        fields = {"model": name, "input": texts[first : first + 1 + first % 3]}
        yield http_request("POST /v1/embeddings", orjson.dumps(fields))
