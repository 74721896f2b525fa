"""Finds the values that an activation flattens anyway, so that no levels are spent on them."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping

import numpy as np

from gemmserve.engine.graph.graph import Graph, Node
from gemmserve.engine.graph.operations.elementwise.activations import Activate, Clamp, HardSigmoid
from gemmserve.engine.graph.operations.elementwise.arithmetic import Add, Multiply
from gemmserve.kernels.buffers import Array
from gemmserve.kernels.steps import Curve

Bounds = tuple[float, float]

_ANY: Bounds = -math.inf, math.inf
# Past these a curve is within 0.003 of its limit, even as a factor of its own input.
_CURVES: dict[Curve, Bounds] = {
    Curve.SIGMOID: (-8, 8),
    Curve.TANH: (-4, 4),
    Curve.HARD_SWISH: (-3, math.inf),
    Curve.GELU: (-4, math.inf),
    Curve.GELU_TANH: (-4, math.inf),
}


class Saturation:
    """Clips tensors as far as none of their readers would notice."""

    def __init__(self, graph: Graph, names: Collection[str]) -> None:
        self._bounds = _useful_bounds(graph)
        self._partners = {n: other for n, other in _rectified_terms(graph).items() if n in names}
        self.needs = [*names, *self._partners.values()]

    def clipped(self, name: str, tensors: Mapping[str, Array]) -> Array:
        values = tensors[name]
        if (
            name in self._partners
            and (other := tensors[self._partners[name]]).shape == values.shape
        ):
            return np.maximum(values, np.minimum(-other, 0))
        return values.clip(*self._bounds[name]) if name in self._bounds else values


def _rectified_terms(graph: Graph) -> dict[str, str]:
    """Each `a` that only Relu(a + b) reads, with its `b`. Below −b it makes no difference."""
    read_once, terms = graph.read_once(), dict[str, str]()
    for node in graph.nodes:
        add = read_once.get(node.input(0))
        is_relu = node.operation == Clamp(low=0) and len(node.inputs) == 1
        if is_relu and add and isinstance(add.operation, Add) and len(add.inputs) == 2:
            terms |= {a: b for a, b in (add.inputs, add.inputs[::-1]) if a in read_once}
    return terms


def _useful_bounds(graph: Graph) -> dict[str, Bounds]:
    """For some tensors, the bounds to which they can be clipped without any reader noticing."""
    writers = {node.output: node for node in graph.nodes}
    bounds = dict.fromkeys(graph.outputs, _ANY)
    for node in graph.nodes:
        for name in node.inputs if node.operation.reads_data else ():
            low, high = _as_read_by(node, name, writers)
            least, most = bounds.get(name, (0, 0))
            bounds[name] = min(low, least), max(high, most)
    return {name: found for name, found in bounds.items() if found != _ANY}


def _as_read_by(node: Node, name: str, writers: dict[str, Node]) -> Bounds:
    match node.operation:
        case Activate(curve=curve):
            return _CURVES.get(curve, _ANY)
        case HardSigmoid(slope=slope, offset=offset) if slope > 0:
            return -offset / slope, (1 - offset) / slope
        case Multiply():  # SiLU and HardSwish are exported as x times a gate of x
            for gate in (writers[other] for other in node.inputs if other in writers):
                is_gate = gate.operation == Activate(Curve.SIGMOID)
                if gate.inputs == (name,) and (is_gate or isinstance(gate.operation, HardSigmoid)):
                    return _as_read_by(gate, name, writers)[0], math.inf
    return _ANY
