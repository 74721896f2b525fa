"""Measures what int8 costs a model on the probe texts, and keeps in float32 what must stay so."""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import replace
from functools import partial

import numpy as np

from gemmserve.engine.graph.graph import Graph
from gemmserve.engine.graph.model import Model
from gemmserve.engine.importers.hub.fallback import choose_products
from gemmserve.engine.importers.hub.int8 import ordered_sum, with_int8
from gemmserve.engine.quantizer.runner import LIMITS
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


def int8_products(
    trials: Trials, probes: Tokens, products: list[str], forced: bool
) -> tuple[list[str], Fidelity | None]:
    """As many as leave the model faithful, or if they are `forced`, all."""
    choice = choose_products(
        products,
        partial(trials.errors, probes, trials.run(probes)),
        partial(_harms, trials, probes, products),
        None if forced else partial(_is_faithful, embeds=trials.embeds),
    )
    return (choice.int8, _fidelity(choice.errors, trials.embeds)) if choice else ([], None)


def _harms(trials: Trials, probes: Tokens, products: list[str], errors: Array) -> dict[str, float]:
    """Only short probes are run, since each product takes a run of its own."""
    texts = list(probes.split(1))
    short = np.flatnonzero(probes.lengths <= max(_TOKENS_TO_RANK_BY // 3, probes.lengths.min()))
    worst = Tokens.joined([texts[index] for index in sorted(short, key=lambda i: -errors[i])])
    sample = next(worst.split(_TOKENS_TO_RANK_BY))
    exact = trials.run(sample)
    return {name: math.fsum(trials.errors(sample, exact, [name])) for name in products}


def _is_faithful(errors: Array, embeds: bool) -> bool:
    if embeds:
        return math.fsum(errors) / len(errors) <= _MOST_MEAN_LOSS and errors.max() <= _MOST_LOSS
    return bool(errors.max() <= _MOST_SCORE_ERROR)


def _fidelity(errors: Array, embeds: bool) -> Fidelity:
    mean, worst = math.fsum(errors) / len(errors), float(errors.max())
    if embeds:
        return Fidelity(mean_cosine=round(1 - mean, 6), worst_cosine=round(1 - worst, 6))
    return Fidelity(worst_score_error=round(worst, 6))
