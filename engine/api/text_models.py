"""Which stored text model a request means."""

from __future__ import annotations

import math
import re
import time

from gemmserve.engine.api.text_model import TextModel
from gemmserve.engine.errors import GemmserveError, invalid, shorten
from gemmserve.engine.images.stored import image_card_of
from gemmserve.engine.settings import EngineSettings
from gemmserve.engine.store.catalog import Catalog
from gemmserve.engine.store.names import NAME_PATTERN, check_reference
from gemmserve.engine.store.record import Record
from gemmserve.engine.text.card import Task
from gemmserve.engine.text.stored import card_of

_MOST_NAMED = 16  # in a message
_MOST_FOUND = 1024
_IS_NAME = re.compile(NAME_PATTERN).fullmatch


class TextModels:
    """A `reference` is a stored name, perhaps pinned, or the id that a model was pushed from.

    None stands for the only model that fits the task, and a `task` of None for any task.
    """

    def __init__(self, catalog: Catalog, limits: EngineSettings, budget: int) -> None:
        """`budget` is the most tokens that any device wants in a run."""
        self._catalog = catalog
        self._limits = limits
        self._budget = budget
        self._models: dict[Record, TextModel] = {}
        # Each is good until its time, as a look through the store's names may have decided it.
        self._found: dict[tuple[str | None, Task | None], tuple[TextModel, float]] = {}

    def known(self, reference: str | None, task: Task | None) -> TextModel | None:
        """What `find` would give, if that needs no call to the store."""
        model, until = self._found.get((reference, task), (None, 0.0))
        return model if model and model.record.current and time.monotonic() < until else None

    def find(self, reference: str | None, task: Task | None) -> TextModel:
        if not isinstance(reference, str | None):
            raise invalid("model", "must be a string")
        reference = reference and reference.strip()  # spaces could make a key of any size
        if model := self.known(reference, task):
            return model
        found, until = self._found, math.inf
        if (model := self._named(reference)) is None:
            until = time.monotonic() + self._limits.store_refresh
            model = self._search(reference, task)
        if not _fits(model, task):
            raise invalid("model", f"{model.name} cannot {task}; use it to {model.card.task}")
        if len(found) >= _MOST_FOUND:
            found.clear()
        found[reference, task] = model, until
        return model

    def all(self) -> list[TextModel]:
        """By name. This reads the store, and passes over a model that cannot be read."""
        models = []
        for name in self._catalog.names():
            try:
                models.append(self.of(self._catalog.get(name)))
            except GemmserveError as error:
                if error.code == "store_down":
                    raise
        return [model for model in models if model]

    def of(self, record: Record) -> TextModel | None:
        """None for a model that takes tensors."""
        model = self._models.get(record)
        if model is None and (card := card_of(record)):
            model = TextModel(record, card, self._limits, self._budget)
            model = self._models.setdefault(record, model)
            if not record.current:  # it was retired meanwhile
                self.retire(record)
        return model

    def retire(self, record: Record) -> None:
        self._models.pop(record, None)
        self.search_anew()

    def search_anew(self) -> None:
        """Called when a name has come or gone."""
        self._found = {}

    def _named(self, reference: str | None) -> TextModel | None:
        if reference is None or not _IS_NAME(reference.partition("@")[0]):
            return None
        try:
            record, _ = self._catalog.resolve(check_reference(reference, "model"), "model")
        except GemmserveError as error:
            if error.code != "not_found":
                raise
            return None
        if (model := self.of(record)) is None:
            if image_card_of(record):
                cure = f"send them as images=, or to /models/{record.name}/classify or /embed"
                raise invalid("model", f"{record.name} takes images, not texts; {cure}")
            raise invalid("model", f"{record.name} takes tensors, not texts; use infer")
        return model

    def _search(self, reference: str | None, task: Task | None) -> TextModel:
        try:
            models = self.all()
        except GemmserveError:  # the store is down, and what was found before goes on serving
            if (before := self._found.get((reference, task))) is None:
                raise
            return before[0]
        fitting = [model for model in models if _fits(model, task)]
        if reference is None:
            chosen = [model for model in fitting if model.card.task == task] or fitting
        else:
            chosen = [model for model in models if _is_from(model, reference)]
        if len({model.digest for model in chosen}) == 1:
            return chosen[0]
        if chosen:
            if reference is None:
                raise invalid("model", f"is missing; name one of {_names(chosen)}", "missing_field")
            raise invalid("model", f"is the source of several models; name one of {_names(chosen)}")
        wanted = f"named {shorten(reference)}" if reference is not None else f"to {task or 'use'}"
        cure = f"use one of {_names(fitting)}" if fitting else "add one with gemmserve push"
        raise GemmserveError(f"there is no text model {wanted}; {cure}", "not_found", "model")


def _fits(model: TextModel, task: Task | None) -> bool:
    """A reranker is a classifier with one label."""
    return task in (None, model.card.task) or (task, model.card.task) == ("classify", "rerank")


def _is_from(model: TextModel, reference: str) -> bool:
    """The hub's ids may be typed in any letter case."""
    source, revision = model.card.source, model.card.revision
    ids = (source.lower(), f"{source}@{revision}".lower()) if source else ()
    return reference.lower() in ids


def _names(models: list[TextModel]) -> str:
    names = [model.name for model in models]
    return ", ".join(names[:_MOST_NAMED]) + ", …" * (len(names) > _MOST_NAMED)
