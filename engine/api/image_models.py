"""Requests with images, for any stored model that takes them. Every transport comes through here.

A method finds the model and its plan, which may block. Its caller then decodes the images with the
work's `preprocessing`, and runs the jobs. So a request keeps to one version of the model.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any, Generic, TypeVar

import numpy as np

from gemmserve.engine.api.infer import Infer
from gemmserve.engine.compile.form import Purpose, split
from gemmserve.engine.compile.operator import Operator
from gemmserve.engine.compile.plan import Plan
from gemmserve.engine.errors import GemmserveError, invalid
from gemmserve.engine.graph.graph import DYNAMIC
from gemmserve.engine.images.card import Preprocessing
from gemmserve.engine.images.front import EMBEDDING, LOGITS, SCORES, ModelWithImages
from gemmserve.engine.images.requests import (
    AT_ONCE,
    MOST_IMAGES,
    Classify,
    Embed,
    decoded_images,
    each_image,
)
from gemmserve.engine.images.stored import image_card_of
from gemmserve.engine.importers.formats import open_model
from gemmserve.engine.runtime.job import Job
from gemmserve.engine.runtime.plans import PlanCache
from gemmserve.engine.settings import EngineSettings
from gemmserve.engine.store.catalog import Catalog
from gemmserve.engine.store.names import check_reference
from gemmserve.engine.store.record import Record
from gemmserve.engine.tensors.operands import lower_keys
from gemmserve.engine.tensors.tensor import TensorInfo
from gemmserve.engine.text.requests import Prediction
from gemmserve.engine.text.stored import card_of
from gemmserve.engine.text.vectors import normalized
from gemmserve.kernels.buffers import UINT8, Array
from gemmserve.kernels.cpu import default_float_mode

Row = TypeVar("Row")


@dataclass(frozen=True)
class Inference:
    """An `infer` of all its images in one job."""

    record: Record
    preprocessing: Preprocessing
    plan: Plan
    arrays: list[Array | None]  # None where the pixels go

    def job(self, pixels: Sequence[Array]) -> Job:
        arrays = [np.stack(pixels) if array is None else array for array in self.arrays]
        return Job(self.plan, self.plan.feed(arrays))


@dataclass(frozen=True)
class ImageWork(Generic[Row]):
    """A `classify` or an `embed`, of any number of images in jobs of up to `at_once`."""

    smallest: Inference  # of as few images as the model takes
    convert: Callable[[Array], Sequence[Row]]
    plans: PlanCache

    @property
    def at_once(self) -> int:
        plan = self.smallest.plan
        return AT_ONCE if plan.row_fields else plan.inputs[0].shape[0]

    @property
    def width(self) -> int:
        """How many numbers the model gives for an image."""
        return next(iter(self.smallest.plan.results.values())).shape[1]

    def job(self, pixels: Sequence[Array]) -> Job:
        """This may lower the model for a new size."""
        plan = self.smallest.plan
        if plan.row_fields:
            return Job(self.plans.resized(plan, len(pixels)), [np.stack(pixels)])
        return self.smallest.job([*pixels, *[pixels[0]] * (self.at_once - len(pixels))])

    def rows(self, job: Job, count: int) -> Sequence[Row]:
        """Once the job is done: the result of each of its images."""
        [result] = job.results().values()
        return self.convert(result.data[:count])


class ImageModels:
    def __init__(self, catalog: Catalog, limits: EngineSettings, plans: PlanCache) -> None:
        self._catalog = catalog
        self._limits = limits
        self._plans = plans

    def classify(self, reference: object, task: Classify) -> ImageWork[list[Prediction]]:
        """For each image, its best labels, the best first."""
        output = LOGITS if task.raw_scores else SCORES
        model, smallest = self._smallest(reference, output, task.device)
        labels = model.card.labels

        def convert(scores: Array) -> list[list[Prediction]]:
            best = np.argsort(-scores, kind="stable")[:, : task.top_k].tolist()
            return [
                [Prediction(labels[index], float(row[index])) for index in indices]
                for row, indices in zip(scores, best, strict=True)
            ]

        return ImageWork(smallest, convert, self._plans)

    def embed(self, reference: object, task: Embed) -> ImageWork[Array]:
        _, smallest = self._smallest(reference, EMBEDDING, task.device)
        finish = normalized if task.normalize else np.array
        return ImageWork(smallest, lambda vectors: list(finish(vectors)), self._plans)

    def infer(self, fields: Mapping[str, Any], count: int) -> Inference:
        """`fields` are those of `Infer`, whose `images` are so many."""
        check_image_count(count)
        while True:
            record, model = self._find(fields.get("model", ""))
            if found := self._inference(record, model, fields, count):
                return found

    def decoded_job(self, fields: Mapping[str, Any]) -> Job:
        """`infer` for a caller that may block, whose `images` are any that Python has."""
        record, model = self._find(fields.get("model", ""))
        images = decoded_images(fields["images"], model.card.preprocessing)
        pixels = list(islice(images, MOST_IMAGES + 1))
        inference = self.infer(fields, len(pixels))
        if inference.preprocessing != model.card.preprocessing:  # it was replaced meanwhile
            pinned = {**fields, "model": f"{record.name}@{record.digest}"}
            inference = self.infer(pinned, len(pixels))
        return inference.job(pixels)

    def described(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        """The fields of `Infer` to validate, with a description of pixels for its images."""
        check_image_count(count := sum(1 for _ in each_image(fields["images"])))
        _, model = self._find(fields.get("model", ""))
        return _with_pixels(fields, model, TensorInfo((count, *_shape(model)), UINT8))

    def usual_plans(self, reference: str) -> list[Plan]:
        """Those to prepare ahead: of one image, for each task that the model has."""
        plans = []
        for output in SCORES, EMBEDDING:
            with suppress(GemmserveError):
                plans.append(self._smallest(reference, output, "auto")[1].plan)
        return plans

    def _smallest(
        self, reference: object, output: str, device: str
    ) -> tuple[ModelWithImages, Inference]:
        fields = {"model": reference, "outputs": [output], "device": device}
        while True:
            record, model = self._find(reference)
            _check_task(record.name, model, output)
            batch = model.of_pixels.graph.inputs[model.pixels].shape[0]
            count = 1 if batch == DYNAMIC else batch
            if found := self._inference(record, model, fields, count):
                if found.plan.results[output].shape[0] != count:
                    raise invalid("model", f"{record.name} gives no row for each image; use infer")
                return model, found

    def _inference(
        self, record: Record, model: ModelWithImages, fields: Mapping[str, Any], count: int
    ) -> Inference | None:
        """None if the name has been given another model meanwhile."""
        room = np.empty((count, *_shape(model)), UINT8)  # never touched, so it takes no memory
        form, arrays = split(Infer, _with_pixels(fields, model, room), Purpose.RUN)
        try:
            plan = self._plans.get(form)
        except GemmserveError:
            if record.current:
                raise
            return None
        if record not in plan.records:
            return None
        others = [None if array is room else array for array in arrays]
        return Inference(record, model.card.preprocessing, plan, others)

    def _find(self, reference: object) -> tuple[Record, ModelWithImages]:
        if not isinstance(reference, str):
            raise invalid("model", "must be the name of a stored model")
        record, _ = self._catalog.resolve(check_reference(reference, "model"), "model")
        if card_of(record):
            raise invalid("model", f"{record.name} takes texts, not images")
        if image_card_of(record) is None:
            cure = "push it again with --labels to classify, and for floats with --mean and --std"
            raise invalid("model", f"{record.name} has no preprocessing for images; {cure}")
        with default_float_mode():
            model = open_model(record, self._limits)
        assert isinstance(model, ModelWithImages)
        return record, model


def has_images(operator: type[Operator], fields: Mapping[str, Any]) -> bool:
    return operator is Infer and "images" in lower_keys(fields)


def check_image_count(count: int) -> None:
    if not count:
        raise invalid("images", "is missing; send at least one image", "missing_field")
    if count > MOST_IMAGES:
        complaint = f"holds over {MOST_IMAGES} images, which is the limit; send less at once"
        raise invalid("images", complaint, "too_large")


def _check_task(name: str, model: ModelWithImages, output: str) -> None:
    graph = model.of_pixels.graph
    if len(graph.inputs) > 1:
        raise invalid("model", f"{name} has other inputs than images; use infer")
    if output == EMBEDDING and output not in graph.outputs:
        raise invalid("model", f"{name} cannot embed; classify with it, or push it without labels")
    if output not in graph.outputs:
        raise invalid("model", f"{name} has no labels; use it to embed, or push it with --labels")


def _shape(model: ModelWithImages) -> tuple[int, int, int]:
    return model.card.preprocessing.shape


def _with_pixels(
    fields: Mapping[str, Any], model: ModelWithImages, pixels: object
) -> dict[str, Any]:
    inputs = fields.get("inputs", {})
    if not isinstance(inputs, Mapping):
        raise invalid("inputs", 'must be an object of tensors by name, such as {"x": tensor}')
    for name in inputs.keys() & {model.pixels, model.card.input}:
        raise invalid(f"inputs.{name}", "is made from the images; send one or the other")
    others = {key: value for key, value in fields.items() if key != "images"}
    return others | {"inputs": {**inputs, model.pixels: pixels}}
