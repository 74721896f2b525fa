"""`Engine`: the whole product in process, without HTTP."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice
from typing import Any, Self, TypedDict, Unpack

import numpy as np
from numpy.typing import NDArray
from pydantic import ValidationError

from gemmserve.engine.api.core import Core
from gemmserve.engine.api.function import Function
from gemmserve.engine.api.image_models import ImageWork, has_images
from gemmserve.engine.api.methods import OperatorMethods
from gemmserve.engine.api.operators import find_operator
from gemmserve.engine.api.text_model import Result, TextOptions, TextWork
from gemmserve.engine.compile.form import Purpose, split
from gemmserve.engine.compile.operator import explain
from gemmserve.engine.errors import unknown_field
from gemmserve.engine.images.decoding import ImageSource
from gemmserve.engine.images.requests import (
    Classify,
    Embed,
    decoded_images,
    is_one_image,
    only_images,
    plain_options,
)
from gemmserve.engine.settings import EngineSettings
from gemmserve.engine.tensors.operands import lower_keys
from gemmserve.engine.tensors.tensor import Tensor, TensorInfo
from gemmserve.engine.text.requests import (
    Prediction,
    Ranked,
    as_list,
    best_first,
    check_top_k,
    in_requests,
)
from gemmserve.engine.text.shortening import Side


class _Settings(TypedDict, total=False):
    store: str | os.PathLike[str] | None
    store_refresh: float
    history: int
    threads: int | None
    devices: str
    cpu_isa: str | None
    opencl_path: str | None
    memory_budget: int | str
    max_output_size: int | str
    max_scratch_size: int | str
    max_operations: float
    max_queue: int
    max_wait: float
    max_batch: int


class Engine(OperatorMethods):
    """Runs operators on this machine's devices. Any number of threads may share one.

    The keywords are the server's flags. Without a `store`, weights are kept in memory.
    """

    def __init__(self, **settings: Unpack[_Settings]) -> None:
        for name in settings:
            if name not in EngineSettings.model_fields:
                raise unknown_field(name, EngineSettings.model_fields)
        try:
            checked = EngineSettings.model_validate(settings)
        except ValidationError as error:
            raise explain(error) from None
        self._core = Core(checked)
        self.weights = self._core.weights
        self.models = self._core.models

    def configure(self, operator: str, /, **fields: Any) -> Function:
        """Validates, configures and prepares once, for the least overhead in each call.

        Fields given as a `TensorInfo` are the function's inputs; all others are fixed.
        """
        form, _ = split(find_operator(operator), fields, Purpose.CONFIGURE)
        plan = self._core.plans.uncached(form)
        if plan.device != "cpu":  # a function stays on the device that it first gets
            self._core.manager.await_starts()
        return Function(plan, self._core.manager)

    def embed(
        self,
        model: str | None,
        texts: str | Iterable[str] | None = None,
        *,
        images: ImageSource | Iterable[ImageSource] | None = None,
        prompt_name: str | None = None,
        dimensions: int | None = None,
        normalize: bool | None = None,
        truncate: bool | None = None,
        truncation_direction: Side = "right",
        device: str | None = None,
    ) -> NDArray[np.float32]:
        """A row for each of any number of texts or images, or one vector for just one.

        An option that is None is the model's own choice. `dimensions` are cut before normalizing.
        """
        if images is not None:
            only_images(texts, prompt_name=prompt_name, dimensions=dimensions, truncate=truncate)
            task = Embed.parse(plain_options(normalize=normalize, device=device))
            embedding = self._core.images.embed(model, task)
            rows = np.array(self._each_image(embedding, images), np.float32)
            return rows[0] if is_one_image(images) else rows.reshape(-1, embedding.width)
        found, items = self._core.texts.find(model, "embed"), as_list(texts)
        options = TextOptions(prompt_name, truncate, truncation_direction, device)
        vectors = np.empty((len(items), found.width(dimensions)), np.float32)
        embed = partial(found.embed, options=options, dimensions=dimensions, normalize=normalize)
        for first, rows in self._each_part(embed, in_requests(items)):
            vectors[first : first + len(rows)] = rows
        return vectors[0] if isinstance(texts, str) else vectors

    def rerank(
        self,
        model: str | None,
        query: str,
        texts: Iterable[str],
        *,
        top_k: int | None = None,
        raw_scores: bool = False,
        prompt_name: str | None = None,
        truncate: bool | None = None,
        truncation_direction: Side = "right",
        device: str | None = None,
    ) -> list[Ranked]:
        """The index and score of each text, best first. Raw scores are those before the sigmoid."""
        found = self._core.texts.find(model, "rerank")
        options = TextOptions(prompt_name, truncate, truncation_direction, device)
        check_top_k(top_k)
        rerank = partial(found.rerank, query, options=options, raw_scores=raw_scores)
        parts = self._each_part(rerank, in_requests(as_list(texts), query))
        return best_first((one for _, ranked in parts for one in ranked), top_k)

    def classify(
        self,
        model: str | None,
        texts: str | Iterable[str | Sequence[str]] | None = None,
        *,
        images: ImageSource | Iterable[ImageSource] | None = None,
        top_k: int | None = None,
        raw_scores: bool = False,
        prompt_name: str | None = None,
        truncate: bool | None = None,
        truncation_direction: Side = "right",
        device: str | None = None,
    ) -> list[list[Prediction]]:
        """For each text, pair of texts or image, its `top_k` labels with their scores, best first.

        By default a text gets every label, and an image five.
        """
        check_top_k(top_k)
        if images is not None:
            only_images(texts, prompt_name=prompt_name, truncate=truncate)
            task = Classify.parse(plain_options(top_k=top_k, raw_scores=raw_scores, device=device))
            return self._each_image(self._core.images.classify(model, task), images)
        found = self._core.texts.find(model, "classify")
        options = TextOptions(prompt_name, truncate, truncation_direction, device)
        classify = partial(found.classify, options=options, raw_scores=raw_scores)
        parts = self._each_part(classify, in_requests(as_list(texts)))
        return [row[:top_k] for _, predictions in parts for row in predictions]

    def devices(self) -> dict[str, Any]:
        """What `GET /devices` answers, once every device has started or failed to."""
        self._core.manager.await_starts()
        return self._core.describe_devices()

    def close(self) -> None:
        self._core.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _each_part(
        self, prepare: Callable[..., TextWork[Result]], parts: Iterable[tuple[int, Sequence[Any]]]
    ) -> Iterator[tuple[int, Result]]:
        """While one part runs, another thread tokenizes the next."""
        remaining = list(parts)
        if not remaining:
            return
        first, texts = remaining.pop(0)
        work = prepare(texts, first_index=first)
        for following, texts in remaining:
            with ThreadPoolExecutor(1) as thread:
                prepared = thread.submit(prepare, texts, first_index=following)
                result = self._finish(work)
            yield first, result
            first, work = following, prepared.result()
        yield first, self._finish(work)

    def _finish(self, work: TextWork[Result]) -> Result:
        self._core.manager.run(work.job)
        return work.finish()

    def _each_image(self, work: ImageWork[Result], images: object) -> list[Result]:
        decoded, rows = decoded_images(images, work.smallest.preprocessing), list[Result]()
        while pixels := list(islice(decoded, work.at_once)):
            self._core.manager.run(job := work.job(pixels))
            rows += work.rows(job, len(pixels))
        return rows

    def _run(self, operator: str, fields: Mapping[str, Any]) -> dict[str, Tensor]:
        if not has_images(definition := find_operator(operator), fields):
            return self._core.run(definition, fields)
        fields = lower_keys(fields)
        self._core.manager.run(job := self._core.images.decoded_job(fields))
        return job.results()

    def _validate(self, operator: str, fields: Mapping[str, Any]) -> dict[str, TensorInfo]:
        return self._core.validate(find_operator(operator), fields)
