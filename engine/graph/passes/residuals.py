"""Reorders a residual sum so that the float32 convolution before it can take it in.

The output stage adds another tensor first and the bias last, and fusion keeps every rounding. So
`(product + bias) + skip` becomes `(product + skip) + bias` here, whichever tensors are asked for.
"""

from __future__ import annotations

from dataclasses import replace

from gemmserve.engine.graph.graph import Graph, Node, fresh_name, lazy
from gemmserve.engine.graph.operations.elementwise.arithmetic import Add
from gemmserve.engine.graph.operations.layers.convolutions import Conv
from gemmserve.kernels.buffers import FLOAT32


def defer_biases(graph: Graph) -> None:
    convs = {name: node for name, node in graph.read_once().items() if _is_float_conv(node, graph)}
    data = graph.data_tensors()
    graph.nodes = [part for node in graph.nodes for part in _reordered(node, convs, data, graph)]


def _is_float_conv(node: Node, graph: Graph) -> bool:
    constants = graph.float_constants(node.inputs[1:]) if isinstance(node.operation, Conv) else []
    return bool(constants) and all(bias.shape == constants[0].shape[:1] for bias in constants[1:])


def _reordered(add: Node, convs: dict[str, Node], data: set[str], graph: Graph) -> list[Node]:
    if not isinstance(add.operation, Add) or len(add.inputs) != 2:
        return [add]
    first, skip = sorted(add.inputs, key=lambda name: name not in convs)
    if first not in convs or skip not in data:
        return [add]
    conv = convs[first]
    if not conv.input(2):
        return [replace(add, inputs=(first, skip))]
    assert isinstance(conv.operation, Conv)
    weights, bias = graph.float_constants(conv.inputs[1:])
    after = 0 if conv.operation.window.channels_last else len(weights.shape) - 2
    shape, product, total = (*bias.shape, *[1] * after), fresh_name(), fresh_name()
    by_channel = graph.constant(lazy(FLOAT32, shape, lambda: bias.load().reshape(shape)))
    return [
        replace(conv, inputs=conv.inputs[:2], outputs=(product,)),
        replace(add, inputs=(product, skip), outputs=(total,)),
        replace(add, inputs=(total, by_channel)),
    ]
