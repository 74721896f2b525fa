"""`/models/{name}/classify` and `/embed`: from image files to labels or vectors."""

from __future__ import annotations

import re
from functools import partial
from typing import Any, TypeVar

import numpy as np
from fastapi import APIRouter
from pydantic import BaseModel, Field

from gemmserve.engine.errors import invalid
from gemmserve.engine.images.requests import Classify, Embed, ImageTask
from gemmserve.engine.tensors.operands import lower_keys
from gemmserve.engine.tensors.safetensors import Bytes, header_end
from gemmserve.engine.text.requests import Prediction
from gemmserve.kernels.buffers import Array
from gemmserve.service.http.exchange import Exchange
from gemmserve.service.http.routes import schemas
from gemmserve.service.http.routes.models import Name
from gemmserve.service.pipeline.image_requests import run_images
from gemmserve.service.pipeline.pipeline import Pipeline
from gemmserve.service.pipeline.tensor_requests import read_fields
from gemmserve.service.wire import answers, images, json, media, multipart
from gemmserve.service.wire.reply import Reply, json_reply

Task = TypeVar("Task", bound=ImageTask)

_STARTS_AS_JSON = re.compile(rb"(\xef\xbb\xbf)?\s*[{\[]")
_LABEL_BYTES = 512  # of one with its score, as Python objects and as JSON


class Scored(BaseModel):
    label: str
    score: float


class Predictions(BaseModel):
    predictions: list[list[Scored]] = Field(description="For each image, the best first.")


class Embeddings(BaseModel):
    embeddings: list[list[float]] = Field(description="One for each image.")


def add_routes(router: APIRouter, pipeline: Pipeline) -> None:
    models, post = pipeline.core.images, partial(router.post, tags=["images"])

    @post("/models/{name}/classify", response_model=Predictions, openapi_extra=_described(Classify))
    async def classify_images(exchange: Exchange, name: Name) -> Reply:
        """The best labels of each image. The body may be just one image file."""
        call = exchange.counted_as("classify")
        task, files = await _read(pipeline, exchange, Classify)

        def answer(rows: list[list[Prediction]]) -> Reply:
            return json_reply({"predictions": [[one._asdict() for one in row] for row in rows]})

        def size(classes: int) -> int:
            return _LABEL_BYTES * min(classes, task.top_k)

        prepare = partial(models.classify, name, task)
        return await run_images(pipeline, call, prepare, files, size, answer)

    @post("/models/{name}/embed", response_model=Embeddings, openapi_extra=_described(Embed))
    async def embed_images(exchange: Exchange, name: Name) -> Reply:
        """A vector for each image. The body may be just one image file."""
        call = exchange.counted_as("embed")
        task, files = await _read(pipeline, exchange, Embed)

        def answer(rows: list[Array]) -> Reply:
            return Reply(
                [b'{"embeddings":', *answers.encode_array(np.stack(rows)), b"}\n"], media.JSON
            )

        def size(dimensions: int) -> int:
            return answers.JSON_BYTES_PER_ELEMENT * dimensions

        prepare = partial(models.embed, name, task)
        return await run_images(pipeline, call, prepare, files, size, answer)


async def _read(
    pipeline: Pipeline, exchange: Exchange, kind: type[Task]
) -> tuple[Task, list[Bytes]]:
    """Options may be in the URL too, as a body that is just an image has no room for them."""
    call, stated = exchange.call, exchange.header(b"content-type")
    query = exchange.query_params.multi_items()
    in_url = lower_keys({key: multipart.parse_text(text, key) for key, text in query})
    if "images" in in_url:
        raise invalid("images", "is in the URL; send the files in the body", "unknown_field")
    kind.parse(in_url)
    pipeline.admit()
    body = await exchange.read("max_request_size", multipart.GROWTH)
    encoding, text = media.media_type(stated), 0
    if encoding == media.SAFETENSORS:
        text = min(header_end(body), len(body))
    elif encoding != media.MULTIPART:
        if not _STARTS_AS_JSON.match(body):  # whatever it is called: curl calls it a form
            return kind.parse(in_url), images.files_in_body(body)
        stated, text = media.JSON, len(body)
        exchange.check_size(text, pipeline.settings.json_limit)
    call.reserve(text * json.GROWTH)

    def read() -> tuple[Task, list[Bytes]]:
        fields = lower_keys(read_fields(kind, body, stated))
        for key in fields.keys() & in_url.keys():
            raise invalid(key, "is given twice")
        for key in fields.keys() & {"input", "inputs", "text", "texts"}:
            cure = "send photos as images, and texts to /v1/embeddings or /predict"
            raise invalid(key, f"is not a field of this route; {cure}", "unknown_field")
        files = images.files_of(fields.pop("images", []))
        return kind.parse(fields | in_url), files

    return await call.convert(read, len(body) if encoding == media.MULTIPART else text)


def _described(kind: type[ImageTask]) -> dict[str, Any]:
    form = {"type": "object", "properties": {"images": schemas.FILE["schema"]}}
    content = {
        **dict.fromkeys(media.IMAGES, schemas.FILE),
        media.MULTIPART: {"schema": form},
        media.JSON: {"schema": kind.model_json_schema()},
    }
    options = {key: one.description or "" for key, one in kind.model_fields.items()}
    del options["images"]
    return {"requestBody": {"required": True, "content": content}, **schemas.query(**options)}
