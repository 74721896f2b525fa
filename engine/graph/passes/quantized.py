"""Finds the integer arithmetic in a graph that is written in real numbers.

An importer states a quantized node as Dequantize, the operation, and Quantize. There is no other
form, so two formats that mean the same cannot give different answers.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from gemmserve.engine.graph.graph import Graph, Node, fresh_name
from gemmserve.engine.graph.operations.conversions.quantizing import Dequantize, Quantize
from gemmserve.engine.graph.operations.layers.convolutions import Conv
from gemmserve.engine.graph.operations.layers.product_parts import is_unit
from gemmserve.engine.graph.operations.layers.products import Dense
from gemmserve.engine.tensors.quantization import is_normal
from gemmserve.kernels.buffers import INT8, INT32, UINT8, Array

_LONGEST_SERIES = 8


def absorb(graph: Graph) -> None:
    """Has a node that lies between Dequantize and Quantize write integers itself."""
    writers = {node.output: node for node in graph.nodes if len(node.outputs) == 1}
    graph.nodes = [part for node in graph.nodes for part in _absorbed(node, writers, graph)]


def _absorbed(quantize: Node, writers: dict[str, Node], graph: Graph) -> Iterator[Node]:
    series = _series(quantize, writers) if _is_plain_8_bit(quantize, graph) else []
    if not series:
        yield quantize
        return
    source = series[0].inputs[0]
    for node in series:
        output = quantize.output if node is series[-1] else fresh_name()
        yield replace(node, inputs=(source, *node.inputs[1:]), outputs=(output,), target=quantize)
        if node is not series[-1]:
            source, inputs = fresh_name(), (output, *quantize.inputs[1:])
            yield Node(Dequantize(), inputs, (source,), quantize.label)


def _series(quantize: Node, writers: dict[str, Node]) -> list[Node]:
    """A node that reads dequantized integers, and the order-keeping ones up to `quantize`."""
    series: list[Node] = []
    node = writers.get(quantize.inputs[0])
    while node and len(series) < _LONGEST_SERIES:
        if isinstance(node.operation, Quantize | Dequantize) or not node.operation.reads_data:
            break
        series.insert(0, node)
        source = writers.get(node.input(0))
        if source and isinstance(source.operation, Dequantize):
            return series
        node = source if node.operation.keeps_order else None
    return []


def _is_plain_8_bit(node: Node, graph: Graph) -> bool:
    if not isinstance(node.operation, Quantize) or node.operation.block:
        return False
    parameters = [graph.constants.get(name) for name in node.inputs[1:] if name]
    if not all(parameter and parameter.size == 1 for parameter in parameters):
        return False
    if zero_point := graph.constants.get(node.input(2)):
        return zero_point.dtype in (UINT8, INT8)
    return node.operation.dtype is None


def keep_biases_whole(graph: Graph) -> None:
    """Hands a product its int32 bias directly, if the bias's scale is too small for a tensor.

    That scale is the product of the operands' scales, and underflows for a dead channel.
    """
    dequantized = {n.output: n for n in graph.nodes if isinstance(n.operation, Dequantize)}
    for index, node in enumerate(graph.nodes):
        match node.operation:
            case Conv() | Dense(alpha=1, beta=1) if node.target and node.input(2):
                sources = [dequantized[name] for name in node.inputs if name in dequantized]
                if len(sources) == 3 and _is_tiny_bias(sources, graph):
                    bias = sources[2].inputs[0]
                    graph.nodes[index] = replace(node, inputs=(*node.inputs[:2], bias))


def _is_tiny_bias(sources: list[Node], graph: Graph) -> bool:
    """`sources` dequantize the input, the weights and the bias."""
    constants = graph.float_constants(source.inputs[1] for source in sources)
    levels, zero_point = (graph.constants.get(sources[2].input(index)) for index in (0, 2))
    if not constants or not levels or levels.dtype != INT32:
        return False
    if sources[2].input(2) and (not zero_point or zero_point.source().any()):
        return False
    scales: list[Array] = [np.ravel(constant.source()) for constant in constants]
    return not is_normal(scales[2]) and is_unit(scales[2], scales[0], scales[1])
