"""The protocol of Hugging Face's text-embeddings-inference (TEI)."""

from __future__ import annotations

from functools import partial
from itertools import accumulate
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

from fastapi import APIRouter
from pydantic import BaseModel, Field, WithJsonSchema

from gemmserve.engine.api.text_model import TextModel
from gemmserve.engine.errors import invalid
from gemmserve.engine.text.requests import MOST_TEXTS, Prediction, Ranked
from gemmserve.kernels.buffers import Array
from gemmserve.service.http.exchange import Exchange
from gemmserve.service.http.routes import schemas
from gemmserve.service.http.routes.text import MODEL_IN_URL, TextRoutes, model_in_url
from gemmserve.service.pipeline.call import Call
from gemmserve.service.pipeline.pipeline import Pipeline
from gemmserve.service.pipeline.text_fields import (
    EmbedFields,
    ModelFields,
    OptionFields,
    RunFields,
    StrictFields,
    Texts,
    length,
)
from gemmserve.service.pipeline.text_requests import TextRequests
from gemmserve.service.pipeline.threads import THREADS, Work
from gemmserve.service.wire import answers, media
from gemmserve.service.wire.reply import Reply, json_reply

if TYPE_CHECKING:
    from tokenizers import Encoding

_TOKEN_BYTES = 600  # of a token's description, as Python objects and as JSON
_STRING = {"type": "string"}
_PAIR = {"type": "array", "items": _STRING, "minItems": 1, "maxItems": 2}
_PREDICTED = {"anyOf": [_STRING, _PAIR, {"type": "array", "items": _PAIR}]}


class EmbedRequest(EmbedFields):
    example: ClassVar = {"inputs": ["a cat on a mat", "a dog ran"]}

    inputs: Texts
    normalize: bool = True
    encoding_format: Literal["float"] = "float"


class RankRequest(RunFields):
    example: ClassVar = {"query": "where is the cat?", "texts": ["a dog ran", "a cat sat"]}

    query: str
    texts: Texts
    raw_scores: bool = False
    return_text: bool = False


class PredictRequest(RunFields):
    example: ClassVar = {"inputs": "a good film"}

    inputs: Annotated[Any, WithJsonSchema(_PREDICTED)] = Field(
        description='A text, a pair ["a", "b"], or a list of either as [["a"], ["b", "c"]].'
    )
    raw_scores: bool = False
    parameters: dict[str, Any] = Field({}, max_length=0, description="Clients send it empty.")


class Sentences(StrictFields):
    source_sentence: str
    sentences: Texts


class SimilarityRequest(ModelFields):
    example: ClassVar = {"inputs": {"source_sentence": "a cat", "sentences": ["a dog"]}}

    inputs: Annotated[Sentences, WithJsonSchema(Sentences.model_json_schema())]
    parameters: Annotated[OptionFields, WithJsonSchema(OptionFields.model_json_schema())] = Field(
        {}, validate_default=True
    )


class TokenizeRequest(ModelFields):
    example: ClassVar = {"inputs": "a cat on a mat"}

    inputs: Texts
    add_special_tokens: bool = True
    prompt_name: str | None = None


class Rank(BaseModel):
    index: int
    score: float
    text: str | None = None


class LabelScore(BaseModel):
    label: str
    score: float


class Token(BaseModel):
    id: int
    text: str
    special: bool
    start: int | None = Field(description="In bytes of UTF-8, with any prompt.")
    stop: int | None


