"""Measures a quantized graph against its float32 original, and finds the layers to blame."""

from __future__ import annotations

import heapq
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from gemmserve.engine.fidelity.difference import Difference
from gemmserve.kernels.buffers import Array

Results = Mapping[str, Array]  # for one input

_WORST_LAYERS = 5
_WORST_INPUTS = 3
_LARGEST_ERROR = 10.0  # JSON has no infinity


class Verdict(NamedTuple):
    error: float  # of the worst output
    same_top_class: int | None  # inputs, if the first output is rows of scores
    worst_inputs: list[int]


def judge(results: Iterable[Results], references: Iterable[Results]) -> Verdict:
    whole, each, agreeing = _Outputs(), [], []
    for result, reference in zip(results, references, strict=True):
        whole.add(result, reference)
        each.append(_Outputs().add(result, reference).error)
        name, scores = next(iter(reference.items()))
        if scores.dtype.kind == "f" and scores.ndim == 2 and scores.shape[1] > 1:
            agreeing.append(np.array_equal(result[name].argmax(1), scores.argmax(1)))
    worst = sorted(range(len(each)), key=lambda index: -each[index])[:_WORST_INPUTS]
    return Verdict(whole.error, sum(agreeing) if agreeing else None, worst)


class _Outputs:
    def __init__(self) -> None:
        self._reals: dict[str, Difference] = defaultdict(Difference)
        self._integers: dict[str, Difference] = defaultdict(Difference)

    def add(self, result: Results, reference: Results) -> _Outputs:
        for name, exact in reference.items():
            differences = self._reals if exact.dtype.kind == "f" else self._integers
            differences[name].add(result[name], exact)
        return self

    @property
    def error(self) -> float:
        """Integers are labels or places, right or wrong. They count only if there are no reals."""
        errors = [one.error for one in self._reals.values()]
        errors = errors or [math.sqrt(one.unequal / one.count) for one in self._integers.values()]
        return min(max(errors), _LARGEST_ERROR)


def worst_layers(
    layers: Sequence[str], error_of: Callable[[Sequence[str]], float]
) -> list[tuple[str, float]]:
    """Those that do most harm when they alone are quantized, each with the error that it causes.

    A run of layers does at least about the harm of its worst. So only the worst runs are halved,
    which spares a deep network a trial of each layer.
    """
    if len(layers) == 1:
        return [(layers[0], error_of(layers))]
    runs, found = [(-_LARGEST_ERROR, 0, len(layers))], list[tuple[str, float]]()
    while runs and len(found) < _WORST_LAYERS:
        negated, start, end = heapq.heappop(runs)
        if end - start == 1:
            found.append((layers[start], -negated))
            continue
        middle = (start + end) // 2
        for first, last in (start, middle), (middle, end):
            heapq.heappush(runs, (-error_of(layers[first:last]), first, last))
    return sorted(found, key=lambda pair: -pair[1])
