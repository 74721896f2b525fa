"""The clients' methods for images. The files travel as they are, and the server decodes them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import orjson

from gemmserve.engine.compile.operator import tensor_fields
from gemmserve.engine.errors import invalid
from gemmserve.engine.images.requests import (
    AT_ONCE,
    ImageTask,
    as_file,
    each_image,
    is_one_image,
)
from gemmserve.engine.text.requests import Prediction
from gemmserve.kernels.buffers import UINT8, Array
from gemmserve.service.client.calls import Calls, RemoteCall, model_path
from gemmserve.service.client.parts import counting_from, model_that_answered
from gemmserve.service.wire import media, safetensors

_BYTES_TO_SEND = 16 << 20  # unless one file has more
_SENDS_TENSORS = {"Content-Type": media.SAFETENSORS}


def classify(model: Any, images: Any, **options: object) -> Calls[list[list[Prediction]]]:
    rows = yield from _ask(model, "classify", images, options)
    return [[Prediction(one["label"], one["score"]) for one in row] for row in rows]


def embed(model: Any, images: Any, **options: object) -> Calls[Array]:
    vectors = np.array((yield from _ask(model, "embed", images, options)), np.float32)
    return vectors[0] if is_one_image(images) else vectors


def _ask(model: Any, task: str, images: Any, options: Mapping[str, object]) -> Calls[Any]:
    """The first answer pins the model, so that no other can follow."""
    if not isinstance(model, str):
        raise invalid("model", "must be the name of a stored model")

    def keep_to_model(headers: Mapping[str, str]) -> None:
        nonlocal model
        model = model_that_answered(headers)

    rows: list[Any] = []
    for files in _parts(images):
        # With no images, one is made up, to check the model and to learn its dimensions.
        sent = files or [np.frombuffer(as_file(np.zeros((1, 1), UINT8), "images"), UINT8)]
        body = safetensors.encode_request({**options, "images": sent}, tensor_fields(ImageTask))
        path = f"{model_path(model, 'model')}/{task}"
        call = RemoteCall("POST", path, orjson.loads, body, _SENDS_TENSORS, keep_to_model)
        with counting_from(len(rows), "images", "images"):
            rows += (yield call)["predictions" if task == "classify" else "embeddings"]
    return rows if files else np.empty((0, len(rows[0])))


def _parts(images: Any) -> Iterator[list[Array]]:
    """Files are read only as they are needed. The last part is empty only if it is the first."""
    files: list[Array] = []
    for image, field in each_image(images):
        file = np.frombuffer(as_file(image, field), UINT8)
        if len(files) == AT_ONCE or (files and sum(map(len, [*files, file])) > _BYTES_TO_SEND):
            yield files
            files = []
        files.append(file)
    yield files
