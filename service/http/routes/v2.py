"""`/v2`: the Open Inference Protocol (KServe v2), as Triton's clients speak it.

A name holds one model at a time, so its only version is 1.
"""

from __future__ import annotations

import math
import time
from dataclasses import dataclass, field
from enum import Enum
from functools import partial
from typing import Any

from fastapi import APIRouter

from gemmserve.engine.api.infer import Infer
from gemmserve.engine.api.model_info import ModelInfo
from gemmserve.engine.api.models import read_signature
from gemmserve.engine.errors import GemmserveError, invalid
from gemmserve.engine.graph.graph import TensorSpec
from gemmserve.engine.runtime.job import Job
from gemmserve.engine.tensors.safetensors import Bytes
from gemmserve.service.http.exchange import Exchange
from gemmserve.service.http.routes import schemas
from gemmserve.service.http.routes.models import Name
from gemmserve.service.http.routes.status import probe, readiness
from gemmserve.service.pipeline.call import Call
from gemmserve.service.pipeline.pipeline import Pipeline
from gemmserve.service.pipeline.tensor_requests import text_size
from gemmserve.service.pipeline.threads import Work
from gemmserve.service.wire import inference_protocol as protocol
from gemmserve.service.wire import json, media
from gemmserve.service.wire.reply import Reply, json_reply

VERSION = "1"
PROBES = ("/v2/health/live", "/v2/health/ready")
_TAGS: list[str | Enum] = ["Open Inference Protocol"]
_PLATFORM = "onnx_onnxv1"
_EXTENSIONS = ["binary_tensor_data", "classification", "model_configuration", "statistics"]
_LARGEST_BATCH = 1024  # what /config states; the real bounds are the server's limits
_MODELS_COUNTED = 4096
_STAGES = ("success", "queue", "compute_input", "compute_infer", "compute_output")
_EXAMPLE = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 3], "data": [1, 2, 3]}]}
_BODIES = {
    media.JSON: {"schema": {"type": "object"}, "example": _EXAMPLE},
    media.BINARY: schemas.FILE,
}


@dataclass
class _Statistics:
    """Of one model's successful requests through these routes. perf_analyzer reads them."""

    requests: int = 0
    samples: int = 0
    executions: float = 0.0
    last: float = 0.0
    seconds: list[float] = field(default_factory=lambda: [0.0] * len(_STAGES))

    def add(self, job: Job, total: float) -> None:
        self.requests, self.last = self.requests + 1, time.time()
        self.samples += job.plan.rows
        self.executions += job.executions
        around = total - job.queue - job.run  # decoding, preparing, transfers and encoding
        for index, seconds in enumerate((total, job.queue, around, job.run)):
            self.seconds[index] += seconds

    def describe(self, name: str) -> dict[str, Any]:
        stages = {
            stage: {"count": self.requests, "ns": round(seconds * 1e9)}
            for stage, seconds in zip(_STAGES, self.seconds, strict=True)
        }
        unused = {stage: {"count": 0, "ns": 0} for stage in ("fail", "cache_hit", "cache_miss")}
        return {
            "name": name,
            "version": VERSION,
            "last_inference": round(self.last * 1000),
            "inference_count": self.samples,
            "execution_count": round(self.executions),
            "inference_stats": stages | unused,
            "batch_stats": [],
        }


def add_routes(router: APIRouter, pipeline: Pipeline) -> None:
    statistics: dict[str, _Statistics] = {}
    _add_model_routes(router, "/v2/models/{name}", pipeline, statistics)
    _add_model_routes(router, "/v2/models/{name}/versions/{version}", pipeline, statistics)

    @router.get("/v2", tags=_TAGS, response_model=dict[str, Any])
    async def server_metadata(exchange: Exchange) -> Reply:
        identity = {"name": "gemmserve", "version": schemas.VERSION}
        return json_reply(identity | {"extensions": _EXTENSIONS})

    @probe(router, "/v2/health/live", tags=_TAGS, response_model=dict[str, bool])
    async def server_live(exchange: Exchange) -> Reply:
        return json_reply({"live": True})

    @probe(router, "/v2/health/ready", tags=_TAGS, response_model=dict[str, bool])
    async def server_ready(exchange: Exchange) -> Reply:
        return readiness(pipeline, {"ready": True})

    @router.post("/v2/repository/index", tags=_TAGS, response_model=list[dict[str, str]])
    async def repository_index(exchange: Exchange) -> Reply:
        names = await exchange.counted_as("models").offload(Work.STORE, pipeline.core.models.list)
        return json_reply([{"name": name, "version": VERSION, "state": "READY"} for name in names])


