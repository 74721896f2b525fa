"""What the routes of the text protocols share: reading a request, and describing it."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from fastapi import APIRouter

from gemmserve.engine.errors import invalid
from gemmserve.service.http.exchange import Exchange
from gemmserve.service.pipeline.call import Call
from gemmserve.service.pipeline.pipeline import Pipeline
from gemmserve.service.pipeline.text_fields import GROWTH, ModelFields
from gemmserve.service.wire import media
from gemmserve.service.wire.reply import Reply

Request = TypeVar("Request", bound=ModelFields)
Handler = Callable[[Call, Request], Awaitable[Reply]]

MODEL_IN_URL = {"name": "model", "in": "query", "schema": {"type": "string"}}


class TextRoutes:
    def __init__(self, router: APIRouter, pipeline: Pipeline, tag: str) -> None:
        self._router = router
        self._pipeline = pipeline
        self._tag = tag

    def post(
        self, path: str, label: str, kind: type[Request], **options: Any
    ) -> Callable[[Handler[Request]], Handler[Request]]:
        """Like `router.post`, for a function of the call and of the request's checked fields.

        The metrics count it under `label`.
        """

        def add(handler: Handler[Request]) -> Handler[Request]:
            async def route(exchange: Exchange) -> Reply:
                call = exchange.counted_as(label)
                return await handler(call, await self._read(exchange, kind))

            body = {"schema": kind.model_json_schema(), "example": kind.example}
            described = {
                "parameters": [MODEL_IN_URL],
                "requestBody": {"required": True, "content": {media.JSON: body}},
            }
            self._router.post(
                path,
                name=handler.__name__,
                description=handler.__doc__,
                tags=[self._tag],
                openapi_extra=described,
                **options,
            )(route)
            return handler

        return add

    async def _read(self, exchange: Exchange, kind: type[Request]) -> Request:
        """Its body is JSON, whatever it is called: curl calls it a form."""
        model, pipeline = model_in_url(exchange), self._pipeline
        pipeline.admit()
        body = await exchange.read(pipeline.settings.json_limit, GROWTH)
        return await exchange.call.convert(lambda: kind.read(body, model), text=len(body))


def model_in_url(exchange: Exchange) -> str | None:
    """For clients that cannot put it in the body."""
    if not exchange.scope["query_string"]:
        return None
    for name in exchange.query_params.keys() - {"model"}:
        raise invalid(name, "is in the URL; only model may be", "unknown_field")
    return exchange.query_params.get("model")
