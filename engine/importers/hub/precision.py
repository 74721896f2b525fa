"""Measures what int8 costs a model on the probe texts, and keeps in float32 what must stay so."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gemmserve.engine.graph.graph import Graph
from gemmserve.engine.graph.model import Model
from gemmserve.engine.graph.refusals import unsupported
from gemmserve.engine.importers.hub.int8 import ordered_sum, with_int8
from gemmserve.engine.settings import EngineSettings
from gemmserve.engine.text.card import Fidelity
from gemmserve.engine.text.lowering import fixed_program
from gemmserve.engine.text.tokens import Tokens
from gemmserve.engine.text.vectors import cosines
from gemmserve.kernels.backend import Backend, KeepingCache, NotFiniteError
from gemmserve.kernels.buffers import Array

# Faithful is a mean cosine of 0.9995 and none under 0.998, or scores within 0.05. Real texts are
# many more than the probes, so their worst is worse: the probes must keep well within that.
_MOST_MEAN_LOSS, _MOST_LOSS, _MOST_SCORE_ERROR = 0.0005, 0.0015, 0.025
_TOKENS_TO_RANK_BY = 96
_TOKENS_AT_ONCE = 384  # where every product's input is kept
_MOST_WIDENED = 0.5  # beyond this share of the products, little speed is left to gain
# These are not the server's limits, on which a model's digest must not depend.
LIMITS = EngineSettings.model_validate({"max_scratch_size": 1 << 34, "max_operations": 1e15})


class Choice(NamedTuple):
    int8: list[str]  # products
    fidelity: Fidelity | None


class Trials:
    """Runs a graph with some of its products in int8. Its last output is the one that counts."""

    def __init__(self, graph: Graph, backend: Backend) -> None:
        self._graph = graph
        self._backend = backend
        self._packed = KeepingCache()
        self.embeds = len(graph.outputs) == 1

    def run(self, tokens: Tokens, int8: Collection[str] = ()) -> Array:
        return self._outputs(with_int8(self._graph, int8), tokens)[-1]

    def input_powers(self, tokens: Tokens, products: Collection[str]) -> dict[str, Array]:
        """By product, the sum over texts of the mean square of each channel of its input."""
        inputs = {n.output: n.input(0) for n in self._graph.nodes if n.output in products}
        graph = replace(self._graph, outputs=dict.fromkeys(inputs.values()))
        powers = dict.fromkeys(graph.outputs, np.zeros(()))
        for part in tokens.split(_TOKENS_AT_ONCE):
            shares = np.repeat(1 / part.lengths, part.lengths)[:, None]
            for name, rows in zip(powers, self._outputs(graph, part), strict=True):
                powers[name] = powers[name] + ordered_sum(shares * rows * rows)
        return {product: powers[name] for product, name in inputs.items()}

    def _outputs(self, graph: Graph, tokens: Tokens) -> list[Array]:
        model = Model(graph, LIMITS)
        program = fixed_program(model, LIMITS, len(tokens.tokens), len(tokens.lengths))
        return self._backend.compile(program, self._packed).run(tokens)

    def errors(self, tokens: Tokens, exact: Array, int8: Collection[str]) -> Array:
        """For each text: 1 less its cosine, or the largest error of its scores."""
        try:
            results = self.run(tokens, int8)
        except NotFiniteError:  # float16 has overflowed
            return np.full(len(exact), np.inf)
        if self.embeds:
            return 1 - cosines(results, exact)
        return np.asarray(np.abs(results.astype(np.float64) - exact).max(axis=1))


def choose_products(trials: Trials, probes: Tokens, products: list[str], faithful: bool) -> Choice:
    """All of them, or if the result must be `faithful`, as many as leave it so."""
    exact = trials.run(probes)
    errors = trials.errors(probes, exact, products)
    if not faithful and np.isinf(errors).any():
        raise unsupported("the model's numbers are too large for int8; use the precision auto")
    if not faithful or _is_faithful(errors, trials.embeds):
        return Choice(products, _fidelity(errors, trials.embeds))
    for int8 in ever_fewer(products, _by_harm(trials, probes, errors, products)):
        errors = trials.errors(probes, exact, int8)
        if _is_faithful(errors, trials.embeds):
            return Choice(int8, _fidelity(errors, trials.embeds))
    return Choice([], None)


def ever_fewer(products: list[str], worst_first: list[str]) -> Iterator[list[str]]:
    """The products to try in int8: all but the worst one, then all but the worst two, four, …"""
    count = 1
    while count <= _MOST_WIDENED * len(products):
        yield [name for name in products if name not in worst_first[:count]]
        count *= 2


def _by_harm(trials: Trials, probes: Tokens, errors: Array, products: list[str]) -> list[str]:
    """The worst first, by what each does alone to the short probes that fared worst."""
    texts = list(probes.split(1))
    short = np.flatnonzero(probes.lengths <= max(_TOKENS_TO_RANK_BY // 3, probes.lengths.min()))
    worst = Tokens.joined([texts[index] for index in sorted(short, key=lambda i: -errors[i])])
    sample = next(worst.split(_TOKENS_TO_RANK_BY))
    exact = trials.run(sample)
    harm = {name: math.fsum(trials.errors(sample, exact, [name])) for name in products}
    return sorted(products, key=lambda name: -harm[name])


def _is_faithful(errors: Array, embeds: bool) -> bool:
    if embeds:
        return math.fsum(errors) / len(errors) <= _MOST_MEAN_LOSS and errors.max() <= _MOST_LOSS
    return bool(errors.max() <= _MOST_SCORE_ERROR)


def _fidelity(errors: Array, embeds: bool) -> Fidelity:
    mean, worst = math.fsum(errors) / len(errors), float(errors.max())
    if embeds:
        return Fidelity(mean_cosine=round(1 - mean, 6), worst_cosine=round(1 - worst, 6))
    return Fidelity(worst_score_error=round(worst, 6))
