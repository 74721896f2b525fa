"""Quantizing, and the QOperator forms. Each of those becomes the QDQ pattern that it stands for."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from onnx import TensorProto

from gemmserve.engine.graph.graph import Graph, fresh_name
from gemmserve.engine.graph.operations.conversions.packed_weights import UnpackWeights
from gemmserve.engine.graph.operations.conversions.quantizing import Dequantize, Quantize
from gemmserve.engine.graph.operations.elementwise.arithmetic import Add
from gemmserve.engine.graph.operations.layers.dynamic_quantization import (
    DynamicQuantize,
    ScaledMatMul,
)
from gemmserve.engine.graph.operations.layers.products import MatMul
from gemmserve.engine.graph.refusals import malformed, unsupported
from gemmserve.engine.importers.onnx.nodes import FLAG, MANY, Declarations, OnnxNode
from gemmserve.engine.importers.onnx.operators import elementwise, layers, movement
from gemmserve.engine.importers.onnx.tensors import element_type
from gemmserve.kernels.buffers import INT8

OPERATORS = Declarations()

_FLOATS = (0, TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16)  # 0 is the default
_PLAIN = layers.OPERATORS | elementwise.OPERATORS | movement.OPERATORS


OPERATORS.section(
    "Quantizing", "To 8 or 16 bits, by tensor, axis or block. Weights may have 2 or 4"
)


# `saturate` is only about types that are refused.
@OPERATORS.declare(
    "QuantizeLinear",
    "com.microsoft.QuantizeLinear",
    inputs=(2, 3),
    axis=1,
    block_size=0,
    output_dtype=0,
    precision=list(_FLOATS),
    saturate=[1, 0],
)
def quantize_linear(node: OnnxNode) -> None:
    dtype = element_type(node["output_dtype"]) if node["output_dtype"] else None
    node.becomes(Quantize(node["axis"], dtype, node["block_size"]))


@OPERATORS.declare(
    "DequantizeLinear",
    "com.microsoft.DequantizeLinear",
    inputs=(2, 3),
    axis=1,
    block_size=0,
    output_dtype=list(_FLOATS),
)
def dequantize_linear(node: OnnxNode) -> None:
    inputs = (_widened(node.graph, name) for name in node.inputs)
    node.becomes(Dequantize(node["axis"], node["block_size"]), *inputs)


def _widened(graph: Graph, name: str) -> str:
    """Initializers of 2 or 4 bits as int8. A QuantizeLinear needs their own type, to refuse it."""
    narrow, wide = graph.constants.get(name), f"{name}\n"
    if narrow is None or narrow.dtype.name not in ("int2", "uint2", "int4", "uint4"):
        return name
    if wide not in graph.constants:
        graph.constant(narrow.load().astype(INT8), wide)
    return wide


OPERATORS.section(
    "Dynamic quantization", "[Each request has its own scales](models.md#quantized-files)"
)


@OPERATORS.declare("DynamicQuantizeLinear", outputs=3)
def dynamic_quantize_linear(node: OnnxNode) -> None:
    node.with_outputs(0, 3).becomes(DynamicQuantize())


@OPERATORS.declare("com.microsoft.MatMulIntegerToFloat", inputs=(4, 7))
def matmul_integer_to_float(node: OnnxNode) -> None:
    operands = map(node.input, (0, 1, 4, 5, 2, 3))
    _with_bias(node, node.add(ScaledMatMul(), *operands), node.input(6))


@OPERATORS.declare("com.microsoft.DynamicQuantizeMatMul", inputs=(3, 5))
def dynamic_quantize_matmul(node: OnnxNode) -> None:
    x, b, b_scale, b_zero_point, bias = map(node.input, range(5))
    a, a_scale, a_zero_point = node.add_several(3, DynamicQuantize(), x)
    product = node.add(ScaledMatMul(), a, b, a_zero_point, b_zero_point, a_scale, b_scale)
    _with_bias(node, product, bias)


OPERATORS.section("Packed weights", "Of 2, 4 or 8 bits. They are multiplied as float32")


# `accuracy_level` is the least precision that the file allows, and float32 is the most.
@OPERATORS.declare(
    "com.microsoft.MatMulNBits",
    inputs=(3, 6),
    K=int,
    N=int,
    bits=[4, 2, 8],
    block_size=int,
    accuracy_level=[0, 1, 2, 3, 4],
)
def matmul_n_bits(node: OnnxNode) -> None:
    if node.input(4):
        raise unsupported("it has g_idx; quantize the model without reordering")
    unpack = UnpackWeights(node["K"], node["N"], node["bits"], node["block_size"])
    weights = node.add(unpack, *node.inputs[1:4])
    _with_bias(node, node.add(MatMul(), node.inputs[0], weights), node.input(5))


def _with_bias(node: OnnxNode, product: str, bias: str) -> None:
    node.becomes(Add(), *filter(None, (product, bias)))


OPERATORS.section("QOperator", "Each gives the bytes of the QDQ pattern that it stands for")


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


@OPERATORS.declare("com.microsoft.QLinearWhere", inputs=9)
def where(node: OnnxNode) -> None:
    _apply(node, "Where", (node.inputs[0], _real(node, 1), _real(node, 4)), result=7)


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
