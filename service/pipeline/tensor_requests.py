"""Requests for an operator or a model in our own encodings: JSON, forms and safetensors."""

from __future__ import annotations

import time
from collections.abc import Hashable
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from gemmserve.engine.compile.operator import Operator, tensor_fields
from gemmserve.engine.compile.plan import Plan
from gemmserve.engine.errors import invalid
from gemmserve.engine.images.decoding import is_image_file
from gemmserve.engine.runtime.job import Job
from gemmserve.engine.tensors.safetensors import Bytes, header_end
from gemmserve.service.pipeline.call import Call
from gemmserve.service.pipeline.known_forms import LONGEST_HEADER, KnownForms
from gemmserve.service.pipeline.pipeline import Pipeline
from gemmserve.service.pipeline.threads import Work
from gemmserve.service.wire import answers, json, media, multipart, safetensors
from gemmserve.service.wire.reply import Reply, json_reply

GROWTH = {media.JSON: json.GROWTH, media.MULTIPART: multipart.GROWTH, media.SAFETENSORS: 1}

_BULK_VALIDATION = 1 << 18  # bytes
_HEADER_COST = 32  # of a safetensors header, over that of as much JSON that is mostly numbers


class Runnable(NamedTuple):
    """What a request runs. A model is named apart from the body, and its results are grouped."""

    operator: type[Operator]
    model: str | None = None

    @property
    def group(self) -> str | None:
        return None if self.model is None else "outputs"


class TensorRequests:
    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        self._known = KnownForms(pipeline.core.plans)
        self._answer_headers: WeakKeyDictionary[Plan, dict[Hashable, Any]] = WeakKeyDictionary()

    async def run(
        self, call: Call, runnable: Runnable, body: Bytes, content_type: str, wanted: str
    ) -> Reply:
        pipeline, start = self._pipeline, time.perf_counter()
        job = self._known.job(runnable, body) if content_type == media.SAFETENSORS else None
        job = job or await self._decode(call, runnable, body, content_type)
        call.seconds[0] = time.perf_counter() - start
        plan = job.plan
        text = text_size(plan) if wanted == media.JSON else 0
        call.reserve(text)
        results = await pipeline.run(call, job)
        memo = self._answer_headers.setdefault(plan, {})
        return await pipeline.encode(
            call,
            lambda: answers.answer(results, wanted, runnable.group, memo),
            text,
            plan.result_bytes,
        )

    async def validate(
        self, call: Call, runnable: Runnable, body: Bytes, content_type: str, multipliers: bool
    ) -> Reply:
        core = self._pipeline.core
        results = await call.offload(
            Work.BULK if len(body) > _BULK_VALIDATION else Work.PLAN,
            lambda: core.validate(runnable.operator, _fields(runnable, body, content_type)),
        )
        described = answers.describe(results, multipliers)
        return json_reply({runnable.group: described} if runnable.group else described)

    async def _decode(self, call: Call, runnable: Runnable, body: Bytes, content_type: str) -> Job:
        is_binary = media.media_type(content_type) == media.SAFETENSORS
        header = min(header_end(body), len(body)) if is_binary else 0
        call.reserve(header * json.GROWTH)
        job = await self._pipeline.decode(
            call,
            runnable.operator,
            lambda: _fields(runnable, body, content_type),
            text=header * _HEADER_COST if is_binary else len(body),
            binary=len(body) if is_binary else 0,
        )
        if is_binary and header <= LONGEST_HEADER:
            self._known.add(runnable, body, job.plan)
        return job


def text_size(plan: Plan) -> int:
    """About the most that its results take as JSON."""
    return answers.JSON_BYTES_PER_ELEMENT * sum(info.size for info in plan.results.values())


def read_fields(operator: type[Operator], body: Bytes, content_type: str) -> dict[str, Any]:
    encoding, arities = media.media_type(content_type), tensor_fields(operator)
    if encoding == media.JSON:
        is_image = "images" in arities and is_image_file(body)
        return {"images": [body]} if is_image else json.decode(body, arities)
    if encoding == media.MULTIPART:
        return multipart.decode(body, content_type, operator)
    return safetensors.decode_request(safetensors.read_header(body), body, arities)


def _fields(runnable: Runnable, body: Bytes, content_type: str) -> dict[str, Any]:
    fields = read_fields(runnable.operator, body, content_type)
    if runnable.model is None:
        return fields
    if "model" in fields:
        raise invalid("model", "comes from the path; leave it out", "unknown_field")
    return {**fields, "model": runnable.model}
