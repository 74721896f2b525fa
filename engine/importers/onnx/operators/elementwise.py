"""Arithmetic, masks, activations and casts."""

from __future__ import annotations

import math
from functools import partial, reduce

import numpy as np
from onnx import TensorProto

from gemmserve.engine.graph.operations.conversions.casts import Convert, ConvertLike
from gemmserve.engine.graph.operations.elementwise import activations, arithmetic, masks
from gemmserve.engine.graph.operations.elementwise.formulas import Formula
from gemmserve.engine.graph.refusals import malformed
from gemmserve.engine.importers.onnx.nodes import FLAG, MANY, Declarations, OnnxNode
from gemmserve.engine.importers.onnx.tensors import element_type
from gemmserve.kernels.steps import Curve

OPERATORS = Declarations()

_LEAKY_SLOPE = float(np.float32(0.01))
_LARGEST_E5M2 = 57344.0  # of the one float8 type that a constant can be cast to


def _formula(op: str, name: str, inputs: int = 1, **attributes: float | list[int]) -> None:
    """Declares a line of formula_table.py, whose parameters are these attributes."""

    @OPERATORS.declare(op, inputs=inputs, **attributes)  # type: ignore[arg-type]
    def rule(node: OnnxNode) -> None:
        node.becomes(Formula(name, tuple(float(node[key]) for key in attributes)))


OPERATORS.section("Arithmetic", "With broadcasting, in float32 and in [integers](#integers)")
OPERATORS.same_as("Add", arithmetic.Add(), inputs=2)
OPERATORS.same_as("Sum", arithmetic.Add(), inputs=(1, MANY))
OPERATORS.same_as("Sub", arithmetic.Subtract(), inputs=2)
OPERATORS.same_as("Mul", arithmetic.Multiply(), inputs=2)
OPERATORS.same_as("Div", arithmetic.Divide(), inputs=2)
_formula("Pow", "power", inputs=2)
_formula("Neg", "negate")
_formula("Abs", "abs")
_formula("Sign", "sign")


@OPERATORS.declare("Mod", inputs=2, fmod=FLAG)
def mod(node: OnnxNode) -> None:
    node.becomes(Formula("remainder" if node["fmod"] else "modulo"))


def _extreme(name: str, node: OnnxNode) -> None:
    best = reduce(lambda a, b: node.add(Formula(name), a, b), node.inputs[:-1] or node.inputs)
    node.becomes(Formula(name), best, node.inputs[-1])


OPERATORS.declare("Min", inputs=(1, MANY))(partial(_extreme, "min"))
OPERATORS.declare("Max", inputs=(1, MANY))(partial(_extreme, "max"))

OPERATORS.section("Functions", "Of float32. An angle beyond 2^20 fails the request")
_formula("Floor", "floor")
_formula("Ceil", "ceil")
_formula("Round", "round")
_formula("Reciprocal", "reciprocal")
_formula("Sqrt", "sqrt")
_formula("Exp", "exp")
_formula("Expm1", "expm1")
_formula("Log", "log")
_formula("Log1p", "log1p")
_formula("Erf", "erf")
_formula("Sin", "sin")
_formula("Cos", "cos")


@OPERATORS.declare("Mean", inputs=(1, MANY))
def mean(node: OnnxNode) -> None:
    count = np.array(len(node.inputs), np.float32)
    node.becomes(arithmetic.Divide(), node.add(arithmetic.Add(), *node.inputs), count)


OPERATORS.section("Comparisons, logic and bits")
_formula("Equal", "equal", inputs=2)
_formula("Less", "less", inputs=2)
_formula("LessOrEqual", "less_or_equal", inputs=2)
_formula("Greater", "greater", inputs=2)
_formula("GreaterOrEqual", "greater_or_equal", inputs=2)
_formula("IsNaN", "is_nan")
_formula("IsInf", "is_infinite", detect_negative=[1, 0], detect_positive=[1, 0])
_formula("Not", "not")
_formula("And", "and", inputs=2)
_formula("Or", "or", inputs=2)
_formula("Xor", "xor", inputs=2)
_formula("BitwiseNot", "not")
_formula("BitwiseAnd", "and", inputs=2)
_formula("BitwiseOr", "or", inputs=2)
_formula("BitwiseXor", "xor", inputs=2)
OPERATORS.same_as("Where", masks.Select(), inputs=3)


