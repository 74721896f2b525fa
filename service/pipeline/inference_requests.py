"""Inference in the Open Inference Protocol, whatever carried the request."""

from __future__ import annotations

import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from gemmserve.engine.api.infer import Infer
from gemmserve.engine.api.model_info import ModelInfo
from gemmserve.engine.api.text_model import TextWork
from gemmserve.engine.compile.plan import Plan
from gemmserve.engine.errors import invalid, too_large
from gemmserve.engine.images.front import LOGITS, SCORES
from gemmserve.engine.runtime.job import Job
from gemmserve.kernels.buffers import Array
from gemmserve.service.pipeline import inference_texts, text_fields
from gemmserve.service.pipeline.call import Call
from gemmserve.service.pipeline.inference_models import InferenceModels
from gemmserve.service.pipeline.pipeline import Pipeline
from gemmserve.service.pipeline.text_requests import TextRequests
from gemmserve.service.wire.inference_protocol import (
    BFLOAT16,
    BYTES,
    Request,
    best_classes,
    widened,
)

Answer = TypeVar("Answer")
Encoder = Callable[[Request, str, Mapping[str, Array]], Answer]  # with the model's name
# The bytes of text, and those of binary copies, that encoding a plan's results makes.
Cost = Callable[[Request, Plan], tuple[int, int]]

_MOST_KNOWN = 2048
_LONGEST_KNOWN = 8192  # characters of a request's names and options


class InferenceRequests:
    def __init__(self, pipeline: Pipeline) -> None:
        self.models = InferenceModels(pipeline)
        self._pipeline = pipeline
        self._texts = TextRequests(pipeline)
        # The keys of plans, and not the plans, which would keep replaced models alive.
        self._known: dict[Hashable, Hashable] = {}

    async def run(
        self,
        call: Call,
        reference: str,
        model: ModelInfo,
        request: Request,
        encode: Encoder[Answer],
        cost: Cost,
    ) -> Answer:
        """`model` is what `models.find` gave for the reference."""
        pipeline = self._pipeline

        def answer(outputs: dict[str, Array]) -> Answer:
            for name, parameters in request.outputs.items():
                if count := parameters.get("classification"):
                    labels = _labels(model, name)
                    outputs[name] = best_classes(outputs[name], count, model.batched, labels)
            return encode(request, model.name, outputs)

        if model.text:
            job, encoded = await self._run_texts(call, reference, request, answer)
        else:
            job = await self._decode(call, reference, model, request)
            text, binary = cost(request, job.plan)
            call.reserve(text + binary)
            results = await pipeline.run(call, job)
            outputs = {name: tensor.data for name, tensor in results.items()}
            encoded = await pipeline.encode(
                call, lambda: answer(outputs), text, job.plan.result_bytes
            )
        pipeline.statistics.add(model.name, job, sum(call.seconds))
        return encoded

    async def _run_texts(
        self,
        call: Call,
        reference: str,
        request: Request,
        answer: Callable[[dict[str, Array]], Answer],
    ) -> tuple[Job, Answer]:
        model = await self._texts.find(call, reference, None)
        call.label = model.card.task
        size, limit = inference_texts.size(request), self._pipeline.settings.max_json_size
        if size > limit:
            raise too_large("the text", size, limit, "max_json_size")
        call.reserve(size * text_fields.GROWTH)
        tokenize, characters = await call.convert(
            lambda: inference_texts.read(model, request), size
        )
        jobs: list[Job] = []

        def prepare() -> TextWork[dict[str, Array]]:
            jobs.append((work := tokenize()).job)
            return work

        encoded = await self._texts.run(call, prepare, characters, answer)
        return jobs[0], encoded

    async def _decode(self, call: Call, reference: str, model: ModelInfo, request: Request) -> Job:
        """A request like one before skips validation, if its data can be used where it lies."""
        start = time.perf_counter()
        arrays = [request.inputs[name] for name in sorted(request.inputs)]  # as a plan has them
        outline = _outline(reference, request, arrays)
        if (key := self._known.get(outline)) and (plan := self._pipeline.core.plans.find(key)):
            call.seconds[0] += time.perf_counter() - start
            return Job(plan, arrays)
        data = [one if isinstance(one, np.ndarray) else one["data"] for one in arrays]
        call.reserve(sum(2 * one.nbytes for one in data if one.dtype == BFLOAT16))
        size = sum(one.nbytes for one in data)
        job = await self._pipeline.decode(
            call,
            Infer,
            lambda: _options(reference, request) | _operands(model, request),
            binary=size,
        )
        unchanged = [*map(id, job.inputs)] == [*map(id, arrays)]
        if outline and unchanged and not job.plan.masks:  # a mask's values are checked every time
            if len(self._known) == _MOST_KNOWN:
                del self._known[next(iter(self._known))]
            self._known[outline] = job.plan.form.key()
        return job


def _options(reference: str, request: Request) -> dict[str, Any]:
    """The fields of `Infer` that hold no data."""
    return {
        "model": reference,
        "outputs": [*request.outputs] or None,
        "device": request.parameters.get("device"),
        "allow_nan": request.parameters.get("allow_nan"),
    }


def _operands(model: ModelInfo, request: Request) -> dict[str, Any]:
    """The fields of `Infer` that hold data."""
    inputs: dict[str, Any] = {}
    fields: dict[str, Any] = {"inputs": inputs}
    for name, given in request.inputs.items():
        dtype = given.dtype if isinstance(given, np.ndarray) else None
        if dtype is not BYTES:
            inputs[name] = widened(given) if dtype == BFLOAT16 else given
        elif model.image and name == "images":
            fields["images"] = [*given.flat]
        else:
            cure = "; send image files as the input images" if model.image else ""
            raise invalid(f"inputs.{name}.datatype", f"is BYTES, but the model takes numbers{cure}")
    return fields


def _labels(model: ModelInfo, output: str) -> Sequence[str]:
    if model.image and output in (model.image.logits, LOGITS, SCORES):
        return model.image.labels
    return model.text.labels if model.text else ()


def _outline(reference: str, request: Request, arrays: list[Any]) -> Hashable:
    """All that decides a request's plan. None if its data needs converting in any case."""
    for array in arrays:
        if type(array) is not np.ndarray or not array.flags.aligned:
            return None
    if request.key:
        return request.key
    text = repr((*_options(reference, request).values(), sorted(request.inputs)))
    types = [(array.dtype, array.shape) for array in arrays]
    return (text, *types) if len(text) <= _LONGEST_KNOWN else None
