"""`/v2`: the Open Inference Protocol (KServe v2) over HTTP, as Triton's clients speak it."""

from __future__ import annotations

import math
import time
from enum import Enum
from functools import partial
from typing import Any

from fastapi import APIRouter

from gemmserve.engine.api.infer import Infer
from gemmserve.engine.api.model_info import ModelInfo
from gemmserve.engine.compile.plan import Plan
from gemmserve.engine.errors import invalid
from gemmserve.engine.tensors.safetensors import Bytes
from gemmserve.service.http.exchange import Exchange
from gemmserve.service.http.routes import schemas
from gemmserve.service.http.routes.models import Name
from gemmserve.service.http.routes.status import probe, readiness
from gemmserve.service.pipeline.inference_models import SERVER, configuration, metadata
from gemmserve.service.pipeline.inference_requests import InferenceRequests
from gemmserve.service.pipeline.pipeline import Pipeline
from gemmserve.service.pipeline.tensor_requests import text_size
from gemmserve.service.wire import inference_json, json, media
from gemmserve.service.wire.inference_protocol import Request
from gemmserve.service.wire.reply import Reply, json_reply

PROBES = ("/v2/health/live", "/v2/health/ready")
_TAGS: list[str | Enum] = ["Open Inference Protocol"]
_EXAMPLE = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 3], "data": [1, 2, 3]}]}
_BODIES = {
    media.JSON: {"schema": {"type": "object"}, "example": _EXAMPLE},
    media.BINARY: schemas.FILE,
}


def add_routes(router: APIRouter, pipeline: Pipeline) -> None:
    requests = InferenceRequests(pipeline)
    _add_model_routes(router, "/v2/models/{name}", pipeline, requests)
    _add_model_routes(router, "/v2/models/{name}/versions/{version}", pipeline, requests)

    @router.get("/v2", tags=_TAGS, response_model=dict[str, Any])
    async def server_metadata(exchange: Exchange) -> Reply:
        return json_reply(SERVER)

    @probe(router, "/v2/health/live", tags=_TAGS, response_model=dict[str, bool])
    async def server_live(exchange: Exchange) -> Reply:
        return json_reply({"live": True})

    @probe(router, "/v2/health/ready", tags=_TAGS, response_model=dict[str, bool])
    async def server_ready(exchange: Exchange) -> Reply:
        return readiness(pipeline, {"ready": True})

    @router.post("/v2/repository/index", tags=_TAGS, response_model=list[dict[str, str]])
    async def repository_index(exchange: Exchange) -> Reply:
        return json_reply(await requests.models.index(exchange.counted_as("models")))


def _add_model_routes(
    router: APIRouter, path: str, pipeline: Pipeline, requests: InferenceRequests
) -> None:
    options: dict[str, Any] = {
        "tags": _TAGS,
        "response_model": dict[str, Any],
        "include_in_schema": "{version}" not in path,
    }

    async def find(exchange: Exchange, name: str, label: str = "models") -> ModelInfo:
        version = exchange.path_params.get("version", "")
        return await requests.models.find(exchange.counted_as(label), name, version)

    @router.post(
        f"{path}/infer",
        responses={200: {"content": {media.BINARY: schemas.FILE}}},
        openapi_extra={"requestBody": {"required": True, "content": _BODIES}},
        **options,
    )
    async def model_infer(exchange: Exchange, name: Name) -> Reply:
        """Each of these routes also takes `/versions/1` after the model's name."""
        call = exchange.counted_as(Infer.name)
        pipeline.admit()
        body, text = await _read(exchange, pipeline.settings.json_limit)
        model, start = await find(exchange, name, Infer.name), time.perf_counter()
        if text or not body:
            request = await call.convert(partial(inference_json.read_request, body, text), text)
        else:
            request = inference_json.read_raw_request(body, model.inputs, model.batched)
        call.seconds[0] += time.perf_counter() - start
        return await requests.run(call, name, model, request, inference_json.answer, _cost)

    @router.get(path, **options)
    async def model_metadata(exchange: Exchange, name: Name) -> Reply:
        return json_reply(metadata(await find(exchange, name)))

    @router.get(f"{path}/ready", **options)
    async def model_ready(exchange: Exchange, name: Name) -> Reply:
        return json_reply({"name": (await find(exchange, name)).name, "ready": True})

    @router.get(f"{path}/config", **options)
    async def model_config(exchange: Exchange, name: Name) -> Reply:
        return json_reply(configuration(await find(exchange, name)))

    @router.get(f"{path}/stats", **options)
    async def model_statistics(exchange: Exchange, name: Name) -> Reply:
        model = await find(exchange, name)
        return json_reply({"model_stats": [pipeline.statistics.describe(model.name)]})


def _cost(request: Request, plan: Plan) -> tuple[int, int]:
    """Binary outputs are sent from where they lie."""
    is_binary = all(inference_json.is_binary(request, name) for name in plan.results)
    return 0 if is_binary else text_size(plan), 0


async def _read(exchange: Exchange, json_limit: str) -> tuple[Bytes, int]:
    """The body, and the length of the JSON that it starts with.

    Triton's clients send no Content-Type, so only that length tells the format.
    """
    if not (stated := exchange.header(inference_json.HEADER_LENGTH)):
        body = await exchange.read(json_limit, json.GROWTH)
        return body, len(body)
    if stated.isdecimal() and len(stated) < 20 and int(stated) <= (exchange.length or math.inf):
        exchange.check_size(size := int(stated), "max_json_size")
        exchange.call.reserve(size * json.GROWTH)
        if size <= len(body := await exchange.read("max_request_size")):
            return body, size
    complaint = "must be the length of the JSON that the body starts with, or 0 without any"
    raise invalid("Inference-Header-Content-Length", complaint, "unreadable")
