"""Cohere's protocol for reranking, which is also Jina's: `/v1/rerank` and `/v2/rerank`."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Annotated, Any, ClassVar, Literal

from fastapi import APIRouter
from pydantic import BaseModel, Field, WithJsonSchema

from gemmserve.engine.api.text_model import TextModel, TextOptions
from gemmserve.engine.errors import invalid
from gemmserve.engine.text.requests import Ranked
from gemmserve.service.http.routes.text import TextRoutes
from gemmserve.service.pipeline.call import Call
from gemmserve.service.pipeline.pipeline import Pipeline
from gemmserve.service.pipeline.text_fields import Count, RunFields, length
from gemmserve.service.pipeline.text_requests import TextRequests
from gemmserve.service.wire.reply import Reply, json_reply


class DocumentText(BaseModel):
    text: str


_DOCUMENT = {"anyOf": [{"type": "string"}, DocumentText.model_json_schema()]}


class RerankRequest(RunFields):
    example: ClassVar = {"query": "where is the cat?", "documents": ["a dog ran", "a cat sat"]}

    query: str
    documents: list[Annotated[Any, WithJsonSchema(_DOCUMENT)]]
    top_n: Count | None = None
    return_documents: bool = False
    max_tokens_per_doc: Count | None = Field(
        None, description="The same as `truncate`. It must not be below the model's limit."
    )
    rank_fields: list[Literal["text"]] | None = Field(None, description="Only `text` is ranked.")
    priority: int | None = Field(None, description="It is passed over.")


class Relevance(BaseModel):
    index: int
    relevance_score: float
    document: DocumentText | None = None


class RerankResults(BaseModel):
    model: str
    usage: dict[str, int]
    results: list[Relevance] = Field(description="Best first.")


def add_routes(router: APIRouter, pipeline: Pipeline) -> None:
    routes, texts = TextRoutes(router, pipeline, "Cohere and Jina"), TextRequests(pipeline)

    @routes.post("/v2/rerank", "rerank", RerankRequest, response_model=RerankResults)
    @routes.post("/v1/rerank", "rerank", RerankRequest, response_model=RerankResults)
    async def rerank(call: Call, request: RerankRequest) -> Reply:
        """Scores each document for the query, from 0 to 1."""
        model = await texts.find(call, request.model, "rerank")
        query, options = request.query, _options(request, model)
        documents = [_text_of(one) for one in request.documents]

        def answer(ranked: list[Ranked]) -> Reply:
            results = [
                {"index": index, "relevance_score": score}
                | ({"document": {"text": documents[index]}} if request.return_documents else {})
                for index, score in ranked[: request.top_n]
            ]
            usage = {"total_tokens": call.tokens}
            return json_reply({"model": model.name, "usage": usage, "results": results})

        prepare = partial(model.rerank, query, documents, options, field="documents")
        return await texts.run(call, prepare, length(documents, query), answer)


def _text_of(document: Any) -> Any:
    """The model refuses what is not a string."""
    return document.get("text") if isinstance(document, dict) else document


def _options(request: RerankRequest, model: TextModel) -> TextOptions:
    most, limit = request.max_tokens_per_doc, model.card.max_tokens
    if most is not None and most < limit:
        complaint = f"is below the model's limit of {limit}; raise it, or cut the documents first"
        raise invalid("max_tokens_per_doc", complaint)
    wants_cutting = most is not None and request.truncate is None
    return replace(request.options(), truncate=True) if wants_cutting else request.options()