def add_routes(router: APIRouter, pipeline: Pipeline) -> None:
    post, texts = TextRoutes(router, pipeline, "TEI").post, TextRequests(pipeline)

    # huggingface_hub posts to the very URL that it was given.
    @post("/", "embed", EmbedRequest, response_model=None, include_in_schema=False)
    @post("/embed", "embed", EmbedRequest, response_model=list[list[float]])
    async def embed(call: Call, request: EmbedRequest) -> Reply:
        """A vector for each text."""
        model = await texts.find(call, request.model, "embed")
        prepare = partial(request.embed, model, request.inputs, "inputs")
        return await texts.run(call, prepare, length(request.inputs), _vectors)

    @post("/rerank", "rerank", RankRequest, response_model=list[Rank])
    async def rerank(call: Call, request: RankRequest) -> Reply:
        """Scores each text for the query, best first."""
        model = await texts.find(call, request.model, "rerank")
        query, given, raw = request.query, request.texts, request.raw_scores

        def answer(ranked: list[Ranked]) -> Reply:
            if request.return_text:
                return json_reply([one._asdict() | {"text": given[one.index]} for one in ranked])
            return json_reply([one._asdict() for one in ranked])

        prepare = partial(model.rerank, query, given, request.options(), raw_scores=raw)
        return await texts.run(call, prepare, length(given, query), answer)

    predictions = list[LabelScore] | list[list[LabelScore]]

    @post("/predict", "classify", PredictRequest, response_model=predictions)
    async def predict(call: Call, request: PredictRequest) -> Reply:
        """Every label with its score, best first. A list of lists gets such a list for each."""
        model = await texts.find(call, request.model, "classify")
        (items, is_batch), raw = _items(request.inputs), request.raw_scores

        def answer(rows: list[list[Prediction]]) -> Reply:
            written = [[one._asdict() for one in row] for row in rows]
            return json_reply(written if is_batch else written[0])

        prepare = partial(model.classify, items, request.options(), raw_scores=raw, field="inputs")
        return await texts.run(call, prepare, length(items), answer)

    @post("/similarity", "similarity", SimilarityRequest, response_model=list[float])
    async def similarity(call: Call, request: SimilarityRequest) -> Reply:
        """The cosine of each sentence's embedding with that of the source."""
        model = await texts.find(call, request.model, "embed")
        source, others = request.inputs.source_sentence, request.inputs.sentences
        fields = {"source_field": "inputs.source_sentence", "field": "inputs.sentences"}
        prepare = partial(model.similarity, source, others, request.parameters.options(), **fields)
        return await texts.run(call, prepare, len(source) + length(others), json_reply)

    @post("/tokenize", "tokenize", TokenizeRequest, response_model=list[list[Token]])
    async def tokenize(call: Call, request: TokenizeRequest) -> Reply:
        """The tokens of each text, however many. It runs nothing."""
        model, size = await texts.find(call, request.model, None), length(request.inputs)
        call.reserve_at_most(size * _TOKEN_BYTES, 1 / 8)

        def answer() -> Reply:
            options = request.model_dump(include={"prompt_name", "add_special_tokens"})
            found = model.tokenize(request.inputs, **options, field="inputs")
            return json_reply([_tokens(*one) for one in found])

        return await texts.tokenize(call, answer, size)

    in_url = {"parameters": [MODEL_IN_URL]}

    @router.get("/info", tags=["TEI"], response_model=dict[str, Any], openapi_extra=in_url)
    async def info(exchange: Exchange) -> Reply:
        """A model, and the limits of requests for it."""
        model = await texts.look_up(exchange.counted_as("models"), model_in_url(exchange), None)
        return json_reply(_info(model, pipeline))


def _vectors(vectors: Array) -> Reply:
    return Reply([*answers.encode_array(vectors), b"\n"], media.JSON)


def _items(inputs: object) -> tuple[list[Any], bool]:
    """The texts and pairs, and whether they came as a batch."""
    if isinstance(inputs, str):
        return [inputs], False
    if isinstance(inputs, list) and inputs:
        is_batch = isinstance(inputs[0], list)
        if is_batch or len(inputs) <= 2:
            items = (inputs if is_batch else [inputs])[: MOST_TEXTS + 1]
            return [i[0] if isinstance(i, list) and len(i) == 1 else i for i in items], is_batch
    forms = 'a text, a pair ["a", "b"], or a list of lists, as [["a"], ["b"], ["c", "d"]]'
    raise invalid("inputs", f"must be {forms}")


def _tokens(text: str, encoding: Encoding) -> list[dict[str, object]]:
    """The library counts characters in Python, and TEI counts bytes."""
    places = [0, *accumulate(len(character.encode()) for character in text)]
    described = zip(
        encoding.ids, encoding.tokens, encoding.special_tokens_mask, encoding.offsets, strict=True
    )
    return [
        {"id": id, "text": token, "special": True, "start": None, "stop": None}
        if is_special
        else {"id": id, "text": text[a:b], "special": False, "start": places[a], "stop": places[b]}
        for id, token, is_special, (a, b) in described
    ]


def _info(model: TextModel, pipeline: Pipeline) -> dict[str, object]:
    card, settings = model.card, pipeline.settings
    labels = {
        "id2label": {str(index): label for index, label in enumerate(card.labels)},
        "label2id": {label: index for index, label in enumerate(card.labels)},
    }
    kind = {"embed": "embedding", "rerank": "reranker", "classify": "classifier"}[card.task]
    return {
        "model_id": card.source or model.name,
        "served_model_name": model.name,
        "model_sha": card.revision,
        "model_dtype": card.precision,
        "model_type": {kind: labels if card.labels else {"dimensions": card.dimensions}},
        "max_concurrent_requests": settings.max_queue,
        "max_input_length": card.max_tokens,
        "max_batch_tokens": max(one.token_budget for one in pipeline.core.manager.devices),
        "max_batch_requests": settings.max_batch,
        "max_client_batch_size": MOST_TEXTS,
        "auto_truncate": card.truncate,
        "tokenization_workers": THREADS[Work.QUERY] + THREADS[Work.TEXTS],
        "version": schemas.VERSION,
    }
