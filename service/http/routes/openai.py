"""OpenAI's protocol: `/v1/embeddings` and `/v1/models`."""

from __future__ import annotations

from base64 import b64encode
from functools import partial
from typing import Annotated, ClassVar, Literal

from fastapi import APIRouter
from pydantic import BaseModel, Field

from gemmserve.engine.api.text_model import TextModel
from gemmserve.engine.tensors.safetensors import Bytes
from gemmserve.engine.text.card import Task
from gemmserve.kernels.buffers import Array
from gemmserve.service.http.exchange import Exchange
from gemmserve.service.http.routes import schemas
from gemmserve.service.http.routes.text import TextRoutes
from gemmserve.service.pipeline.call import Call
from gemmserve.service.pipeline.pipeline import Pipeline
from gemmserve.service.pipeline.text_fields import AnyCase, EmbedFields, Texts, length
from gemmserve.service.pipeline.text_requests import TextRequests
from gemmserve.service.wire import answers, json, media
from gemmserve.service.wire.reply import Reply, json_reply


class EmbeddingRequest(EmbedFields):
    example: ClassVar = {"input": "a cat on a mat"}

    input: Texts
    encoding_format: Annotated[Literal["float", "base64"], AnyCase] = "float"
    user: str | None = Field(None, description="It is passed over.")


class EmbeddingItem(BaseModel):
    object: Literal["embedding"]
    index: int
    embedding: list[float] | str = Field(description="In base64, little-endian float32.")


class Usage(BaseModel):
    prompt_tokens: int
    total_tokens: int


class EmbeddingList(BaseModel):
    object: Literal["list"]
    model: str
    usage: Usage
    data: list[EmbeddingItem]


class ListedModel(BaseModel):
    id: str
    object: Literal["model"]
    created: int = Field(description="Always 0: the store keeps no times.")
    owned_by: str
    digest: str
    task: Task


class ListedModels(BaseModel):
    object: Literal["list"]
    data: list[ListedModel]


class Problem(BaseModel):
    message: str
    type: str
    param: str | None
    code: str


class OpenAiError(BaseModel):
    error: Problem


_ERRORS = {status: one | {"model": OpenAiError} for status, one in schemas.ERRORS.items()}


def add_routes(router: APIRouter, pipeline: Pipeline) -> None:
    post, texts = TextRoutes(router, pipeline, "OpenAI").post, TextRequests(pipeline)
    get = partial(router.get, tags=["OpenAI"], responses=_ERRORS)

    @post(
        "/v1/embeddings", "embed", EmbeddingRequest, response_model=EmbeddingList, responses=_ERRORS
    )
    async def embeddings(call: Call, request: EmbeddingRequest) -> Reply:
        """Embeds a text, or each of a list."""
        model = await texts.find(call, request.model, "embed")
        prepare = partial(request.embed, model, request.input, "input")
        answer = partial(_embeddings, call, request.encoding_format)
        return await texts.run(call, prepare, length(request.input), answer)

    @get("/v1/models", response_model=ListedModels)
    async def list_text_models(exchange: Exchange) -> Reply:
        models = await texts.all(exchange.counted_as("models"))
        return json_reply({"object": "list", "data": [_listed(model) for model in models]})

    @get("/v1/models/{model:path}", response_model=ListedModel)
    async def get_text_model(exchange: Exchange, model: str) -> Reply:
        """By its stored name, or the hub id that it came from."""
        return json_reply(_listed(await texts.look_up(exchange.counted_as("models"), model, None)))


def _embeddings(call: Call, encoding: str, vectors: Array) -> Reply:
    usage = {"prompt_tokens": call.tokens, "total_tokens": call.tokens}
    head = json.dumps({"object": "list", "model": call.model, "usage": usage})
    rows = (
        b'{"object":"embedding","index":%d,"embedding":%b}' % (index, _written(vector, encoding))
        for index, vector in enumerate(vectors)
    )
    pieces: list[Bytes] = [head[:-1], b',"data":[', b",".join(rows), b"]}\n"]
    return Reply(pieces, media.JSON)


def _written(vector: Array, encoding: str) -> bytes:
    if encoding == "base64":
        return b'"%b"' % b64encode(vector.tobytes())
    return b"".join(answers.encode_array(vector))


def _listed(model: TextModel) -> dict[str, object]:
    owner = (model.card.source or "gemmserve").partition("/")[0]
    theirs = {"id": model.name, "object": "model", "created": 0, "owned_by": owner}
    return theirs | {"digest": model.digest, "task": model.card.task}
