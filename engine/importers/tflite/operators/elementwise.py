"""Arithmetic, activations and conversions."""

from __future__ import annotations

import math

import numpy as np

from gemmserve.engine.graph.operation import Operation
from gemmserve.engine.graph.operations.conversions.casts import Convert
from gemmserve.engine.graph.operations.conversions.quantizing import Dequantize
from gemmserve.engine.graph.operations.elementwise.activations import Activate, Clamp
from gemmserve.engine.graph.operations.elementwise.arithmetic import Add, Divide, Multiply, Subtract
from gemmserve.engine.graph.operations.elementwise.formulas import Formula
from gemmserve.engine.graph.operations.elementwise.masks import Select
from gemmserve.engine.graph.operations.fixed_point import arithmetic as fixed
from gemmserve.engine.graph.operations.fixed_point.quantization import QuantizeAway
from gemmserve.engine.graph.operations.fixed_point.tables import FixedFunction, Function
from gemmserve.engine.graph.refusals import malformed, unsupported
from gemmserve.engine.importers.tflite.nodes import (
    ANY,
    FLOATS,
    MANY,
    NUMBERS,
    REALS,
    Declarations,
    FileNode,
)
from gemmserve.kernels.buffers import FLOAT32
from gemmserve.kernels.steps import Curve

OPERATORS = Declarations()
declare = OPERATORS.declare

_BOTH, _PLAIN, _SIGNED = (0, 1), ("float32", "int32"), ("float32", "int8")

# The operation for floats and int32, and the one for 8 bits.
_PAIRS = {
    "ADD": (Add(), fixed.FixedAdd),
    "SUB": (Subtract(), fixed.FixedSubtract),
    "MUL": (Multiply(), fixed.FixedMultiply),
    "PRELU": (Formula("prelu"), fixed.FixedPRelu),
}
_CURVES: dict[str, tuple[Operation, Function]] = {
    "LOGISTIC": (Activate(Curve.SIGMOID), "sigmoid"),
    "TANH": (Activate(Curve.TANH), "tanh"),
    "HARD_SWISH": (Activate(Curve.HARD_SWISH), "hard_swish"),
    "ABS": (Formula("abs"), "abs"),
    "EXP": (Formula("exp"), "exp"),
    "ELU": (Formula("elu", (1.0,)), "elu"),
}
_BOUNDS = {
    "RELU": (0.0, math.inf),
    "RELU6": (0.0, 6.0),
    "RELU_N1_TO_1": (-1.0, 1.0),
    "RELU_0_TO_1": (0.0, 1.0),
}


def _same_as(
    name: str, formula: str, types: tuple[str, ...], inputs: int = 1, converts: bool = False
) -> None:
    register = declare(name, types=types, inputs=inputs, data=range(inputs), converts=converts)
    register(lambda node: node.becomes(Formula(formula)))


for _name in ("SQRT", "LOG", "SIN", "COS", "FLOOR", "CEIL", "ROUND"):
    _same_as(_name, _name.lower(), FLOATS)
for _name in ("EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL"):
    _same_as(_name, _name.lower().replace("_", "_or_"), _PLAIN, 2, converts=True)
_same_as("NEG", "negate", _PLAIN)
_same_as("POW", "power", FLOATS, 2)
_same_as("FLOOR_MOD", "modulo", _PLAIN, 2)
_same_as("MINIMUM", "min", NUMBERS, 2)  # of the raw values, as in LiteRT
_same_as("MAXIMUM", "max", NUMBERS, 2)
_same_as("LOGICAL_AND", "and", ("bool",), 2)
_same_as("LOGICAL_OR", "or", ("bool",), 2)
_same_as("LOGICAL_NOT", "not", ("bool",))


@declare("ADD", types=NUMBERS, options="Add", inputs=2, data=_BOTH)
@declare("SUB", types=NUMBERS, options="Sub", inputs=2, data=_BOTH)
@declare("MUL", types=NUMBERS, options="Mul", inputs=2, data=_BOTH)
@declare("PRELU", types=REALS, inputs=2, data=_BOTH)
def _pair(node: FileNode) -> None:
    plain, in_8_bits = _PAIRS[node.kind]
    if node.is_8_bit:
        return node.becomes(in_8_bits(node.levels(0), node.levels(1), node.output.quantization))
    return node.becomes(plain)


@declare("ADD_N", types=FLOATS, inputs=(1, MANY), data=range(MANY))
def _add_all(node: FileNode) -> None:
    node.becomes(Add())


