"""`POST /<operator>` and `POST /<operator>/validate`, for every operator."""

from __future__ import annotations

import inspect
from functools import partial

from fastapi import APIRouter

from gemmserve.engine.errors import invalid
from gemmserve.engine.ops import OPERATORS
from gemmserve.engine.ops.parts.output import StagedOperator
from gemmserve.service.http.exchange import Exchange
from gemmserve.service.http.routes import schemas
from gemmserve.service.pipeline.pipeline import Pipeline
from gemmserve.service.pipeline.tensor_requests import GROWTH, Runnable, TensorRequests
from gemmserve.service.wire import media
from gemmserve.service.wire.reply import Reply

_MULTIPLIERS = schemas.query(multipliers="`true` adds those that were derived, with their shifts.")


class TensorRoutes:
    """Answers a request for an operator or a model, in any of our own encodings."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        self._requests = TensorRequests(pipeline)

    async def run(self, exchange: Exchange, runnable: Runnable) -> Reply:
        call = exchange.counted_as(runnable.operator.name)
        content_type = _content_type(exchange)
        if runnable.model and media.media_type(content_type) in media.IMAGES:
            content_type = ""  # an image is known by how it starts
        exchange.reply_headers.append((b"vary", b"Accept"))
        encoding, wanted = media.formats(content_type, exchange.header(b"accept"))
        self._pipeline.admit()
        body = await exchange.read(self._limit(encoding), GROWTH[encoding])
        return await self._requests.run(call, runnable, body, content_type, wanted)

    async def validate(self, exchange: Exchange, runnable: Runnable) -> Reply:
        call = exchange.counted_as("validate")
        multipliers = exchange.scope["query_string"] == b"multipliers=true"
        content_type = exchange.header(b"content-type") if multipliers else _content_type(exchange)
        encoding, _ = media.formats(content_type, "")
        body = await exchange.read(self._limit(encoding), GROWTH[encoding])
        return await self._requests.validate(call, runnable, body, content_type, multipliers)

    def _limit(self, encoding: str) -> str:
        return self._pipeline.settings.json_limit if encoding == media.JSON else "max_request_size"


def add_routes(router: APIRouter, pipeline: Pipeline) -> None:
    routes = TensorRoutes(pipeline)
    for operator in OPERATORS.values():
        _add_operator(router, routes, Runnable(operator))


def _add_operator(router: APIRouter, routes: TensorRoutes, runnable: Runnable) -> None:
    name, rescales = runnable.operator.name, issubclass(runnable.operator, StagedOperator)
    post = partial(
        router.post,
        tags=["operators"],
        response_model=schemas.Results,
        openapi_extra=schemas.request_body(runnable.operator),
    )

    @post(
        f"/{name}",
        operation_id=name,
        summary=f"Run {name}",
        description=inspect.getdoc(runnable.operator),
        responses=schemas.BINARY_ANSWERS,
    )
    async def run(exchange: Exchange) -> Reply:
        return await routes.run(exchange, runnable)

    @post(
        f"/{name}/validate",
        operation_id=f"validate_{name}",
        summary=f"Validate {name}",
        response_model=schemas.Validated if rescales else schemas.Results,
        openapi_extra=schemas.request_body(runnable.operator) | (_MULTIPLIERS if rescales else {}),
    )
    async def validate(exchange: Exchange) -> Reply:
        """Runs nothing. Answers with the results minus their `data`, which the request may omit."""
        return await routes.validate(exchange, runnable)


def _content_type(exchange: Exchange) -> str:
    """Of a request that has all its fields in its body."""
    if query := exchange.scope["query_string"]:  # to pass over ?transpose_b=true is a wrong answer
        name = query.decode("latin-1").partition("&")[0].partition("=")[0] or "the query"
        raise invalid(name, "is in the URL; send every field in the body", "unknown_field")
    return exchange.header(b"content-type")
