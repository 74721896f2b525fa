"""Makes a vision transformer's products int8 by the recipe of text models, if it stays faithful."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from gemmserve.engine.graph.graph import Graph
from gemmserve.engine.images.card import ImageCard, ImageFidelity
from gemmserve.engine.images.front import as_input
from gemmserve.engine.importers.hub.fallback import choose_products
from gemmserve.engine.importers.hub.image_network import EMBEDDING, INPUT
from gemmserve.engine.importers.hub.image_probes import probe_images
from gemmserve.engine.importers.hub.int8 import add_int8_weights, ordered_sum, with_int8
from gemmserve.engine.quantizer.runner import Runner
from gemmserve.engine.text.vectors import cosines
from gemmserve.kernels.backend import Backend, KeepingCache, NotFiniteError
from gemmserve.kernels.buffers import Array

_PROBES = 4  # to balance by, and as many others to judge by
# Faithful is a cosine of 0.995 on any photo. The probes are few, and must keep well within that.
MOST_LOSS = 0.003


def quantize_products(
    graph: Graph, card: ImageCard, products: list[str], forced: bool, backend: Backend
) -> tuple[Graph, ImageCard]:
    """As many as leave the model faithful, or if they are `forced`, all."""
    trials = _Trials(graph, backend)
    shape = card.preprocessing.shape
    samples, probes = (as_input(probe_images(_PROBES, shape, seed), card) for seed in (0, 1))
    add_int8_weights(graph, trials.input_powers(samples, products), backend)
    exact = trials.embeddings(probes, ())

    def harms(losses: Array) -> dict[str, float]:
        worst = [int(losses.argmax())]
        return {name: trials.losses(probes[worst], exact[worst], [name])[0] for name in products}

    is_faithful = None if forced else lambda losses: losses.max() <= MOST_LOSS
    choice = choose_products(products, partial(trials.losses, probes, exact), harms, is_faithful)
    if not choice:
        return graph, card
    int8, losses = choice
    widened = tuple(name for name in products if name not in int8)
    mean, most = math.fsum(losses) / len(losses), float(losses.max())
    found = {
        "precision": "mixed" if widened else "int8",
        "widened": widened,
        "fidelity": ImageFidelity(mean_cosine=round(1 - mean, 6), worst_cosine=round(1 - most, 6)),
    }
    return with_int8(graph, int8), card.model_copy(update=found)


class _Trials:
    def __init__(self, graph: Graph, backend: Backend) -> None:
        self._graph = graph
        self._backend = backend
        self._packed = KeepingCache()

    def input_powers(self, images: Array, products: Collection[str]) -> dict[str, Array]:
        """By product, the sum over images of the mean square of each channel of its input."""
        inputs = {n.output: n.input(0) for n in self._graph.nodes if n.output in products}
        powers = dict.fromkeys(inputs.values(), np.zeros(()))
        for results in self._run(images, (), list(powers)):
            for name, result in results.items():
                rows = result.reshape(-1, result.shape[-1]).astype(np.float64)
                powers[name] = powers[name] + ordered_sum(rows * rows) / len(rows)
        return {product: powers[name] for product, name in inputs.items()}

    def embeddings(self, images: Array, int8: Collection[str]) -> Array:
        return np.concatenate([one[EMBEDDING] for one in self._run(images, int8, [EMBEDDING])])

    def losses(self, images: Array, exact: Array, int8: Collection[str]) -> Array:
        """For each image, 1 less its cosine."""
        try:
            return 1 - cosines(self.embeddings(images, int8), exact)
        except NotFiniteError:  # float16 has overflowed
            return np.full(len(exact), np.inf)

    def _run(
        self, images: Array, int8: Collection[str], names: list[str]
    ) -> Iterator[dict[str, Array]]:
        """The named tensors for one image after another."""
        graph = replace(with_int8(self._graph, int8), outputs=dict.fromkeys(names))
        runner = Runner(graph, names, self._backend, self._packed)
        return (runner.run({INPUT: one[None]}) for one in images)