@OPERATORS.declare("BitShift", inputs=2, direction=str)
def bit_shift(node: OnnxNode) -> None:
    if node["direction"] not in ("LEFT", "RIGHT"):
        raise malformed("direction must be LEFT or RIGHT")
    node.becomes(Formula(f"shift_{node['direction'].lower()}"))


@OPERATORS.declare("Trilu", inputs=(1, 2), upper=[1, 0])
def trilu(node: OnnxNode) -> None:
    node.becomes(masks.Triangle(bool(node["upper"])))


OPERATORS.section("Activations", "Between two 8-bit tensors, a series of them is one table")
_formula("PRelu", "prelu", inputs=2)
_formula("Elu", "elu", alpha=1.0)
_formula("Selu", "selu", alpha=1.6732631921768188, gamma=1.0507010221481323)
_formula("Celu", "celu", alpha=1.0)
_formula("Softplus", "softplus")
_formula("Softsign", "softsign")
_formula("Mish", "mish")
_formula("Swish", "swish", alpha=1.0)
_formula("ThresholdedRelu", "threshold", alpha=1.0)
_formula("Shrink", "shrink", lambd=0.5, bias=0.0)
OPERATORS.same_as("Relu", activations.Clamp(low=0.0))
OPERATORS.same_as("Sigmoid", activations.Activate(Curve.SIGMOID))
OPERATORS.same_as("Tanh", activations.Activate(Curve.TANH))
OPERATORS.same_as("HardSwish", activations.Activate(Curve.HARD_SWISH))


@OPERATORS.declare("Gelu", approximate=["none", "tanh"])
def gelu(node: OnnxNode) -> None:
    node.becomes(Formula("gelu_tanh" if node["approximate"] == "tanh" else "gelu"))


@OPERATORS.declare("LeakyRelu", alpha=_LEAKY_SLOPE)
def leaky_relu(node: OnnxNode) -> None:
    node.becomes(activations.Activate(Curve.LEAKY_RELU, node["alpha"]))


@OPERATORS.declare("HardSigmoid", alpha=0.2, beta=0.5)
def hard_sigmoid(node: OnnxNode) -> None:
    node.becomes(activations.HardSigmoid(node["alpha"], node["beta"]))


@OPERATORS.declare("Clip", inputs=(1, 3), min=-math.inf, max=math.inf)
def clip(node: OnnxNode) -> None:
    bounds = node.parameter(1, "min"), node.parameter(2, "max")
    node.becomes(activations.Clamp(), node.inputs[0], *bounds)


# The ratio, the seed and the second output, a mask, matter only in training.
@OPERATORS.declare("Dropout", inputs=(1, 3), unread_outputs=1, ratio=0.5, seed=0)
def dropout(node: OnnxNode) -> None:
    node.becomes(activations.Dropout(), node.inputs[0], node.input(2))


OPERATORS.section("Casts", "Among the [types](models.md#types) that a model's inputs may have")


# `round_mode` is only about a type that is refused.
@OPERATORS.declare("Cast", to=int, saturate=[1, 0], round_mode=["up", "down", "nearest"])
def cast(node: OnnxNode) -> None:
    saturates = node["saturate"] and node["to"] == TensorProto.FLOAT8E5M2
    node.becomes(Convert(element_type(node["to"]), _LARGEST_E5M2 if saturates else None))


@OPERATORS.declare("CastLike", inputs=2, saturate=[1, 0], round_mode=["up", "down", "nearest"])
def cast_like(node: OnnxNode) -> None:
    node.becomes(ConvertLike())
