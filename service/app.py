"""The ASGI application."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from importlib.metadata import version

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.routing import Match

from gemmserve.engine.api.core import Core
from gemmserve.engine.api.infer import Infer
from gemmserve.engine.errors import GemmserveError, shorten, suggest
from gemmserve.engine.ops import OPERATORS
from gemmserve.service.admission import THREADS, Admission
from gemmserve.service.compute import Compute
from gemmserve.service.front import Front, internal_error, refuse
from gemmserve.service.guard import Guard
from gemmserve.service.metrics import Metrics
from gemmserve.service.preload import Preload, read_names
from gemmserve.service.reply import Reply, error_reply
from gemmserve.service.routes import docs, models, operators, schemas, status, v2, weights
from gemmserve.service.settings import ServerSettings

_DESCRIPTION = """Quantized operators and models, with the same bytes on every device.

Wherever a tensor is expected, send nested lists of floats, the name of stored weights, or an
object with `dtype`, `data`, `scale` and `zero_point`."""


def create_app(settings: ServerSettings, core: Core | None = None) -> Front:
    """Starts the devices, so the application is ready when this returns. It closes `core`."""
    guard = Guard(settings)
    names = read_names(settings.preload)
    engine = core or Core(settings)
    preload = Preload(engine, names)
    admission = Admission(settings)
    metrics = Metrics(engine, admission.budget)

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        # A thread for every seat of every lane, and one to close the engine.
        threads = ThreadPoolExecutor(sum(THREADS.values()) + 1, "offload")
        asyncio.get_running_loop().set_default_executor(threads)
        yield
        await asyncio.to_thread(preload.close)
        await asyncio.to_thread(engine.close)

    app = Front(
        settings,
        guard,
        admission,
        metrics,
        title="gemmserve",
        version=version("gemmserve"),
        description=_DESCRIPTION,
        lifespan=lifespan,
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,  # curl follows no redirect, and would print nothing
        responses=schemas.ERRORS,
        exception_handlers={
            GemmserveError: _refuse,
            MemoryError: _refuse,
            HTTPException: _no_such_route,
            RequestValidationError: _bad_parameter,
            Exception: _internal_error,
        },
    )
    app.state.draining = False

    def why_unready() -> str | None:
        if app.state.draining:
            return "the server is shutting down"
        return engine.why_unready() or preload.problem

    app.state.why_unready = why_unready
    compute = Compute(engine, settings, metrics)
    operators.add_routes(app, compute)
    weights.add_routes(app, engine)
    models.add_routes(app, engine, compute)
    v2.add_routes(app, engine, compute, why_unready)
    status.add_routes(app, engine, metrics, why_unready)
    docs.add_routes(app)
    schemas.complete_document(app, [*OPERATORS.values(), Infer], bool(settings.api_key_file))
    return app


async def _refuse(request: Request, error: Exception) -> Reply:
    return refuse(error)


async def _internal_error(request: Request, error: Exception) -> Reply:
    return internal_error()  # Starlette raises it again, for the front to log


async def _bad_parameter(request: Request, error: RequestValidationError) -> Reply:
    first = error.errors()[0]
    field = shorten(str(first["loc"][-1]))
    return error_reply(GemmserveError(f"{field}: {first['msg']}", field=field))


async def _no_such_route(request: Request, error: HTTPException) -> Reply:
    path = shorten(request.scope["path"], 60)
    if error.status_code == 405:
        # Starlette names the methods of the first route only.
        routes = [r for r in request.app.routes if r.matches(request.scope)[0] != Match.NONE]
        allowed = ", ".join(sorted({method for route in routes for method in route.methods}))
        cure = "upload with PUT, as curl -T does" if "PUT" in allowed else f"use {allowed}"
        message = f"{path} does not take {request.method}; {cure}"
        reply = error_reply(GemmserveError(message, "method_not_allowed"))
        reply.raw_headers.append((b"allow", allowed.encode()))
        return reply
    known = [*request.app.shortcuts, "/weights", "/models", "/devices", "/health", "/docs"]
    if path.endswith("/"):
        cure = "drop the final /"
    elif path.startswith("/v2/"):
        cure = "/docs lists those under /v2, and a model is loaded by PUT /models/NAME"
    else:
        cure = suggest(path, known)
    return error_reply(GemmserveError(f"there is no route {path}; {cure}", "not_found"))
