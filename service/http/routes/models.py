"""`/models`: store, list, describe, download, remove and run."""

from __future__ import annotations

import logging
from dataclasses import asdict
from functools import partial
from typing import Annotated, Any

from fastapi import APIRouter, Path
from pydantic import BaseModel, Field

from gemmserve.engine.api.infer import Infer
from gemmserve.engine.api.model_info import ModelInfo, StepInfo
from gemmserve.engine.api.models import store_model
from gemmserve.engine.errors import GemmserveError
from gemmserve.engine.images.card import ImageCard
from gemmserve.engine.importers.bundles import check_file_size
from gemmserve.engine.quantizer.report import CalibrationReport
from gemmserve.engine.store.names import check_name, check_reference
from gemmserve.engine.tensors.safetensors import Bytes
from gemmserve.engine.text.card import TextCard
from gemmserve.service.http import etags, uploads
from gemmserve.service.http.exchange import Exchange
from gemmserve.service.http.routes import schemas
from gemmserve.service.http.routes.operators import TensorRoutes
from gemmserve.service.pipeline.pipeline import Pipeline
from gemmserve.service.pipeline.tensor_requests import Runnable
from gemmserve.service.pipeline.threads import Work
from gemmserve.service.wire import media
from gemmserve.service.wire.reply import Reply, json_reply

Name = Annotated[
    str,
    Path(json_schema_extra=schemas.NAME_SCHEMA, openapi_examples={"resnet": {"value": "resnet"}}),
]

_IMPORT_GROWTH = 3  # a copy of the file, its parsed form, and the tensor being read

log = logging.getLogger("gemmserve")


class ModelTensor(BaseModel):
    dtype: str
    shape: list[int] = Field(description="An axis of any length is -1.")
    scale: float | None = Field(None, description="If a .tflite file states one.")
    zero_point: int = 0
    optional: bool = Field(False, description="A state, which starts at zero if it is left out.")


class StoredModel(BaseModel):
    name: str
    digest: str
    inputs: dict[str, ModelTensor]
    outputs: dict[str, ModelTensor]
    batched: bool = Field(description="Whether concurrent requests can run as one.")
    device: str | None = Field(description="Where one sample would run.")
    steps: list[StepInfo] = Field(description="What runs there. An upload's answer has none.")
    text: TextCard | None = Field(description="Of a text model, which has no inputs or outputs.")
    image: ImageCard | None = Field(description="Of a model that takes images too.")
    calibration: CalibrationReport | None = Field(description="If gemmserve quantized it.")


class ModelList(BaseModel):
    models: list[schemas.StoredName]


class InferResults(BaseModel):
    outputs: schemas.Results


def add_routes(router: APIRouter, pipeline: Pipeline) -> None:
    _add_inference(router, TensorRoutes(pipeline))
    _add_storage(router, pipeline)


def _add_inference(router: APIRouter, routes: TensorRoutes) -> None:
    post = partial(
        router.post,
        tags=["models"],
        response_model=InferResults,
        openapi_extra=schemas.request_body(Infer),
    )

    @post("/models/{name}/infer", responses=schemas.BINARY_ANSWERS)
    async def infer(exchange: Exchange, name: Name) -> Reply:
        """Runs a model. `outputs` may name any of its tensors, intermediate ones too."""
        return await routes.run(exchange, Runnable(Infer, name))

    @post("/models/{name}/infer/validate")
    async def validate_infer(exchange: Exchange, name: Name) -> Reply:
        """Runs nothing. Answers with the results minus their `data`, which the request may omit."""
        return await routes.validate(exchange, Runnable(Infer, name))


def _add_storage(router: APIRouter, pipeline: Pipeline) -> None:
    core, files = pipeline.core, {media.BINARY: schemas.FILE}
    models, catalog = core.models, core.catalogs["models"]

    @router.put(
        "/models/{name}",
        tags=["models"],
        response_model=StoredModel,
        openapi_extra={"requestBody": {"required": True, "content": files}},
    )
    async def put_model(exchange: Exchange, name: Name) -> Reply:
        """Stores an ONNX or .tflite file. If it cannot run, the name keeps what it had."""
        call = exchange.counted_as("models")
        check_name(name)
        stated = media.media_type(exchange.header(b"content-type"))
        if stated == media.MULTIPART:
            message = "a model must be an ONNX or .tflite file, as the whole body: curl -T FILE"
            raise GemmserveError(message, "unsupported_encoding")

        def check(start: Bytes, size: int) -> None:
            if stated != media.SAFETENSORS:  # which is a bundle, and may be of any size
                check_file_size(size)

        check(b"", exchange.length)
        condition = etags.condition_of(exchange)
        async with uploads.receive(exchange, check) as upload:
            call.reserve_at_most(upload.size * _IMPORT_GROWTH)
            stored = await call.offload(
                Work.UPLOAD, lambda: store_model(models, name, upload.read(), condition)
            )
        log.info("a model was stored", extra={"model": name, "digest": stored.digest})
        return etags.tagged(json_reply(_describe(stored)), stored.digest)

    @router.get("/models", tags=["models"], response_model=ModelList)
    async def list_models(exchange: Exchange) -> Reply:
        names = await exchange.counted_as("models").offload(Work.STORE, models.list)
        return json_reply({"models": [{"name": name} for name in names]})

    def describe(name: str) -> Reply:
        return json_reply(_describe(models.describe(name)))

    def download(name: str) -> Reply:
        return Reply([models.get(name)], media.BINARY)

    @router.get(
        "/models/{name}",
        tags=["models"],
        response_model=StoredModel,
        responses={200: {"content": files}},
    )
    async def get_model(exchange: Exchange, name: Name) -> Reply:
        """Describes a model, or with `Accept: application/octet-stream` downloads it."""
        exchange.counted_as("models")
        check_reference(name)
        if exchange.negotiate(media.JSON, (media.JSON, *files)) == media.JSON:
            return await etags.get(exchange, catalog, name, describe, work=Work.UPLOAD)
        exchange.require("store", "a download")
        return await etags.get(exchange, catalog, name, download, copies=2)

    @router.delete("/models/{name}", tags=["models"], response_model=schemas.StoredName)
    async def delete_model(exchange: Exchange, name: Name) -> Reply:
        call = exchange.counted_as("models")
        await call.offload(Work.STORE, partial(catalog.delete, name, etags.condition_of(exchange)))
        log.info("a model was deleted", extra={"model": name})
        return json_reply({"name": name})


def _describe(info: ModelInfo) -> dict[str, Any]:
    fields = asdict(info)
    for spec in (*fields["inputs"].values(), *fields["outputs"].values()):
        spec["dtype"] = spec["dtype"].name
        if not spec["scale"]:
            del spec["scale"], spec["zero_point"]
        if not spec["optional"]:
            del spec["optional"]
    steps = fields.pop("steps")  # they are many, and would bury what follows them
    cards = {"text": info.text, "image": info.image, "calibration": info.calibration}
    return fields | {key: one and one.model_dump() for key, one in cards.items()} | {"steps": steps}
