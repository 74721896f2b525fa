"""Quantizing, and the QOperator forms. Each of those becomes the QDQ pattern that it stands for."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from gemmserve.engine.graph.graph import fresh_name
from gemmserve.engine.graph.operations.conversions import Dequantize, Quantize
from gemmserve.engine.graph.refusals import malformed, unsupported
from gemmserve.engine.importers.onnx.nodes import FLAG, MANY, Declarations, OnnxNode
from gemmserve.engine.importers.onnx.operators import elementwise, layers, movement
from gemmserve.engine.importers.onnx.tensors import element_type

OPERATORS = Declarations()

_PLAIN = layers.OPERATORS | elementwise.OPERATORS | movement.OPERATORS


# `saturate` is only about types that are refused. The others' 1 is float32.
@OPERATORS.declare(
    "QuantizeLinear",
    "com.microsoft.QuantizeLinear",
    inputs=(2, 3),
    axis=1,
    block_size=[0],
    output_dtype=0,
    precision=[0, 1],
    saturate=[1, 0],
)
def quantize_linear(node: OnnxNode) -> None:
    dtype = element_type(node["output_dtype"]) if node["output_dtype"] else None
    node.becomes(Quantize(node["axis"], dtype))


@OPERATORS.declare(
    "DequantizeLinear",
    "com.microsoft.DequantizeLinear",
    inputs=(2, 3),
    axis=1,
    block_size=[0],
    output_dtype=[0, 1],
)
def dequantize_linear(node: OnnxNode) -> None:
    node.becomes(Dequantize(node["axis"]))


@OPERATORS.declare(
    "QLinearConv",
    "com.microsoft.QLinearConv",
    inputs=(8, 9),
    group=1,
    channels_last=[0],
    **layers.WINDOW,
)
def conv(node: OnnxNode) -> None:
    reals = _real(node, 0), _real(node, 3, axis=0)
    _apply(node, "Conv", (*reals, node.input(8)), result=6)


@OPERATORS.declare("QLinearMatMul", inputs=8)
def matmul(node: OnnxNode) -> None:
    _apply(node, "MatMul", (_real(node, 0, axis=-2), _real(node, 3, axis=-1)), result=6)


@OPERATORS.declare("com.microsoft.QGemm", inputs=(2, 9), alpha=1.0, transA=FLAG, transB=FLAG)
def gemm(node: OnnxNode) -> None:
    a, b = _real(node, 0, axis=node["transA"]), _real(node, 3, axis=1 - node["transB"])
    _apply(node, "Gemm", (a, b, node.input(6)), result=7 if node.input(7) else None)


@OPERATORS.declare("com.microsoft.QLinearConcat", inputs=(5, MANY), axis=int)
def concat(node: OnnxNode) -> None:
    parts = [_real(node, first) for first in range(2, len(node.inputs), 3)]
    _apply(node, "Concat", parts, result=0)


@OPERATORS.declare("com.microsoft.QLinearSoftmax", inputs=(2, 5), axis=-1, opset=0)
def softmax(node: OnnxNode) -> None:
    node = replace(node, opset=node["opset"] or node.opset)
    _apply(node, "Softmax", [_real(node, 0)], result=3)


def _declare_like(op: str, operands: int = 1, **more: Any) -> None:
    """Its inputs are each operand with its scale and zero point, and then the result's two."""
    name, end = f"com.microsoft.QLinear{op}", 3 * operands

    @OPERATORS.declare(name, inputs=(2, end + 2), **_PLAIN[op].attributes, **more)
    def rule(node: OnnxNode) -> None:
        _apply(node, op, [_real(node, first) for first in range(0, end, 3)], result=end)


_declare_like("Add", operands=2)
_declare_like("Mul", operands=2)
_declare_like("AveragePool", channels_last=[0])
_declare_like("GlobalAveragePool", channels_last=[0])
_declare_like("ReduceMean")
_declare_like("LeakyRelu")
_declare_like("Sigmoid")


def _real(node: OnnxNode, first: int, axis: int = 1) -> str:
    """Dequantizes the input at `first`, whose scale and zero point follow it."""
    if not (node.input(first) and node.input(first + 1)):
        raise malformed("each of its operands needs a scale")
    return node.add(Dequantize(axis), *(node.input(first + offset) for offset in range(3)))


def _apply(node: OnnxNode, op: str, inputs: Sequence[str], result: int | None) -> None:
    """`result` is where its scale and zero point are. A bias stays in the units of the sums."""
    plain = _PLAIN[op]
    real = node.outputs if result is None else (fresh_name(),)
    plain.rule(replace(node, inputs=tuple(inputs), outputs=real, defaults=plain.defaults))
    if result is not None:
        scale, zero_point = node.input(result), node.input(result + 1)
        if not (scale and zero_point):
            raise unsupported("it must state its result's scale and zero point")
        node.becomes(Quantize(), *real, scale, zero_point)
