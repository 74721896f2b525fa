"""`/v2`: the Open Inference Protocol (KServe v2), as Triton's clients speak it.

A name holds one model at a time, so its only version is 1.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from fastapi import APIRouter, Request

from gemmserve.engine.api.core import Core
from gemmserve.engine.api.models import ModelInfo, read_signature
from gemmserve.engine.errors import GemmserveError, invalid
from gemmserve.engine.graph.graph import TensorSpec
from gemmserve.engine.graph.infer import Infer
from gemmserve.engine.runtime.job import Job
from gemmserve.service.admission import Lane
from gemmserve.service.compute import Compute
from gemmserve.service.exchange import Exchange
from gemmserve.service.front import Front
from gemmserve.service.reply import Reply, json_reply
from gemmserve.service.routes import schemas
from gemmserve.service.routes.models import Name
from gemmserve.service.wire import inference_protocol as protocol
from gemmserve.service.wire import json, media

VERSION = "1"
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


def add_routes(
    app: Front, core: Core, compute: Compute, why_unready: Callable[[], str | None]
) -> None:
    server = APIRouter(prefix="/v2", tags=["Open Inference Protocol"])

    @server.get("", response_model=dict[str, Any])
    async def server_metadata() -> Reply:
        return json_reply({"name": "gemmserve", "version": app.version, "extensions": _EXTENSIONS})

    @app.probe("/v2/health/live", tags=server.tags, response_model=dict[str, bool])
    def server_live() -> Reply:
        return json_reply({"live": True})

    @app.probe("/v2/health/ready", tags=server.tags, response_model=dict[str, bool])
    def server_ready() -> Reply:
        if problem := why_unready():
            raise GemmserveError(problem, "not_ready")
        return json_reply({"ready": True})

    @server.post("/repository/index", response_model=list[dict[str, str]])
    async def repository_index(request: Request) -> Reply:
        names = await Exchange.of(request, "models").offload(Lane.STORE, core.models.list)
        return json_reply([{"name": name, "version": VERSION, "state": "READY"} for name in names])

    model = _model_routes(core, compute)
    server.include_router(model, prefix="/models/{name}")
    server.include_router(
        model, prefix="/models/{name}/versions/{version}", include_in_schema=False
    )
    app.include_router(server)


def _model_routes(core: Core, compute: Compute) -> APIRouter:
    router = APIRouter()
    statistics: dict[str, _Statistics] = {}

    async def signature(request: Request, name: str) -> ModelInfo:
        exchange = Exchange.of(request, "models")
        _check_version(request)
        return await exchange.offload(Lane.PLAN, lambda: read_signature(core, name))

    @router.get("", response_model=dict[str, Any])
    async def model_metadata(request: Request, name: Name) -> Reply:
        info = await signature(request, name)
        identity = {"name": info.name, "versions": [VERSION], "platform": _PLATFORM}
        return json_reply(
            identity | {"inputs": _tensors(info.inputs), "outputs": _tensors(info.outputs)}
        )

    @router.get("/ready", response_model=dict[str, Any])
    async def model_ready(request: Request, name: Name) -> Reply:
        return json_reply({"name": (await signature(request, name)).name, "ready": True})

    @router.get("/config", response_model=dict[str, Any])
    async def model_config(request: Request, name: Name) -> Reply:
        return json_reply(_config(await signature(request, name)))

    @router.get("/stats", response_model=dict[str, Any])
    async def model_statistics(request: Request, name: Name) -> Reply:
        info = await signature(request, name)
        return json_reply(
            {"model_stats": [statistics.get(name, _Statistics()).describe(info.name)]}
        )

    @router.post(
        "/infer",
        response_model=dict[str, Any],
        responses={200: {"content": {media.BINARY: schemas.FILE}}},
        openapi_extra={"requestBody": {"required": True, "content": _BODIES}},
    )
    async def model_infer(request: Request, name: Name) -> Reply:
        """Each of these routes also takes `/versions/1` after the model's name."""
        exchange = Exchange.of(request, Infer.name)
        _check_version(request)
        reply, job, seconds = await _infer(compute, exchange, name)
        if name not in statistics and len(statistics) == _MODELS_COUNTED:
            del statistics[next(iter(statistics))]
        statistics.setdefault(name, _Statistics()).add(job, seconds)
        return reply

    return router


async def _infer(compute: Compute, exchange: Exchange, name: str) -> tuple[Reply, Job, float]:
    """Triton's clients send no Content-Type, so only the length of the header tells the format."""
    stated = exchange.header(protocol.HEADER_LENGTH)
    body = await compute.read(exchange, media.BINARY if stated else media.JSON)
    start, json_size = time.perf_counter(), len(body)
    if stated:
        if not (
            stated.isdecimal() and len(stated) < 20 and 0 < (json_size := int(stated)) <= len(body)
        ):
            complaint = "must be the length of the JSON that the body starts with"
            raise invalid("Inference-Header-Content-Length", complaint, "unreadable")
        exchange.check_size(json_size, "max_json_size")
        exchange.reserve(json_size * json.GROWTH)
    asked = protocol.Asked()
    # Triton takes NaN, and perf_analyzer counts on it: it sends random bytes as floats.
    fixed = {"model": name, "allow_nan": True}
    job = await compute.decode(
        exchange,
        Infer,
        lambda: protocol.read_request(body, json_size, asked) | fixed,
        max(json_size, len(body) // 16),  # raw bytes cost about that much less than text
        media.JSON,
    )
    wanted = media.BINARY if all(map(asked.is_binary, job.plan.results)) else media.JSON
    model = name.partition("@")[0]
    reply = await compute.execute(
        exchange,
        job,
        start,
        wanted,
        lambda results: protocol.answer(results, model, VERSION, asked),
    )
    return reply, job, time.perf_counter() - start


def _check_version(request: Request) -> None:
    if request.path_params.get("version", VERSION) != VERSION:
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
