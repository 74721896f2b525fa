"""Quantizes a graph: observes its float32 on some inputs, and judges the result on the others."""

from __future__ import annotations

import logging
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial

import numpy as np

from gemmserve.engine.errors import GemmserveError, invalid, suggest
from gemmserve.engine.fidelity.difference import pairwise_sum
from gemmserve.engine.fidelity.samples import Sample, SampleReader, Samples
from gemmserve.engine.graph.graph import Graph
from gemmserve.engine.graph.model import Model
from gemmserve.engine.graph.passes.constants import fold_constants
from gemmserve.engine.graph.passes.norms import fold_norms
from gemmserve.engine.graph.refusals import quoted
from gemmserve.engine.images.card import ImageCard
from gemmserve.engine.images.front import with_pixels
from gemmserve.engine.quantizer.balancing import (
    balanced,
    choose_factors,
    find_groups,
    with_true_values,
)
from gemmserve.engine.quantizer.holdout import hold_out
from gemmserve.engine.quantizer.judging import Verdict, judge, worst_layers
from gemmserve.engine.quantizer.layers import Layer, find_layers, fold_biases
from gemmserve.engine.quantizer.ranges import Range
from gemmserve.engine.quantizer.report import CalibrationReport
from gemmserve.engine.quantizer.rewriting import Calibration, quantized_graph
from gemmserve.engine.quantizer.runner import LIMITS, Runner, copy_of
from gemmserve.engine.quantizer.saturation import Saturation
from gemmserve.engine.quantizer.selection import Selection, select_nodes
from gemmserve.engine.quantizer.widening import layers_to_widen
from gemmserve.kernels.backend import Backend, KeepingCache, NotFiniteError
from gemmserve.kernels.buffers import FLOAT32, Array
from gemmserve.kernels.cpu import CpuBackend, default_float_mode

log = logging.getLogger("gemmserve")

_TRIED = 50  # inputs, which are enough to show whether a network takes 8 bits badly

MakeRunner = Callable[[Graph, Iterable[str]], Runner]  # its runners share their packed weights


def quantize(
    graph: Graph,
    card: ImageCard | None,
    inputs: Samples,
    keep_float: Collection[str] = (),
    may_widen: bool = True,
) -> tuple[Graph, CalibrationReport]:
    """If it `may_widen`, more layers than those in `keep_float` may stay float32."""
    with default_float_mode(), closing(CpuBackend()) as backend, ExitStack() as stack:
        Model(copy_of(graph), LIMITS).interface  # noqa: B018 (raises if it cannot run at all)
        samples, graph = SampleReader(graph, card, stack).read(inputs), _simplified(graph)
        layers = _chosen_layers(graph, keep_float)
        shown, held_out = (_preprocessed(part, graph, card, backend) for part in hold_out(samples))
        log.info("Calibrating on %d inputs…", len(shown))
        judged = [*graph.outputs, *([card.embedding] if card and card.embedding else [])]
        factors = _balance(graph, select_nodes(graph, layers, judged), judged, shown, backend)
        even = balanced(graph, find_layers(graph), factors)
        selection = select_nodes(even, _chosen_layers(even, keep_float), judged)
        calibration = _observe(even, selection, shown, backend)
        runner = partial(Runner, backend=backend, packed=KeepingCache())
        widened = _widen(even, calibration, judged, shown[:_TRIED], runner) if may_widen else []
        calibration = calibration.without(widened, even, judged)
        named = [name if name.isprintable() else layers[name].node.label for name in widened]
        log.info("Judging it on %d more…", len(held_out))
        verdict, worst = _assess(even, calibration, judged, held_out, runner)
    return with_true_values(quantized_graph(even, calibration), factors), CalibrationReport(
        calibrated_on=len(shown),
        held_out=len(held_out),
        fidelity=round(max(1 - verdict.error * verdict.error, 0), 6),
        same_top_class=verdict.same_top_class,
        int8_layers=len(calibration.selection.layers),
        kept_float=tuple(sorted({*keep_float, *named})),
        worst_layers=tuple((name, round(error, 6)) for name, error in worst),
    )


def _simplified(graph: Graph) -> Graph:
    """Each layer has its norm and its bias within it, and the name of the last of them."""
    graph = copy_of(graph)
    graph.sort()
    for simplify in (fold_constants, fold_biases, fold_norms):
        graph.nodes = graph.needed_for(graph.outputs)
        simplify(graph)
    graph.nodes = graph.needed_for(graph.outputs)
    return graph


def _chosen_layers(graph: Graph, keep_float: Collection[str]) -> dict[str, Layer]:
    if not (layers := find_layers(graph)):
        complaint = "needs a model with convolutions or matrix products of float32 weights"
        raise invalid("calibrate", f"{complaint}; leave it out if the model is quantized already")
    for name in keep_float:
        if name not in layers:
            cure = suggest(name, filter(str.isprintable, layers))
            raise invalid("keep_float", f"names {quoted(name)}, which is not a layer; {cure}")
    if not (chosen := {name: one for name, one in layers.items() if name not in keep_float}):
        raise invalid("keep_float", "names every layer; for float32, leave out calibrate")
    return chosen


