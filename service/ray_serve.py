"""The same application as replicas of Ray Serve: `serve run gemmserve.service.ray_serve:app`.

It needs the extra `ray`. Each replica reads its settings from the GEMMSERVE_ variables.
"""

from __future__ import annotations

import math
import time

import ray
from ray import serve
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from gemmserve.engine.errors import GemmserveError
from gemmserve.service.app import create_app
from gemmserve.service.settings import read_settings


def _start_replica() -> ASGIApp:
    settings = read_settings()
    if "store" not in settings.model_fields_set:  # the default is a folder of each machine's own
        raise GemmserveError("set GEMMSERVE_STORE to a bucket or a folder that all replicas share")
    # Ray counts a replica's cores but does not confine it to them.
    cores = math.ceil(ray.get_runtime_context().get_assigned_resources().get("CPU", 1))
    service = create_app(settings.model_copy(update={"threads": settings.threads or cores}))
    while service.pipeline.why_unready():  # Ray sends requests as soon as this returns
        time.sleep(0.1)

    async def replica(scope: Scope, receive: Receive, send: Send) -> None:
        async def send_copy(message: Message) -> None:
            if "body" in message:  # a view of a result cannot be pickled for Ray's proxy
                message["body"] = bytes(message["body"])
            await send(message)

        await service(scope, receive, send_copy)

    return replica


# Ray's default of five requests at once would leave nothing to batch.
@serve.deployment(num_replicas=2, max_ongoing_requests=64)
@serve.ingress(_start_replica)
class Gemmserve:
    pass


app = Gemmserve.bind()  # type: ignore[attr-defined]
