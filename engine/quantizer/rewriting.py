"""Writes Quantize and Dequantize into a graph. Its usual passes then find the integer arithmetic.

Every tensor keeps its name and stays real numbers, so it lines up with the float32 model's. Its
integers have that name with `_quantized` after it.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from gemmserve.engine.fidelity.pairing import QUANTIZED
from gemmserve.engine.graph.graph import Graph, Node, fresh_name
from gemmserve.engine.graph.operations.conversions.quantizing import Dequantize, Quantize
from gemmserve.engine.graph.operations.layers.products import Dense, MatMul
from gemmserve.engine.graph.refusals import quoted
from gemmserve.engine.quantizer.layers import IntegerWeights, Layer
from gemmserve.engine.quantizer.ranges import Uint8Levels
from gemmserve.engine.quantizer.selection import Selection, select_nodes


@dataclass(frozen=True)
class Calibration:
    """All that calibration has settled."""

    selection: Selection
    levels: Mapping[str, Uint8Levels]  # by tensor
    weights: Mapping[str, IntegerWeights]  # by layer

    def without(
        self, names: Collection[str], graph: Graph, results: Collection[str]
    ) -> Calibration:
        """With these layers in float32, and the nodes that then lie between none."""
        layers = {name: one for name, one in self.selection.layers.items() if name not in names}
        selection = select_nodes(graph, layers, results)
        levels = {name: self.levels[name] for name in selection.ranges}
        return replace(self, selection=selection, levels=levels)

    def only(self, names: Sequence[str]) -> Calibration:
        """Just these layers, each with its input and its result rounded as in the whole."""
        layers = {name: self.selection.layers[name] for name in names}
        nodes = frozenset(layer.node for layer in layers.values())
        return replace(self, selection=replace(self.selection, layers=layers, nodes=nodes))


def quantized_graph(source: Graph, calibration: Calibration) -> Graph:
    writer = _Writer(source, calibration)
    for node in source.nodes:
        if node in calibration.selection.nodes:
            writer.add_in_8_bits(node)
        else:
            writer.graph.nodes.append(node)
    return writer.graph


class _Writer:
    def __init__(self, source: Graph, calibration: Calibration) -> None:
        self.graph = Graph(dict(source.inputs), dict(source.outputs), [], dict(source.constants))
        self._calibration = calibration
        self._taken = {*source.inputs, *source.constants}
        self._taken.update(name for node in source.nodes for name in node.outputs)
        self._rounded: dict[str, str] = {}  # for a tensor, the one that holds it in 8 bits

    def add_in_8_bits(self, node: Node) -> None:
        levels, layers = self._calibration.levels, self._calibration.selection.layers
        inputs = tuple(self._operand(name) if name in levels else name for name in node.inputs)
        exact = {name: fresh_name() for name in node.outputs if name in levels}
        added = replace(node, inputs=inputs, outputs=tuple(exact.get(n, n) for n in node.outputs))
        layer = layers.get(node.output)
        self.graph.nodes.append(self._with_int8_weights(added, layer) if layer else added)
        for name, result in exact.items():
            self._rounded[name] = self._round(name, result, name)

    def _operand(self, name: str) -> str:
        """What float32 nodes write gets a copy in 8 bits, so other readers still have it whole."""
        if name not in self._rounded:
            self._rounded[name] = self._round(name, name, fresh_name())
        return self._rounded[name]

    def _round(self, name: str, source: str, result: str) -> str:
        graph, integers = self.graph, name + QUANTIZED
        if integers in self._taken or not name.isprintable():
            integers = fresh_name()
        levels = [graph.constant(np.array(one)) for one in self._calibration.levels[name]]
        about = f" {quoted(name)}" if name.isprintable() else ""
        graph.add(Quantize(), source, *levels, outputs=[integers], label=f"Quantize{about}")
        return graph.add(
            Dequantize(), integers, *levels, outputs=[result], label=f"Dequantize{about}"
        )

    def _with_int8_weights(self, node: Node, layer: Layer) -> Node:
        levels, scales, bias = self._calibration.weights[layer.node.output]
        weights = self.graph.add(Dequantize(layer.outputs_axis), levels, scales, label=node.label)
        return replace(
            node,
            operation=Dense() if isinstance(node.operation, MatMul) else node.operation,
            inputs=(node.input(0), weights, self.graph.constant(bias)),
        )
