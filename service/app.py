"""The ASGI application: a pipeline, the routes over it, and the middleware around them."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from gemmserve.engine.api.core import Core
from gemmserve.service.http.guard import Guard
from gemmserve.service.http.middleware import Middleware
from gemmserve.service.http.router import new_router
from gemmserve.service.http.routes import (
    cohere,
    docs,
    history,
    images,
    models,
    openai,
    operators,
    schemas,
    status,
    tei,
    v2,
    weights,
)
from gemmserve.service.pipeline.pipeline import Pipeline
from gemmserve.service.settings import ServerSettings, check_variables


def create_app(settings: ServerSettings, core: Core | None = None) -> Middleware:
    """Starts the devices, so the application is ready when this returns. It closes `core`."""
    check_variables()
    guard = Guard(settings, open_paths=[*status.PROBES, *v2.PROBES, *docs.PATHS])
    pipeline = Pipeline(settings, core)

    @asynccontextmanager
    async def lifespan(_: object) -> AsyncIterator[None]:
        yield
        await asyncio.to_thread(pipeline.close)

    router = new_router(lifespan=lifespan, responses=schemas.ERRORS)
    # Routes are tried in turn, and models are run most often.
    for resource in (models, operators, openai, tei, cohere, history, images, v2, weights, status):
        resource.add_routes(router, pipeline)
    docs.add_routes(router, needs_key=guard.has_keys)
    return Middleware(router, guard, pipeline)
