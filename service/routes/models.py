"""`/models`: store, list, describe, download, remove and run."""

from __future__ import annotations

import logging
from dataclasses import asdict
from typing import Annotated, Any

from fastapi import FastAPI, Path, Request
from pydantic import BaseModel, Field

from gemmserve.engine.api.core import Core
from gemmserve.engine.api.models import ModelInfo, StepInfo, store_model
from gemmserve.engine.errors import GemmserveError
from gemmserve.engine.graph.infer import Infer
from gemmserve.engine.store.catalog import check_name, check_reference
from gemmserve.engine.tensors.safetensors import Bytes
from gemmserve.service.admission import Lane
from gemmserve.service.compute import Compute, Endpoint
from gemmserve.service.exchange import Exchange
from gemmserve.service.reply import Reply, json_reply
from gemmserve.service.routes import schemas
from gemmserve.service.routes.weights import StoredName
from gemmserve.service.wire import media

Name = Annotated[
    str,
    Path(json_schema_extra=schemas.NAME_SCHEMA, openapi_examples={"resnet": {"value": "resnet"}}),
]

_IMPORT_GROWTH = 3  # a copy of the file, its parsed form, and the tensor being read

log = logging.getLogger("gemmserve")


class ModelTensor(BaseModel):
    dtype: str
    shape: list[int] = Field(description="An axis of any length is -1.")


class StoredModel(BaseModel):
    name: str
    digest: str
    inputs: dict[str, ModelTensor]
    outputs: dict[str, ModelTensor]
    batched: bool = Field(description="Whether concurrent requests can run as one.")
    device: str | None = Field(description="Where one sample would run.")
    steps: list[StepInfo] = Field(description="What runs there. An upload's answer has none.")


class ModelList(BaseModel):
    models: list[StoredName]


class InferResults(BaseModel):
    outputs: schemas.Results


def add_routes(app: FastAPI, core: Core, compute: Compute) -> None:
    models, files = core.models, {media.BINARY: schemas.FILE}

    @app.put(
        "/models/{name}",
        tags=["models"],
        response_model=StoredModel,
        openapi_extra={"requestBody": {"required": True, "content": files}},
    )
    async def put_model(request: Request, name: Name) -> Reply:
        """Stores an ONNX file. One that cannot run is refused, and the name keeps what it had."""
        exchange = Exchange.of(request, "models")
        check_name(name)
        if media.media_type(exchange.header(b"content-type")) == media.MULTIPART:
            message = "a model must be an ONNX file, sent as the whole body: curl -T FILE"
            raise GemmserveError(message, "unsupported_encoding")
        body = await exchange.spool(core.store.incoming, _check_size)
        exchange.reserve_at_most(len(body) * _IMPORT_GROWTH)
        stored = await exchange.offload(Lane.UPLOAD, lambda: store_model(core, name, body))
        log.info("a model was stored", extra={"model": name, "digest": stored.digest})
        return json_reply(_describe(stored))

    @app.get("/models", tags=["models"], response_model=ModelList)
    async def list_models(request: Request) -> Reply:
        names = await Exchange.of(request, "models").offload(Lane.STORE, models.list)
        return json_reply({"models": [{"name": name} for name in names]})

    @app.get(
        "/models/{name}",
        tags=["models"],
        response_model=StoredModel,
        responses={200: {"content": files}},
    )
    async def get_model(request: Request, name: Name) -> Reply:
        """Describes a model, or with `Accept: application/octet-stream` downloads it."""
        exchange = Exchange.of(request, "models")
        wanted = media.negotiate(exchange.header(b"accept"), media.JSON, (media.JSON, *files))
        if wanted == media.JSON:
            described = await exchange.offload(Lane.UPLOAD, lambda: models.describe(name))
            return json_reply(_describe(described))
        resolve = core.catalogs["models"].resolve
        record, _ = await exchange.offload(
            Lane.STORE, lambda: resolve(check_reference(name), "name")
        )
        exchange.reserve_at_most(2 * record.nbytes)
        return Reply([await exchange.offload(Lane.STORE, lambda: models.get(name))], wanted)

    @app.delete("/models/{name}", tags=["models"], response_model=StoredName)
    async def delete_model(request: Request, name: Name) -> Reply:
        await Exchange.of(request, "models").offload(Lane.STORE, lambda: models.delete(name))
        log.info("a model was deleted", extra={"model": name})
        return json_reply({"name": name})

    inference: dict[str, Any] = {
        "tags": ["models"],
        "response_model": InferResults,
        "openapi_extra": schemas.request_body(Infer),
    }

    @app.post("/models/{name}/infer", responses=schemas.BINARY_ANSWERS, **inference)
    async def infer(request: Request, name: Name) -> Reply:
        """Runs a model. `outputs` may name any of its tensors, intermediate ones too."""
        return await compute.run(Exchange.of(request, Infer.name), _endpoint(name))

    @app.post("/models/{name}/infer/validate", **inference)
    async def validate_infer(request: Request, name: Name) -> Reply:
        """Runs nothing. Answers with the results minus their `data`, which the request may omit."""
        return await compute.validate(Exchange.of(request, "validate"), _endpoint(name))


def _check_size(start: Bytes, size: int) -> None:
    if size >= 2**31:
        raise GemmserveError("an ONNX file must be under 2 GiB; quantize the model", "too_large")


def _endpoint(name: str) -> Endpoint:
    return Endpoint(Infer, {"model": name}, group="outputs")


def _describe(info: ModelInfo) -> dict[str, Any]:
    fields = asdict(info)
    for spec in (*fields["inputs"].values(), *fields["outputs"].values()):
        spec["dtype"] = spec["dtype"].name
    return fields
