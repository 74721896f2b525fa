"""Health, devices and metrics."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from gemmserve.engine.api.core import Core
from gemmserve.engine.errors import GemmserveError
from gemmserve.service.front import Front
from gemmserve.service.metrics import Metrics
from gemmserve.service.reply import Reply, json_reply


def add_routes(
    app: Front, core: Core, metrics: Metrics, why_unready: Callable[[], str | None]
) -> None:
    @app.probe("/health", tags=["status"], response_model=dict[str, Any])
    def health() -> Reply:
        """A summary: `ok`, `degraded` while a device or the store is down, or `unready`."""
        devices, problem = core.manager.devices, why_unready()
        whole = all(device.up for device in devices) and not core.store.problem
        status = "unready" if problem else "ok" if whole else "degraded"
        summary = {
            "status": status,
            "version": app.version,
            "devices": {device.id: "up" if device.up else "down" for device in devices},
            "store": "down" if core.store.problem else "up",
        }
        return json_reply(summary | ({"problem": problem} if problem else {}))

    @app.probe("/health/live", tags=["status"], response_model=dict[str, str])
    def live() -> Reply:
        """200 for as long as the server answers at all."""
        return json_reply({"status": "ok"})

    @app.probe("/health/ready", tags=["status"], response_model=dict[str, str])
    def ready() -> Reply:
        """200 if it should be sent work, and else 503."""
        if problem := why_unready():
            raise GemmserveError(problem, "not_ready")
        return json_reply({"status": "ok"})

    @app.get("/devices", tags=["status"], response_model=dict[str, Any])
    async def devices() -> Reply:
        """Each device with its state and measured rates, and why there is no GPU if none is."""
        return json_reply(core.describe_devices())

    @app.get("/metrics", tags=["status"], response_class=PlainTextResponse)
    async def prometheus_metrics() -> Reply:
        return Reply([generate_latest(metrics.registry)], CONTENT_TYPE_PLAIN_0_0_4)
