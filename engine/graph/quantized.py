"""Brings ONNX's two quantized forms to the same integer operators.

`expand` writes each QOperator node as the QDQ pattern that it stands for, and `absorb` then has
only that one form to recognize. So the two cannot give different answers.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from gemmserve.engine.errors import GemmserveError
from gemmserve.engine.graph.graph import Graph, Node, Refusals, fresh_name, unsupported
from gemmserve.kernels.buffers import INT8, UINT8

_MICROSOFT = "com.microsoft."
# Inputs are (tensor, scale, zero point) for each operand, and then the result's two.
_OPERANDS = {
    **dict.fromkeys(("Add", "Mul"), 2),
    **dict.fromkeys(("AveragePool", "GlobalAveragePool", "LeakyRelu", "Sigmoid", "Softmax"), 1),
    "ReduceMean": 1,
}
# Quantizing before these gives the same bytes as quantizing after.
_ORDER_KEEPING = frozenset(
    ("Relu", "Clip", "MaxPool", "Identity", "Flatten", "Reshape", "Squeeze", "Unsqueeze")
)
_NEVER_ABSORB = ("QuantizeLinear", "DequantizeLinear", "Shape")
_LONGEST_CHAIN = 8


def expand(graph: Graph, refusals: Refusals) -> None:
    nodes: list[Node] = []
    for node in graph.nodes:
        try:
            nodes += list(_expanded(node))
        except GemmserveError as error:
            refusals.add(node, error)
    graph.nodes = nodes


def _expanded(node: Node) -> Iterator[Node]:
    op, attributes = node.op.removeprefix(_MICROSOFT), dict(node.attributes)
    base, inputs = op.removeprefix("QLinear"), [*node.inputs, *[""] * 9]
    if op != base and attributes.pop("channels_last", 0) != 0:
        raise unsupported("channels_last must be 0")
    if len(node.outputs) > 1:
        yield node
    elif op in ("QuantizeLinear", "DequantizeLinear"):
        yield replace(node, op=op)
    elif op == "QLinearConv":
        yield from _pattern(node, base, attributes, inputs[:6], inputs[6:8], (1, 0), inputs[8])
    elif op == "QLinearMatMul":
        yield from _pattern(node, base, attributes, inputs[:6], inputs[6:8], (-2, -1))
    elif op == "QGemm":
        axes = (int(attributes.get("transA") == 1), int(attributes.get("transB") != 1))
        yield from _pattern(node, "Gemm", attributes, inputs[:6], inputs[7:9], axes, inputs[6])
    elif op == "QLinearConcat":
        yield from _pattern(node, base, attributes, node.inputs[2:], inputs[:2])
    elif op != base and base in _OPERANDS:
        end = 3 * _OPERANDS[base]
        if isinstance(opset := attributes.pop("opset", None), int):  # Softmax says which it means
            node = replace(node, opset=opset)
        yield from _pattern(node, base, attributes, inputs[:end], inputs[end : end + 2])
    else:
        yield node


def _pattern(
    node: Node,
    op: str,
    attributes: dict[str, Any],
    operands: Sequence[str],
    result: Sequence[str],
    axes: Sequence[int] = (),
    bias: str = "",
) -> Iterator[Node]:
    """`axes` are those of any lists of scales. The bias stays int32, in accumulator units."""
    reals = [fresh_name() for _ in operands[::3]]
    for index, real in enumerate(reals):
        yield replace(
            node,
            op="DequantizeLinear",
            inputs=tuple(operands[3 * index : 3 * index + 3]),
            outputs=(real,),
            attributes={"axis": axes[index]} if axes else {},
        )
    output = fresh_name() if result[0] or op != "Gemm" else node.output  # QGemm can give floats
    inputs = (*reals, bias) if bias else tuple(reals)
    yield replace(node, op=op, inputs=inputs, outputs=(output,), attributes=attributes)
    if output != node.output:
        if not result[1]:
            raise unsupported("it must state its result's zero point")
        yield replace(node, op="QuantizeLinear", inputs=(output, *result), attributes={})


def absorb(graph: Graph) -> None:
    """Has a node that lies between DequantizeLinear and QuantizeLinear write integers itself."""
    writers = {node.output: node for node in graph.nodes}
    graph.nodes = [part for node in graph.nodes for part in _absorbed(node, writers, graph)]


def _absorbed(quantize: Node, writers: dict[str, Node], graph: Graph) -> Iterator[Node]:
    chain = _chain(quantize, writers) if _is_plain_8_bit(quantize, graph) else []
    if not chain:
        yield quantize
        return
    source = chain[0].inputs[0]
    for node in chain:
        output = quantize.output if node is chain[-1] else fresh_name()
        yield replace(node, inputs=(source, *node.inputs[1:]), outputs=(output,), target=quantize)
        if node is not chain[-1]:
            source, inputs = fresh_name(), (output, *quantize.inputs[1:])
            yield replace(quantize, op="DequantizeLinear", inputs=inputs, outputs=(source,))


def _chain(quantize: Node, writers: dict[str, Node]) -> list[Node]:
    """A node that reads dequantized integers, and the order-keeping ones up to `quantize`."""
    chain: list[Node] = []
    node = writers.get(quantize.inputs[0])
    while node and node.op not in _NEVER_ABSORB and len(chain) < _LONGEST_CHAIN:
        chain.insert(0, node)
        source = writers.get(node.input(0))
        if source and source.op == "DequantizeLinear":
            return chain
        node = source if node.op in _ORDER_KEEPING else None
    return []


def _is_plain_8_bit(node: Node, graph: Graph) -> bool:
    if node.op != "QuantizeLinear":
        return False
    parameters = [graph.constants.get(name) for name in node.inputs[1:] if name]
    if not all(parameter and parameter.size == 1 for parameter in parameters):
        return False
    if zero_point := graph.constants.get(node.input(2)):
        return zero_point.dtype in (UINT8, INT8)
    return not node.attributes["output_dtype"]
