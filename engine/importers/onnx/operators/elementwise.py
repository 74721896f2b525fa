"""Arithmetic, masks, activations and casts."""

from __future__ import annotations

import math

import numpy as np
from onnx import TensorProto

from gemmserve.engine.graph.operations import arithmetic, elementwise, masks
from gemmserve.engine.graph.operations.conversions import Convert
from gemmserve.engine.importers.onnx.nodes import MANY, Declarations, OnnxNode
from gemmserve.engine.importers.onnx.tensors import element_type
from gemmserve.kernels.steps import Curve

OPERATORS = Declarations()

LEAKY_SLOPE = float(np.float32(0.01))
_LARGEST_E5M2 = 57344.0  # of the one float8 type that a constant can be cast to

OPERATORS.same_as("Add", arithmetic.Add(), inputs=2)
OPERATORS.same_as("Sum", arithmetic.Add(), inputs=(1, MANY))
OPERATORS.same_as("Sub", arithmetic.Subtract(), inputs=2)
OPERATORS.same_as("Mul", arithmetic.Multiply(), inputs=2)
OPERATORS.same_as("Div", arithmetic.Divide(), inputs=2)

OPERATORS.same_as("Not", masks.Not())
OPERATORS.same_as("Equal", masks.Equal(), inputs=2)
OPERATORS.same_as("Where", masks.Select(), inputs=3)

OPERATORS.same_as("Relu", elementwise.Clamp(low=0.0))
OPERATORS.same_as("Sigmoid", elementwise.Activate(Curve.SIGMOID))
OPERATORS.same_as("Tanh", elementwise.Activate(Curve.TANH))
OPERATORS.same_as("HardSwish", elementwise.Activate(Curve.HARD_SWISH))


@OPERATORS.declare("LeakyRelu", alpha=LEAKY_SLOPE)
def leaky_relu(node: OnnxNode) -> None:
    node.becomes(elementwise.Activate(Curve.LEAKY_RELU, node["alpha"]))


@OPERATORS.declare("HardSigmoid", alpha=0.2, beta=0.5)
def hard_sigmoid(node: OnnxNode) -> None:
    node.becomes(elementwise.HardSigmoid(node["alpha"], node["beta"]))


@OPERATORS.declare("Clip", inputs=(1, 3), min=-math.inf, max=math.inf)
def clip(node: OnnxNode) -> None:
    bounds = node.parameter(1, "min"), node.parameter(2, "max")
    node.becomes(elementwise.Clamp(), node.inputs[0], *bounds)


# The ratio, the seed and the second output, a mask, matter only in training.
@OPERATORS.declare("Dropout", inputs=(1, 3), unread_outputs=1, ratio=0.5, seed=0)
def dropout(node: OnnxNode) -> None:
    node.becomes(elementwise.Dropout(), node.inputs[0], node.input(2))


# `round_mode` is only about a type that is refused.
@OPERATORS.declare("Cast", to=int, saturate=[1, 0], round_mode=["up", "down", "nearest"])
def cast(node: OnnxNode) -> None:
    saturates = node["saturate"] and node["to"] == TensorProto.FLOAT8E5M2
    node.becomes(Convert(element_type(node["to"]), _LARGEST_E5M2 if saturates else None))
