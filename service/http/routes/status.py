"""Health, devices and metrics. None of these waits for a queue or a thread."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Any

from fastapi import APIRouter
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from gemmserve.engine.errors import GemmserveError
from gemmserve.service.http.errors import error_reply
from gemmserve.service.http.exchange import Exchange
from gemmserve.service.http.routes import schemas
from gemmserve.service.pipeline.pipeline import Pipeline
from gemmserve.service.wire.reply import Reply, json_reply

Probe = Callable[[Exchange], Awaitable[Reply]]

PROBES = ("/health", "/health/live", "/health/ready")


def probe(router: APIRouter, path: str, **options: Any) -> Callable[[Probe], None]:
    """Like `router.get`, for a route that takes HEAD too."""

    def add(answer: Probe) -> None:
        router.get(path, **options)(answer)
        router.head(path, include_in_schema=False, **options)(answer)

    return add


def readiness(pipeline: Pipeline, when_ready: object) -> Reply:
    """Its 503 is returned and not raised, so that the metrics do not count it as a failure."""
    if problem := pipeline.why_unready():
        return error_reply(GemmserveError(problem, "not_ready"))
    return json_reply(when_ready)


def add_routes(router: APIRouter, pipeline: Pipeline) -> None:
    core = pipeline.core

    @probe(router, "/health", tags=["status"], response_model=dict[str, Any])
    async def health(exchange: Exchange) -> Reply:
        """A summary: `ok`, `degraded` while a device or the store is not up, or `unready`."""
        devices, problem = core.manager.devices, pipeline.why_unready()
        whole = all(device.up for device in devices) and core.store.state == "up"
        status = "unready" if problem else "ok" if whole else "degraded"
        summary = {
            "status": status,
            "version": schemas.VERSION,
            "devices": {device.id: device.state for device in devices},
            "store": core.store.state,
        }
        return json_reply(summary | ({"problem": problem} if problem else {}))

    @probe(router, "/health/live", tags=["status"], response_model=dict[str, str])
    async def live(exchange: Exchange) -> Reply:
        """200 for as long as the server answers at all."""
        return json_reply({"status": "ok"})

    @probe(router, "/health/ready", tags=["status"], response_model=dict[str, str])
    async def ready(exchange: Exchange) -> Reply:
        """200 if it should be sent work, and else 503."""
        return readiness(pipeline, {"status": "ok"})

    @router.get("/devices", tags=["status"], response_model=dict[str, Any])
    async def devices(exchange: Exchange) -> Reply:
        """Each device with its state and measured rates, and why there is no GPU if none is."""
        return json_reply(core.describe_devices())

    @router.get("/metrics", tags=["status"], response_class=PlainTextResponse, response_model=str)
    async def prometheus_metrics(exchange: Exchange) -> Reply:
        return Reply([generate_latest(pipeline.metrics.registry)], CONTENT_TYPE_PLAIN_0_0_4)
