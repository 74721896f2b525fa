"""`Engine`: the whole product in process, without HTTP."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self, TypedDict, Unpack

import numpy as np
from numpy.typing import NDArray
from pydantic import ValidationError

from gemmserve.engine.api.core import Core
from gemmserve.engine.api.function import Function
from gemmserve.engine.api.methods import OperatorMethods
from gemmserve.engine.api.operators import find_operator
from gemmserve.engine.api.text_model import Result, TextOptions, TextWork
from gemmserve.engine.compile.form import Purpose, split
from gemmserve.engine.compile.operator import explain
from gemmserve.engine.errors import unknown_field
from gemmserve.engine.settings import EngineSettings
from gemmserve.engine.tensors.tensor import Tensor, TensorInfo
from gemmserve.engine.text.requests import (
    Prediction,
    Ranked,
    as_list,
    best_first,
    check_top_k,
    in_requests,
)
from gemmserve.engine.text.tokens import Side


class _Settings(TypedDict, total=False):
    store: str | os.PathLike[str] | None
    store_refresh: float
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
        return Function(self._core.plans.uncached(form), self._core.manager)

    def embed(
        self,
        model: str | None,
        texts: str | Iterable[str],
        *,
        prompt_name: str | None = None,
        dimensions: int | None = None,
        normalize: bool | None = None,
        truncate: bool | None = None,
        truncation_direction: Side = "right",
        device: str | None = None,
    ) -> NDArray[np.float32]:
        """A row for each of any number of texts, or one vector for one string.

        An option that is None is the model's own choice. `dimensions` are cut before normalizing.
        """
        found, items = self._core.texts.find(model, "embed"), as_list(texts)
        options = TextOptions(prompt_name, truncate, truncation_direction, device)
        vectors = np.empty((len(items), found.width(dimensions)), np.float32)
        for first, part in in_requests(items):
            work = found.embed(
                part, options, dimensions=dimensions, normalize=normalize, first_index=first
            )
            vectors[first : first + len(part)] = self._finish(work)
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
        ranked: list[Ranked] = []
        for first, part in in_requests(as_list(texts), query):
            work = found.rerank(query, part, options, raw_scores=raw_scores, first_index=first)
            ranked += self._finish(work)
        return best_first(ranked, top_k)

    def classify(
        self,
        model: str | None,
        texts: str | Iterable[str | Sequence[str]],
        *,
        raw_scores: bool = False,
        prompt_name: str | None = None,
        truncate: bool | None = None,
        truncation_direction: Side = "right",
        device: str | None = None,
    ) -> list[list[Prediction]]:
        """For each text or pair of texts, every label with its score, best first."""
        found = self._core.texts.find(model, "classify")
        options = TextOptions(prompt_name, truncate, truncation_direction, device)
        predictions: list[list[Prediction]] = []
        for first, part in in_requests(as_list(texts)):
            work = found.classify(part, options, raw_scores=raw_scores, first_index=first)
            predictions += self._finish(work)
        return predictions

    def devices(self) -> dict[str, Any]:
        """What `GET /devices` answers."""
        return self._core.describe_devices()

    def close(self) -> None:
        self._core.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _finish(self, work: TextWork[Result]) -> Result:
        self._core.manager.run(work.job)
        return work.finish()

    def _run(self, operator: str, fields: Mapping[str, Any]) -> dict[str, Tensor]:
        return self._core.run(find_operator(operator), fields)

    def _validate(self, operator: str, fields: Mapping[str, Any]) -> dict[str, TensorInfo]:
        return self._core.validate(find_operator(operator), fields)