def _preprocessed(
    samples: list[Sample], graph: Graph, card: ImageCard | None, backend: Backend
) -> list[Sample]:
    """Pixels become the model's own input, by the steps that a server runs."""
    if not card:
        return samples
    front = replace(with_pixels(graph, card), outputs={card.input: None})
    runner = Runner(front, front.outputs, backend)

    def load(sample: Sample) -> dict[str, Array]:
        return runner.run(sample.load())

    return [Sample(one.label, partial(load, one)) if one.is_pixels else one for one in samples]


def _runs(runner: Runner, samples: Iterable[Sample]) -> Iterator[dict[str, Array]]:
    for sample in samples:
        try:
            yield runner.run(sample.load())
        except NotFiniteError as error:
            raise _not_finite(sample, str(error)) from None


def _not_finite(sample: Sample, tensor: str) -> GemmserveError:
    cure = "leave that input out, or name the layer that reads it in keep_float"
    return invalid("calibrate", f"has {sample.label}, for which {tensor} is not finite; {cure}")


def _finite_runs(runner: Runner, samples: Sequence[Sample]) -> Iterator[dict[str, Array]]:
    for sample, tensors in zip(samples, _runs(runner, samples), strict=True):
        for name, values in tensors.items():
            if not np.isfinite(values).all():
                raise _not_finite(sample, quoted(name))
        yield tensors


def _by_channel(values: Array, axis: int) -> Array:
    return np.moveaxis(values, axis, 0).reshape(values.shape[axis], -1)


def _balance(
    graph: Graph,
    selection: Selection,
    fixed: Collection[str],
    samples: Sequence[Sample],
    backend: Backend,
) -> dict[str, Array]:
    """The factors of each tensor whose channels can be balanced."""
    groups = find_groups(graph, find_layers(graph), fixed)
    axes = {name: one.axis for one in groups for name in one.tensors if name in selection.ranges}
    peaks, positions = dict.fromkeys(axes, np.zeros((), FLOAT32)), dict.fromkeys(axes, 1)
    saturation = Saturation(graph, axes)
    for tensors in _finite_runs(Runner(graph, saturation.needs, backend), samples) if axes else ():
        for name, axis in axes.items():
            rows = _by_channel(saturation.clipped(name, tensors), axis)
            peaks[name] = np.maximum(peaks[name], np.maximum(rows.max(axis=1), -rows.min(axis=1)))
            positions[name] = max(positions[name], rows.shape[1])
    factors = ((group, choose_factors(group, peaks, positions)) for group in groups)
    return {name: one for group, one in factors if one.max() > 1 for name in group.tensors}


def _observe(
    graph: Graph, selection: Selection, samples: Sequence[Sample], backend: Backend
) -> Calibration:
    ranges = {name: Range() for name in sorted(set(selection.ranges.values()))}
    layers, saturation = selection.layers, Saturation(graph, ranges)
    inputs = {name: (one.node.input(0), one.channels_axis) for name, one in layers.items()}
    means = dict.fromkeys(inputs.values(), np.zeros(()))  # by tensor and the axis of its channels
    runner = Runner(graph, [*saturation.needs, *(name for name, _ in means)], backend)
    for tensors in _finite_runs(runner, samples):
        for name, seen in ranges.items():
            seen.add(saturation.clipped(name, tensors))
        for name, axis in means:
            rows = _by_channel(tensors[name], axis)
            share = pairwise_sum(rows) / (rows.shape[1] * len(samples))
            means[name, axis] = means[name, axis] + share
    found = {name: seen.levels() for name, seen in ranges.items()}
    levels = {name: found[owner] for name, owner in selection.ranges.items()}
    weights = {
        name: layer.quantized(levels[layer.node.input(0)].scale, means[inputs[name]])
        for name, layer in layers.items()
    }
    return Calibration(selection, levels, weights)


def _widen(
    graph: Graph,
    calibration: Calibration,
    judged: Sequence[str],
    samples: Sequence[Sample],
    runner: MakeRunner,
) -> list[str]:
    """The layers to leave in float32, tried on the inputs that fare worst without that."""
    layers = calibration.selection.layers
    exact, rounded = runner(graph, judged), runner(quantized_graph(graph, calibration), judged)
    hardest = [
        samples[i] for i in judge(_runs(rounded, samples), _runs(exact, samples)).worst_inputs
    ]
    references = list(_runs(exact, hardest))

    def error_without(names: Sequence[str]) -> float:
        mixed = quantized_graph(graph, calibration.without(names, graph, judged))
        return judge(_runs(runner(mixed, judged), hardest), references).error

    results = runner(graph, layers).run(hardest[0].load())
    work = {name: layer.multiplications(results[name].size) for name, layer in layers.items()}
    return layers_to_widen(work, error_without)


def _assess(
    graph: Graph,
    calibration: Calibration,
    judged: Sequence[str],
    samples: Sequence[Sample],
    runner: MakeRunner,
) -> tuple[Verdict, list[tuple[str, float]]]:
    """The worst layers are those for the inputs that fared worst."""
    exact, rounded = runner(graph, judged), runner(quantized_graph(graph, calibration), judged)
    verdict = judge(_runs(rounded, samples), _runs(exact, samples))
    hardest = [samples[index] for index in verdict.worst_inputs]
    references = list(_runs(exact, hardest))

    def error_of(layers: Sequence[str]) -> float:
        partly = runner(quantized_graph(graph, calibration.only(layers)), judged)
        return judge(_runs(partly, hardest), references).error

    named = list(filter(str.isprintable, calibration.selection.layers))
    return verdict, worst_layers(named, error_of) if named else []
