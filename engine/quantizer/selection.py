"""Decides which nodes work on 8-bit tensors, and whose range each of those tensors takes.

Every layer does. Another node does if it lies between layers: all its operands are in 8 bits
anyway, and its result is on its way to a layer. So a model's last results, and whatever goes into
an operation that is not known here, are never rounded to 8 bits for nothing.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from gemmserve.engine.graph.graph import Graph, Node
from gemmserve.engine.graph.operation import Operation
from gemmserve.engine.graph.operations.elementwise.activations import Activate, Clamp, HardSigmoid
from gemmserve.engine.graph.operations.elementwise.arithmetic import Add, Multiply
from gemmserve.engine.graph.operations.elementwise.formulas import Formula
from gemmserve.engine.graph.operations.layers.pools import AveragePool, GlobalAveragePool, Mean
from gemmserve.engine.graph.operations.movement.padding import Pad
from gemmserve.engine.graph.operations.movement.rearranging import Concat
from gemmserve.engine.graph.operations.movement.resizing import Resize
from gemmserve.engine.quantizer.layers import Layer


@dataclass(frozen=True)
class Selection:
    layers: Mapping[str, Layer]
    nodes: frozenset[Node]  # those that work in 8 bits, with the layers' own
    # The tensors that get a Quantize, each with the tensor whose range it takes: mostly itself.
    ranges: Mapping[str, str]


def select_nodes(graph: Graph, layers: Mapping[str, Layer], results: Collection[str]) -> Selection:
    """The `results` stay float32, and layers that read one get a copy of it in 8 bits."""
    data, read_once = graph.data_tensors(), graph.read_once()
    operands = {node: [name for name in node.inputs if name in data] for node in graph.nodes}
    wanted = {layer.node.input(0) for layer in layers.values()}
    offered = {*wanted, *layers}
    able = {layer.node for layer in layers.values()}
    for node in graph.nodes:
        is_between = offered.issuperset(operands[node]) and node.output not in results
        if is_between and _takes_bytes(node, operands[node]):
            able.add(node)
            offered.update(node.outputs)
    nodes: list[Node] = []
    for node in reversed(graph.nodes):
        if node in able and (node.output in layers or not wanted.isdisjoint(node.outputs)):
            nodes.append(node)
            wanted.update(operands[node])

    ranges, written = {name: name for name in wanted}, set[str]()
    for node in reversed(nodes):
        source, operation = node.input(0), node.operation
        # Those that it alone reads, and whose writers may round them to any levels.
        free = [n for n in operands[node] if n in written and n in read_once and ranges[n] == n]
        if operation.keeps_order and free:
            ranges[source] = node.output
            wanted.remove(source)  # its writer will absorb this node's Quantize
        elif isinstance(operation, Concat):
            ranges |= dict.fromkeys(free, node.output)
        elif _only_moves(operation):
            ranges |= dict.fromkeys(wanted.intersection(node.outputs), source)
        written.update(node.outputs)
    return Selection(layers, frozenset(nodes), {name: _owner(name, ranges) for name in wanted})


def _takes_bytes(node: Node, operands: list[str]) -> bool:
    """Whether it is a table or an integer step, when it stands between Dequantize and Quantize."""
    match node.operation:
        case Add() | Multiply():
            return len(operands) == len(node.inputs) == 2
        case Concat():
            return len(operands) == len(node.inputs)
        case AveragePool() | GlobalAveragePool() | Mean() | Resize():
            return operands == [node.input(0)]
        case Activate() | HardSigmoid() | Formula(name="swish" | "mish" | "prelu"):
            return operands == [node.input(0)]
    return node.operation.keeps_values and operands == [node.input(0)]


def _only_moves(operation: Operation) -> bool:
    if isinstance(operation, Resize):
        return operation.mode == "nearest" and not operation.outside
    return operation.keeps_values and not isinstance(operation, Clamp | Pad)


def _owner(name: str, ranges: Mapping[str, str]) -> str:
    while ranges[name] != name:
        name = ranges[name]
    return name
