"""Requests for a text model, whatever their protocol: find it, tokenize, run, and answer."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable
from typing import TypeVar

from gemmserve.engine.api.text_model import TextModel, TextWork
from gemmserve.engine.text.card import Task
from gemmserve.service.pipeline import memory
from gemmserve.service.pipeline.call import Call
from gemmserve.service.pipeline.pipeline import Pipeline
from gemmserve.service.pipeline.threads import Work
from gemmserve.service.wire.answers import JSON_BYTES_PER_ELEMENT

Result = TypeVar("Result")
Answer = TypeVar("Answer")

_BRIEF_CHARACTERS = 512  # which cost less to tokenize than to hand to a thread
_FEW_CHARACTERS = 1 << 14  # which take a few milliseconds to tokenize
_TOKEN_BYTES = 12  # its id, position and type
_LABEL_COST = 32  # of a score as a Python object and with its label, over a number of a vector


class TextRequests:
    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        self._models = pipeline.core.texts

    async def all(self, call: Call) -> list[TextModel]:
        return await call.offload(Work.STORE, self._models.all)

    async def find(self, call: Call, reference: str | None, task: Task | None) -> TextModel:
        """The model, ready for `tokenize` and `run`."""
        model = await self.look_up(call, reference, task)
        if not model.is_loaded:
            await call.offload(Work.TEXTS, lambda: _load(model))
        return model

    async def look_up(self, call: Call, reference: str | None, task: Task | None) -> TextModel:
        model = self._models.known(reference, task) or await call.offload(
            Work.STORE, lambda: self._models.find(reference, task)
        )
        call.model, call.digest = model.name, model.digest
        return model

    async def tokenize(self, call: Call, work: Callable[[], Result], characters: int) -> Result:
        """A short query never waits behind long texts."""
        start = time.perf_counter()
        if characters <= _BRIEF_CHARACTERS:
            # Queries that came together then go through each stage together, which keeps its code
            # in the processor's caches and saves a tenth of their time.
            await asyncio.sleep(0)
            result = work()
            await asyncio.sleep(0)
        else:
            kind = Work.QUERY if characters <= _FEW_CHARACTERS else Work.TEXTS
            result = await call.offload(kind, work)
        call.seconds[0] += time.perf_counter() - start
        return result

    async def run(
        self,
        call: Call,
        prepare: Callable[[], TextWork[Result]],
        characters: int,
        answer: Callable[[Result], Answer],
    ) -> Answer:
        """`prepare` calls a method of the model, on about so many characters."""
        work = await self.tokenize(call, prepare, characters)
        job, results = work.job, work.job.plan.results
        text = JSON_BYTES_PER_ELEMENT * max(info.size for info in results.values())
        if len(results) > 1:  # logits and scores
            text *= _LABEL_COST
        call.reserve(job.tokens * _TOKEN_BYTES + text)
        await self._pipeline.run(call, job)
        call.tokens = job.tokens
        return await self._pipeline.encode(call, lambda: answer(work.finish()), text)


def _load(model: TextModel) -> None:
    if not model.is_loaded:
        model.load()
        memory.give_back()  # what parsing its vocabulary took
