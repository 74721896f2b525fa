"""What a model's name held before, and returning to one of those."""

from __future__ import annotations

import logging
from typing import Annotated

from fastapi import APIRouter
from pydantic import BaseModel, Field

from gemmserve.engine.api.models import restore_model
from gemmserve.engine.errors import invalid
from gemmserve.engine.store.history import ModelVersion
from gemmserve.service.http import etags
from gemmserve.service.http.exchange import Exchange
from gemmserve.service.http.routes import schemas
from gemmserve.service.http.routes.models import Name
from gemmserve.service.pipeline.pipeline import Pipeline
from gemmserve.service.pipeline.threads import Work
from gemmserve.service.wire.reply import Reply, json_reply

_DIGEST_IN_URL = {"name": "digest", "in": "query", "required": True, "schema": {"type": "string"}}

log = logging.getLogger("gemmserve")


class ModelHistory(BaseModel):
    history: Annotated[list[ModelVersion], Field(description="The current, then the latest first.")]


class CurrentModel(schemas.StoredName):
    digest: str


def add_routes(router: APIRouter, pipeline: Pipeline) -> None:
    models = pipeline.core.models

    @router.get("/models/{name}/history", tags=["models"], response_model=ModelHistory)
    async def model_history(exchange: Exchange, name: Name) -> Reply:
        """The digests that `NAME@sha256:…` can run, and when each was replaced."""
        call = exchange.counted_as("models")
        return json_reply({"history": await call.offload(Work.STORE, lambda: models.history(name))})

    @router.put(
        "/models/{name}/current",
        tags=["models"],
        response_model=CurrentModel,
        openapi_extra={"parameters": [_DIGEST_IN_URL]},
    )
    async def roll_back_model(exchange: Exchange, name: Name) -> Reply:
        """Makes a model of the name's history the current one. It is safe to repeat."""
        call, condition = exchange.counted_as("models"), etags.condition_of(exchange)
        if not (wanted := exchange.query_params.get("digest")):
            complaint = f"is missing from the URL; GET /models/{name}/history lists them"
            raise invalid("digest", complaint, "missing_field")
        digest = await call.offload(
            Work.UPLOAD, lambda: restore_model(models, name, wanted, condition)
        )
        log.info("a model was rolled back", extra={"model": name, "digest": digest})
        return etags.tagged(json_reply({"name": name, "digest": digest}), digest)
