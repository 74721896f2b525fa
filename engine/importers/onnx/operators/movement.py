"""Constants, shapes, and operators that move elements."""

from __future__ import annotations

import numpy as np

from gemmserve.engine.graph.operations import movement, parts, shapes
from gemmserve.engine.graph.refusals import malformed
from gemmserve.engine.importers.onnx.nodes import FLAG, MANY, Declarations, OnnxNode

OPERATORS = Declarations()

_ZERO = np.zeros(1, np.float32)


@OPERATORS.declare(
    "Constant",
    inputs=0,
    value=_ZERO,
    value_float=0.0,
    value_floats=_ZERO,
    value_int=0,
    value_ints=(),
)
def constant(node: OnnxNode) -> None:
    if len(node.given) != 1:
        raise malformed("it needs exactly one value")
    [(name, value)] = node.given.items()
    array = value if isinstance(value, np.ndarray) else node.parameter(0, name)
    node.becomes(shapes.Identity(), array)


@OPERATORS.declare("ConstantOfShape", value=_ZERO)
def constant_of_shape(node: OnnxNode) -> None:
    node.becomes(shapes.Fill(), node.inputs[0], node["value"])


@OPERATORS.declare("Shape", start=0, end=2**31)
def shape(node: OnnxNode) -> None:
    node.becomes(shapes.ShapeOf(node["start"], node["end"]))


OPERATORS.same_as("Identity", shapes.Identity())


@OPERATORS.declare("Reshape", inputs=2, allowzero=FLAG)
def reshape(node: OnnxNode) -> None:
    node.becomes(shapes.Reshape(zero_keeps=not node["allowzero"]))


@OPERATORS.declare("Flatten", axis=1)
def flatten(node: OnnxNode) -> None:
    node.becomes(shapes.Flatten(node["axis"]))


@OPERATORS.declare("Squeeze", inputs=(1, 2), axes=())
def squeeze(node: OnnxNode) -> None:
    node.becomes(shapes.Squeeze(), node.inputs[0], node.parameter(1, "axes"))


@OPERATORS.declare("Unsqueeze", inputs=(1, 2), axes=())
def unsqueeze(node: OnnxNode) -> None:
    node.becomes(shapes.Unsqueeze(), node.inputs[0], node.parameter(1, "axes"))


@OPERATORS.declare("Transpose", perm=())
def transpose(node: OnnxNode) -> None:
    node.becomes(movement.Transpose(node["perm"]))


@OPERATORS.declare("Concat", inputs=(1, MANY), axis=int)
def concat(node: OnnxNode) -> None:
    node.becomes(movement.Concat(node["axis"]))


@OPERATORS.declare("Pad", inputs=(1, 4), mode=["constant"], pads=(), value=0.0)
def pad(node: OnnxNode) -> None:
    parameters = node.parameter(1, "pads"), node.parameter(2, "value"), node.input(3)
    node.becomes(movement.Pad(), node.inputs[0], *parameters)


@OPERATORS.declare("Slice", inputs=(1, 5), starts=(), ends=(), axes=())
def slice_(node: OnnxNode) -> None:
    bounds = node.parameter(1, "starts"), node.parameter(2, "ends"), node.parameter(3, "axes")
    node.becomes(parts.Slice(), node.inputs[0], *bounds, node.input(4))


@OPERATORS.declare("Split", inputs=(1, 2), outputs=MANY, axis=0, split=(), num_outputs=0)
def split(node: OnnxNode) -> None:
    if node.given.get("num_outputs", count := len(node.outputs)) != count:
        raise malformed(f"num_outputs must be {count}")
    node.becomes(parts.Split(node["axis"], count), node.inputs[0], node.parameter(1, "split"))


@OPERATORS.declare("Gather", inputs=2, axis=0)
def gather(node: OnnxNode) -> None:
    node.becomes(parts.Pick(node["axis"]))