def _add_model_routes(
    router: APIRouter, path: str, pipeline: Pipeline, statistics: dict[str, _Statistics]
) -> None:
    options: dict[str, Any] = {
        "tags": _TAGS,
        "response_model": dict[str, Any],
        "include_in_schema": "{version}" not in path,
    }

    @router.post(
        f"{path}/infer",
        responses={200: {"content": {media.BINARY: schemas.FILE}}},
        openapi_extra={"requestBody": {"required": True, "content": _BODIES}},
        **options,
    )
    async def model_infer(exchange: Exchange, name: Name) -> Reply:
        """Each of these routes also takes `/versions/1` after the model's name."""
        reply, job = await _infer(pipeline, exchange, name)
        if name not in statistics and len(statistics) == _MODELS_COUNTED:
            del statistics[next(iter(statistics))]
        statistics.setdefault(name, _Statistics()).add(job, sum(exchange.call.seconds))
        return reply

    async def signature(exchange: Exchange, name: str) -> ModelInfo:
        call = exchange.counted_as("models")
        _check_version(exchange)
        return await _signature(pipeline, call, name)

    @router.get(path, **options)
    async def model_metadata(exchange: Exchange, name: Name) -> Reply:
        info = await signature(exchange, name)
        identity = {"name": info.name, "versions": [VERSION], "platform": _PLATFORM}
        return json_reply(
            identity | {"inputs": _tensors(info.inputs), "outputs": _tensors(info.outputs)}
        )

    @router.get(f"{path}/ready", **options)
    async def model_ready(exchange: Exchange, name: Name) -> Reply:
        return json_reply({"name": (await signature(exchange, name)).name, "ready": True})

    @router.get(f"{path}/config", **options)
    async def model_config(exchange: Exchange, name: Name) -> Reply:
        return json_reply(_config(await signature(exchange, name)))

    @router.get(f"{path}/stats", **options)
    async def model_statistics(exchange: Exchange, name: Name) -> Reply:
        info = await signature(exchange, name)
        counted = statistics.get(name, _Statistics())
        return json_reply({"model_stats": [counted.describe(info.name)]})


async def _infer(pipeline: Pipeline, exchange: Exchange, name: str) -> tuple[Reply, Job]:
    call = exchange.counted_as(Infer.name)
    _check_version(exchange)
    pipeline.admit()
    body, text = await _read(exchange, pipeline.settings.json_limit)
    asked = protocol.Asked()
    if text or not body:
        read = partial(protocol.read_request, body, text, asked)
    else:
        info = await _signature(pipeline, call, name)
        asked.batched = info.batched
        read = partial(protocol.read_raw_request, body, info.inputs, asked)
    job = await pipeline.decode(
        call, Infer, lambda: read() | {"model": name}, text, binary=len(body) - text
    )
    if any(wishes.get("classification") for wishes in asked.outputs.values()):
        asked.batched = (await _signature(pipeline, call, name)).batched
    text = 0 if all(map(asked.is_binary, job.plan.results)) else text_size(job.plan)
    call.reserve(text)
    results = await pipeline.run(call, job)
    answer = partial(protocol.answer, results, name.partition("@")[0], VERSION, asked)
    return await pipeline.encode(call, answer, text, job.plan.result_bytes), job


async def _read(exchange: Exchange, json_limit: str) -> tuple[Bytes, int]:
    """The body, and the length of the JSON that it starts with.

    Triton's clients send no Content-Type, so only that length tells the format.
    """
    if not (stated := exchange.header(protocol.HEADER_LENGTH)):
        body = await exchange.read(json_limit, json.GROWTH)
        return body, len(body)
    if stated.isdecimal() and len(stated) < 20 and int(stated) <= (exchange.length or math.inf):
        exchange.check_size(size := int(stated), "max_json_size")
        exchange.call.reserve(size * json.GROWTH)
        if size <= len(body := await exchange.read("max_request_size")):
            return body, size
    complaint = "must be the length of the JSON that the body starts with, or 0 without any"
    raise invalid("Inference-Header-Content-Length", complaint, "unreadable")


async def _signature(pipeline: Pipeline, call: Call, name: str) -> ModelInfo:
    return await call.offload(Work.PLAN, lambda: read_signature(pipeline.core.models, name))


def _check_version(exchange: Exchange) -> None:
    if exchange.path_params.get("version", VERSION) != VERSION:
        raise GemmserveError(
            "a model's only version is 1; use that, or none", "not_found", "version"
        )


def _tensors(specs: dict[str, TensorSpec]) -> list[dict[str, Any]]:
    return [
        {"name": name, "datatype": protocol.DATATYPES[spec.dtype], "shape": spec.shape}
        for name, spec in specs.items()
    ]


def _config(info: ModelInfo) -> dict[str, Any]:
    """In Triton's configuration, a model that is batched leaves that axis out of its `dims`."""

    def tensors(specs: dict[str, TensorSpec]) -> list[dict[str, Any]]:
        return [
            {
                "name": each["name"],
                "data_type": f"TYPE_{each['datatype']}",
                "dims": each["shape"][info.batched :],
            }
            for each in _tensors(specs)
        ]

    return {
        "name": info.name,
        "platform": _PLATFORM,
        "backend": "gemmserve",
        "max_batch_size": _LARGEST_BATCH if info.batched else 0,
        "input": [each | {"format": "FORMAT_NONE"} for each in tensors(info.inputs)],
        "output": tensors(info.outputs),
        **({"dynamic_batching": {}} if info.batched else {}),
    }
