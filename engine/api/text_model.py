"""A stored text model, and the requests that it takes. Every transport comes through here.

A method checks a request and tokenizes it, which blocks. Whoever called it then runs the job.
`field` is what errors call the texts, and `first_index` the number that they give the first.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

import numpy as np

from gemmserve.engine.compile.plan import Plan
from gemmserve.engine.errors import GemmserveError, invalid, shorten
from gemmserve.engine.runtime.text_job import TextJob
from gemmserve.engine.runtime.text_plans import TextPlans
from gemmserve.engine.settings import EngineSettings
from gemmserve.engine.store.record import Record
from gemmserve.engine.tensors.tensor import is_whole
from gemmserve.engine.text.card import TextCard
from gemmserve.engine.text.requests import (
    MOST_REQUEST_CHARACTERS,
    MOST_REQUEST_TOKENS,
    MOST_TEXTS,
    Prediction,
    Ranked,
    best_first,
    characters,
)
from gemmserve.engine.text.shortening import Side
from gemmserve.engine.text.stored import tokenizer_of
from gemmserve.engine.text.tokens import Tokens, check_texts
from gemmserve.engine.text.vectors import cosines, normalized
from gemmserve.kernels.buffers import Array

if TYPE_CHECKING:
    from tokenizers import Encoding

Result = TypeVar("Result")

_MOST_CHARACTERS_TO_TOKENIZE = 1 << 18  # each token's description takes a few hundred bytes


@dataclass(frozen=True, slots=True)
class TextOptions:
    """What every task takes. None means the model's own choice."""

    prompt_name: str | None = None
    truncate: bool | None = None
    truncation_direction: Side = "right"
    device: str | None = None

    def __post_init__(self) -> None:
        _check_flag(self.truncate, "truncate")
        if self.truncation_direction not in ("right", "left"):
            raise invalid("truncation_direction", "must be right or left")
        for field in "prompt_name", "device":
            if not isinstance(getattr(self, field), str | None):
                raise invalid(field, "must be a string")


@dataclass(frozen=True, slots=True)
class TextWork(Generic[Result]):
    job: TextJob  # its `tokens` are the request's count
    convert: Callable[[list[Array]], Result]

    def finish(self) -> Result:
        """Once the job is done: its result, or its error."""
        if self.job.error is not None:
            raise self.job.error
        return self.convert(self.job.outputs)


class Scores(NamedTuple):
    """Each is float32 [texts, labels]."""

    logits: Array
    scores: Array


