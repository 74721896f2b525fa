"""Shrinks the few channels that would take up all of a tensor's levels.

A tensor has one scale. A trained network often has a channel many times as large as the rest, which
then get only a few levels each. But the layers that write a channel can divide it by any positive
number if those that read it multiply, provided that the nodes between them let a factor through.
That costs nothing when the model runs.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gemmserve.engine.fidelity.pairing import QUANTIZED
from gemmserve.engine.graph.graph import Graph, Node, fresh_name
from gemmserve.engine.graph.operations.conversions.quantizing import Quantize
from gemmserve.engine.graph.operations.elementwise.activations import Activate, Clamp, Dropout
from gemmserve.engine.graph.operations.elementwise.arithmetic import Add, Multiply
from gemmserve.engine.graph.operations.layers.pools import AveragePool, GlobalAveragePool, MaxPool
from gemmserve.engine.graph.operations.movement.padding import Pad
from gemmserve.engine.graph.operations.movement.shapes import Identity
from gemmserve.engine.quantizer.layers import Layer
from gemmserve.engine.quantizer.runner import copy_of
from gemmserve.kernels.buffers import FLOAT32, Array
from gemmserve.kernels.steps import Curve

BALANCED = "_balanced"  # follows a tensor's name, in that of what the model really computes

_POSITIONS = 80 * 80  # for which the margin is the median channel's peak
_LEAST_MARGIN, _MOST_MARGIN = 0.25, 8


class Group(NamedTuple):
    """Tensors whose channels must all have the same factors."""

    tensors: tuple[str, ...]
    axis: int  # of their channels
    shape: tuple[int, ...]  # of factors that broadcast against them


def find_groups(graph: Graph, layers: Mapping[str, Layer], fixed: Collection[str]) -> list[Group]:
    """Those that layers alone write and read, but for any with a tensor that is `fixed`."""
    data, fixed = graph.data_tensors(), {*fixed, *graph.inputs}
    joined = {name: {name} for name in data}
    layouts: dict[str, set[tuple[int, tuple[int, ...]]]] = defaultdict(set)
    axes: dict[str, int] = {}  # where pools take the channels to be
    read = {layer.node.input(0) for layer in layers.values()}
    for node in graph.nodes:
        operands = [name for name in node.inputs if name in data]
        if layer := layers.get(node.output):
            for name, count in (operands[0], layer.input_channels), (node.output, layer.channels):
                layouts[name].add((layer.channels_axis, layer.along_channels(count)))
        elif operands and _lets_factors_through(node, operands, graph):
            ends_here = isinstance(node.operation, GlobalAveragePool) and node.output not in read
            if ends_here:  # multiplying so few values back costs nothing
                fixed.add(node.output)
            else:
                whole = joined[node.output].union(*(joined[name] for name in operands))
                joined |= dict.fromkeys(whole, whole)
            window = getattr(node.operation, "window", node.operation)
            if (last := getattr(window, "channels_last", None)) is not None:
                axes[operands[0]] = -1 if last else 1
        elif node.operation.reads_data:
            fixed.update(operands, node.outputs)
    groups = []
    for names in sorted({tuple(sorted(names)) for names in joined.values()}):
        found = {layout for name in names for layout in layouts[name]}
        if len(found) == 1 and fixed.isdisjoint(names):
            [(axis, shape)] = found
            if all(axes.get(name, axis) == axis for name in names):
                groups.append(Group(names, axis, shape))
    return groups


def _lets_factors_through(node: Node, operands: list[str], graph: Graph) -> bool:
    if isinstance(node.operation, Add):
        return len(operands) == len(node.inputs)
    if operands != [node.input(0)]:
        return False

    def is_among(index: int, default: float, allowed: tuple[float, ...]) -> bool:
        if not node.input(index):
            return default in allowed
        constant = graph.constants.get(node.input(index))
        return bool(constant and np.isin(constant.load(), allowed).all())

    match node.operation:
        case Clamp(low=low, high=high):
            unbounded = float(np.finfo(FLOAT32).max), math.inf
            return is_among(1, low, (0,)) and is_among(2, high, unbounded)
        case Pad():
            return is_among(2, 0, (0,))
        case Activate(curve=curve):
            return curve == Curve.LEAKY_RELU
        case MaxPool() | AveragePool() | GlobalAveragePool() | Identity() | Dropout():
            return True
    return False


def choose_factors(group: Group, peaks: Mapping[str, Array], positions: Mapping[str, int]) -> Array:
    """What divides each channel, given its largest magnitude in those tensors that get levels.

    A channel may be quiet only in the inputs that were seen, so each gets a margin beyond its peak.
    The fewer positions it has in an input, the less its peak says, and the larger is the margin.
    """
    names = [name for name in group.tensors if name in peaks]
    loudness = np.zeros(group.shape[0], FLOAT32)  # where the median channel has 1
    for name in names:
        if len(live := np.sort(peaks[name][peaks[name] > 0])):
            loudness = np.maximum(loudness, peaks[name] / live[len(live) // 2])
    seen = max(sum(positions[name] for name in names), 1)
    margin = min(max(math.sqrt(_POSITIONS / seen), _LEAST_MARGIN), _MOST_MARGIN)
    return (1 + loudness / np.float32(margin)).reshape(group.shape)


def balanced(graph: Graph, layers: Mapping[str, Layer], factors: Mapping[str, Array]) -> Graph:
    """The same outputs, with the channels of these tensors divided by their factors."""
    graph = copy_of(graph)
    nodes, graph.nodes = graph.nodes, []
    for node in nodes:
        above, below = factors.get(node.input(0)), factors.get(node.output)
        if (layer := layers.get(node.output)) and not (above is None and below is None):
            constants = map(graph.constant, layer.rescaled(above, below))
            graph.nodes.append(replace(node, inputs=(node.input(0), *constants)))
        elif isinstance(node.operation, GlobalAveragePool) and above is not None and below is None:
            pooled = graph.add(node.operation, *node.inputs, label=node.label)
            graph.add(Multiply(), pooled, above, outputs=node.outputs, label=node.label)
        else:
            graph.nodes.append(node)
    return graph


def with_true_values(graph: Graph, factors: Mapping[str, Array]) -> Graph:
    """Gives each name back its values, by a node that runs only if a request names it."""
    graph, names = copy_of(graph), {}
    taken = {*graph.inputs, *graph.constants, *(o for node in graph.nodes for o in node.outputs)}
    extras = tuple(name for node in graph.nodes for name in node.outputs if name in factors)
    integers = {node.output for node in graph.nodes if isinstance(node.operation, Quantize)}
    for name in extras:
        is_free = taken.isdisjoint((name + BALANCED, name + BALANCED + QUANTIZED))
        names[name] = name + BALANCED if is_free else fresh_name()
        if name + QUANTIZED in integers:
            names[name + QUANTIZED] = names[name] + QUANTIZED
    nodes, graph.nodes, graph.extras = graph.nodes, [], tuple(filter(str.isprintable, extras))
    for node in nodes:
        inputs, outputs = (
            tuple(names.get(name, name) for name in side) for side in (node.inputs, node.outputs)
        )
        graph.nodes.append(replace(node, inputs=inputs, outputs=outputs))
        if (name := node.output) in factors:
            graph.add(Multiply(), names[name], factors[name], outputs=[name], label=node.label)
    return graph