@declare("DIV", types=_PLAIN, options="Div", inputs=2, data=_BOTH)
def _divide(node: FileNode) -> None:
    node.becomes(Divide())


@declare("FLOOR_DIV", types=_PLAIN, inputs=2, data=_BOTH)
def _floor_divide(node: FileNode) -> None:
    a, b = node.input(0), node.input(1)
    multiple = node.add(Subtract(), a, node.add(Formula("modulo"), a, b))
    if node.is_float:
        return node.becomes(Formula("round"), node.add(Divide(), multiple, b))
    return node.becomes(Divide(), multiple, b)


@declare("SQUARE", types=FLOATS)
def _square(node: FileNode) -> None:
    node.becomes(Multiply(), node.input(0), node.input(0))


@declare("SQUARED_DIFFERENCE", types=(*_SIGNED, "int32"), inputs=2, data=_BOTH)
def _squared_difference(node: FileNode) -> None:
    if node.is_8_bit:
        levels = node.levels(0), node.levels(1), node.output.quantization
        return node.becomes(fixed.FixedSquaredDifference(*levels))
    difference = node.add(Subtract(), node.input(0), node.input(1))
    return node.becomes(Multiply(), difference, difference)


@declare("NOT_EQUAL", types=_PLAIN, inputs=2, data=_BOTH, converts=True)
def _not_equal(node: FileNode) -> None:
    node.becomes(Formula("not"), node.add(Formula("equal"), node.input(0), node.input(1)))


@declare("SELECT_V2", types=NUMBERS, inputs=3, data=(1, 2))
def _select(node: FileNode) -> None:
    node.becomes(Select())


def _table(node: FileNode, function: Function, slope: float = 1.0) -> FixedFunction:
    return FixedFunction(function, node.levels(0), node.output.quantization, slope)


@declare("LOGISTIC", "TANH", "HARD_SWISH", types=REALS)
@declare("ABS", "EXP", "ELU", types=_SIGNED)
def _curve(node: FileNode) -> None:
    of_floats, function = _CURVES[node.kind]
    node.becomes(of_floats if node.is_float else _table(node, function))


@declare(*_BOUNDS, types=REALS)
def _relu(node: FileNode) -> None:
    if node.is_float:
        return node.becomes(Clamp(*_BOUNDS[node.kind]))
    return node.becomes(_table(node, "leaky_relu"), bounds=_BOUNDS[node.kind])


@declare("LEAKY_RELU", types=REALS, options="LeakyRelu")
def _leaky_relu(node: FileNode) -> None:
    slope = node["Alpha"]
    curve = Activate(Curve.LEAKY_RELU, slope)
    node.becomes(curve if node.is_float else _table(node, "leaky_relu", slope))


@declare("RSQRT", types=_SIGNED)
def _inverse_root(node: FileNode) -> None:
    if node.is_8_bit:
        return node.becomes(_table(node, "rsqrt"))
    return node.becomes(Formula("reciprocal"), node.add(Formula("sqrt"), node.input(0)))


@declare("GELU", types=FLOATS, options="Gelu")
def _gelu(node: FileNode) -> None:
    node.becomes(Formula("gelu_tanh" if node["Approximate"] else "gelu"))


@declare("QUANTIZE", types=REALS, converts=True)
def _quantize(node: FileNode) -> None:
    levels = node.output.quantization
    node.becomes(QuantizeAway(levels) if node.is_float else _table(node, "requantize"))


@declare("DEQUANTIZE", types=("int8", "uint8", "int16", "float16"), converts=True)
def _dequantize(node: FileNode) -> None:
    source = node.tensor(0)
    if node.output.dtype != FLOAT32:
        raise malformed("its result must be float32")
    if source.kind == "float16":
        return node.becomes(Convert(FLOAT32))
    if source.scales.size <= 1:
        return node.becomes(Dequantize(), source.name, *source.quantization.arrays())
    zero_points = np.broadcast_to(source.zero_points, source.scales.shape)
    if not np.array_equal(levels := zero_points.astype(source.dtype), zero_points):
        raise malformed("its zero points are out of range")
    return node.becomes(Dequantize(source.axis), source.name, source.scales, levels)


@declare("CAST", types=ANY, converts=True)
def _cast(node: FileNode) -> None:
    if node.output.kind not in ANY:
        raise unsupported(f"it cannot give {node.output.kind}")
    node.becomes(Convert(node.output.dtype))