class TextModel:
    """Any number of threads may share one. It loads nothing until it is used."""

    def __init__(self, record: Record, card: TextCard, limits: EngineSettings, budget: int) -> None:
        """`budget` is the most tokens that any device wants in a run."""
        self.record = record
        self.name = record.name
        self.digest = record.digest
        self.card = card
        self.is_loaded = False  # once it is, a short request is checked and tokenized quickly
        self._limits = limits
        self._budget = budget
        self._plans: TextPlans | None = None
        self._loading = threading.Lock()

    def embed(
        self,
        texts: Sequence[str],
        options: TextOptions,
        *,
        dimensions: int | None = None,
        normalize: bool | None = None,
        field: str = "texts",
        first_index: int = 0,
    ) -> TextWork[Array]:
        """float32 [texts, dimensions], which are cut before they are normalized."""
        width = self.width(dimensions)
        _check_flag(normalize, "normalize")
        finish = (
            normalized if (self.card.normalize if normalize is None else normalize) else np.array
        )
        tokens = self._encode(_strings(texts, field, first_index), options, field, first_index)
        return self._work(tokens, options, lambda outputs: finish(outputs[0][:, :width]))

    def similarity(
        self,
        source: str,
        texts: Sequence[str],
        options: TextOptions,
        *,
        source_field: str = "source",
        field: str = "texts",
    ) -> TextWork[list[float]]:
        """The cosine of each text's embedding with the source's."""
        with _without_index(source_field):
            first = self._encode(_strings([source], source_field), options, source_field)
        tokens = Tokens.joined([first, self._encode(_strings(texts, field), options, field)])

        def convert(outputs: list[Array]) -> list[float]:
            return list(map(float, cosines(outputs[0][1:], outputs[0][:1]).astype(np.float32)))

        return self._work(tokens, options, convert)

    def rerank(
        self,
        query: str,
        texts: Sequence[str],
        options: TextOptions,
        *,
        raw_scores: bool = False,
        field: str = "texts",
        first_index: int = 0,
    ) -> TextWork[list[Ranked]]:
        """All of the texts, best first."""
        chosen = _scores_output(raw_scores)
        with _without_index("query"):
            check_texts(_strings([query], "query"), "query")
        pairs = [(query, text) for text in _strings(texts, field, first_index)]

        def convert(outputs: list[Array]) -> list[Ranked]:
            scores = enumerate(outputs[chosen][:, 0].tolist(), first_index)
            return best_first(Ranked(*pair) for pair in scores)

        return self._work(self._encode(pairs, options, field, first_index), options, convert)

    def classify(
        self,
        texts: Sequence[str | Sequence[str]],
        options: TextOptions,
        *,
        raw_scores: bool = False,
        field: str = "texts",
        first_index: int = 0,
    ) -> TextWork[list[list[Prediction]]]:
        """For each text or pair, every label, best first."""
        chosen = _scores_output(raw_scores)
        _check_count(texts, field)
        items = [tuple(one) if isinstance(one, list | tuple) else one for one in texts]
        for index, item in enumerate(items, first_index):
            if isinstance(item, tuple) and len(item) != 2:
                raise invalid(f"{field}.{index}", "must be a string, or a pair of them")

        def convert(outputs: list[Array]) -> list[list[Prediction]]:
            rows = (map(Prediction, self.card.labels, row) for row in outputs[chosen].tolist())
            return [sorted(row, key=lambda one: -one.score) for row in rows]

        return self._work(self._encode(items, options, field, first_index), options, convert)

    def score(
        self, texts: Sequence[str | tuple[str, str]], options: TextOptions, field: str = "texts"
    ) -> TextWork[Scores]:
        """What `rerank` and `classify` sort, in the order of the texts or pairs."""
        _check_count(texts, field)
        return self._work(self._encode(texts, options, field), options, Scores._make)

    def tokenize(
        self,
        texts: Sequence[str],
        *,
        prompt_name: str | None = None,
        add_special_tokens: bool = True,
        field: str = "texts",
    ) -> list[tuple[str, Encoding]]:
        """Each text with its prompt, and all of its tokens. This needs no job."""
        tokenizer = tokenizer_of(self.record)
        prompt = tokenizer.prompt(prompt_name)
        _check_size(_strings(texts, field), prompt, field, _MOST_CHARACTERS_TO_TOKENIZE)
        check_texts(texts, field)
        prompted = [prompt + text for text in texts]
        return [(text, tokenizer.tokenize(text, add_special_tokens)) for text in prompted]

    def width(self, dimensions: int | None) -> int:
        """Of the embeddings for a request with these `dimensions`."""
        most = self.card.dimensions
        if dimensions is not None and not (is_whole(dimensions) and 0 < dimensions <= most):
            raise invalid("dimensions", f"must be a whole number from 1 to {most} for {self.name}")
        return dimensions or most

    def load(self) -> list[Plan]:
        """Reads all that a request would, and gives a plan for each of its programs."""
        tokenizer_of(self.record)
        plans = [self.plans.get(capacity, 1) for capacity in self.plans.capacities]
        self.is_loaded = True
        return plans

    @property
    def plans(self) -> TextPlans:
        if self._plans is None:
            with self._loading:
                arguments = self.record, self._limits, self.card.max_tokens, self._budget
                self._plans = self._plans or TextPlans(*arguments)
        return self._plans

    def _encode(
        self, texts: Sequence[Any], options: TextOptions, field: str, first_index: int = 0
    ) -> Tokens:
        tokenizer = tokenizer_of(self.record)
        prompt = tokenizer.prompt(options.prompt_name)
        _check_size(texts, prompt, field, MOST_REQUEST_CHARACTERS, first_index)
        tokens = tokenizer.encode(
            texts,
            field,
            prompt=prompt,
            truncate=options.truncate,
            side=options.truncation_direction,
            first_index=first_index,
        )
        if len(tokens.tokens) > MOST_REQUEST_TOKENS:
            raise _too_much(field, len(tokens.tokens), "tokens", MOST_REQUEST_TOKENS)
        return tokens

    def _work(
        self, tokens: Tokens, options: TextOptions, convert: Callable[[list[Array]], Result]
    ) -> TextWork[Result]:
        # It becomes a key of the plans before the manager checks it, so it must be small.
        device = shorten((options.device or "auto").strip().lower())
        return TextWork(TextJob(self.plans, tokens, device), convert)


def _strings(texts: Sequence[str], field: str, first_index: int = 0) -> Sequence[str]:
    _check_count(texts, field)
    for index, text in enumerate(texts, first_index):
        if not isinstance(text, str):
            raise invalid(f"{field}.{index}", "must be a string")
    return texts


def _check_count(texts: Sequence[object], field: str) -> None:
    if len(texts) > MOST_TEXTS:
        raise _too_much(field, len(texts), "texts", MOST_TEXTS)


def _check_size(
    texts: Sequence[Any], prompt: str, field: str, most: int, first_index: int = 0
) -> None:
    sizes = [len(prompt) + characters(text) for text in texts]
    if sum(sizes) > most:
        longest = sizes.index(max(sizes))  # if it is too long by itself, that is the better message
        check_texts([texts[longest]], field, first_index + longest)
        raise _too_much(field, sum(sizes), "characters, with any prompt or query in each", most)


def _too_much(field: str, count: int, unit: str, most: int) -> GemmserveError:
    complaint = f"holds {count} {unit}, over the limit of {most}; send less at once"
    return invalid(field, complaint, "too_large")


def _check_flag(value: object, field: str) -> None:
    if not isinstance(value, bool | np.bool_ | None):
        raise invalid(field, "must be true or false")


def _scores_output(raw_scores: bool) -> int:
    """The place of the logits among a model's outputs, or of the scores."""
    _check_flag(raw_scores, "raw_scores")
    return 0 if raw_scores else 1


@contextmanager
def _without_index(field: str) -> Iterator[None]:
    """For a field that holds one text, which was checked as a list of one."""
    try:
        yield
    except GemmserveError as error:
        if error.field != f"{field}.0":
            raise
        raise invalid(field, str(error).removeprefix(f"{field}.0 "), error.code) from None
