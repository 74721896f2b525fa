"""`POST /<operator>` and `POST /<operator>/validate`, for every operator."""

from __future__ import annotations

import inspect
from functools import partial

from fastapi import Request

from gemmserve.engine.compile.operator import Operator
from gemmserve.engine.ops import OPERATORS
from gemmserve.service.compute import Compute, Endpoint
from gemmserve.service.exchange import Exchange
from gemmserve.service.front import Front
from gemmserve.service.reply import Reply
from gemmserve.service.routes import schemas


def add_routes(app: Front, compute: Compute) -> None:
    for operator in OPERATORS.values():
        _add_operator(app, compute, operator)


def _add_operator(app: Front, compute: Compute, operator: type[Operator]) -> None:
    name, endpoint = operator.name, Endpoint(operator)
    post = partial(
        app.post,
        tags=["operators"],
        response_model=schemas.Results,
        openapi_extra=schemas.request_body(operator),
    )

    @post(
        f"/{name}",
        operation_id=name,
        summary=f"Run {name}",
        description=inspect.getdoc(operator),
        responses=schemas.BINARY_ANSWERS,
    )
    async def run(request: Request) -> Reply:
        return await compute.run(Exchange.of(request, name), endpoint)

    @post(f"/{name}/validate", operation_id=f"validate_{name}", summary=f"Validate {name}")
    async def validate(request: Request) -> Reply:
        """Runs nothing. Answers with the results minus their `data`, which the request may omit."""
        return await compute.validate(Exchange.of(request, "validate"), endpoint)

    app.shortcuts[f"/{name}"] = partial(compute.run, endpoint=endpoint)
