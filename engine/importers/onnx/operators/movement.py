"""Constants, shapes, and operators that move elements."""

from __future__ import annotations

from typing import get_args

import numpy as np

from gemmserve.engine.graph.operations.layers.reductions import Reduce
from gemmserve.engine.graph.operations.movement import (
    blocks,
    gathers,
    padding,
    rearranging,
    shapes,
    slices,
)
from gemmserve.engine.graph.operations.movement.grid_sample import GridSample
from gemmserve.engine.graph.operations.movement.resizing import Coordinates, Resize
from gemmserve.engine.graph.refusals import malformed
from gemmserve.engine.importers.onnx.nodes import FLAG, MANY, Declarations, OnnxNode

OPERATORS = Declarations()

_ZERO = np.zeros(1, np.float32)

OPERATORS.section("Constants and shapes", "A `Range` must not depend on data")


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
    if node["value"].size != 1:
        raise malformed("its value must be one number")
    node.becomes(shapes.Expand(), node["value"].reshape(()), node.inputs[0])


@OPERATORS.declare("Shape", start=0, end=2**31)
def shape(node: OnnxNode) -> None:
    node.becomes(shapes.ShapeOf(node["start"], node["end"]))


@OPERATORS.declare("Size")
def size(node: OnnxNode) -> None:
    node.becomes(Reduce("product", keep_axes=False), node.add(shapes.ShapeOf(), *node.inputs))


@OPERATORS.declare("Range", inputs=3, stash_type=[1])
def range_(node: OnnxNode) -> None:
    node.becomes(shapes.Range())


OPERATORS.section("Movement", "Of any type. Negative pads cut")
OPERATORS.same_as("Expand", shapes.Expand(), inputs=2)
OPERATORS.same_as("Tile", shapes.Tile(), inputs=2)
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
    node.becomes(rearranging.Transpose(node["perm"]))


@OPERATORS.declare("Concat", inputs=(1, MANY), axis=int)
def concat(node: OnnxNode) -> None:
    node.becomes(rearranging.Concat(node["axis"]))


@OPERATORS.declare(
    "Pad", inputs=(1, 4), mode=["constant", "edge", "reflect", "wrap"], pads=(), value=0.0
)
def pad(node: OnnxNode) -> None:
    parameters = node.parameter(1, "pads"), node.parameter(2, "value"), node.input(3)
    node.becomes(padding.Pad(node["mode"]), node.inputs[0], *parameters)


@OPERATORS.declare("Slice", inputs=(1, 5), starts=(), ends=(), axes=())
def slice_(node: OnnxNode) -> None:
    bounds = node.parameter(1, "starts"), node.parameter(2, "ends"), node.parameter(3, "axes")
    node.becomes(slices.Slice(), node.inputs[0], *bounds, node.input(4))


@OPERATORS.declare("Split", inputs=(1, 2), outputs=MANY, axis=0, split=(), num_outputs=0)
def split(node: OnnxNode) -> None:
    if node.given.get("num_outputs", count := len(node.outputs)) != count:
        raise malformed(f"num_outputs must be {count}")
    node.becomes(slices.Split(node["axis"], count), node.inputs[0], node.parameter(1, "split"))


@OPERATORS.declare("DepthToSpace", blocksize=int, mode=["DCR", "CRD"])
def depth_to_space(node: OnnxNode) -> None:
    node.becomes(blocks.DepthToSpace(node["blocksize"], node["mode"] == "CRD"))


@OPERATORS.declare("SpaceToDepth", blocksize=int, mode=["DCR", "CRD"])
def space_to_depth(node: OnnxNode) -> None:
    node.becomes(blocks.SpaceToDepth(node["blocksize"], node["mode"] == "CRD"))


OPERATORS.section("Gathers", "Indices may be data. A stray one fails the request")


@OPERATORS.declare("Gather", inputs=2, axis=0)
def gather(node: OnnxNode) -> None:
    node.becomes(slices.Pick(node["axis"]))


@OPERATORS.declare("GatherElements", inputs=2, axis=0)
def gather_elements(node: OnnxNode) -> None:
    node.becomes(gathers.PickElements(node["axis"]))


@OPERATORS.declare("GatherND", inputs=2, batch_dims=0)
def gather_nd(node: OnnxNode) -> None:
    node.becomes(gathers.PickSlices(node["batch_dims"]))


OPERATORS.section("Resizing", "Nearest, linear and cubic, in all coordinate modes")


@OPERATORS.declare(
    "Resize",
    inputs=(1, 4),
    mode=["nearest", "linear", "cubic"],
    coordinate_transformation_mode=list(get_args(Coordinates)),
    nearest_mode=["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"],
    axes=(),
    keep_aspect_ratio_policy=["stretch", "not_larger", "not_smaller"],
    cubic_coeff_a=-0.75,
    antialias=FLAG,
    exclude_outside=FLAG,
    extrapolation_value=0.0,
)
def resize(node: OnnxNode) -> None:
    if node.opset < 11:
        return upsample(node)
    operation = Resize(
        node["mode"],
        node["coordinate_transformation_mode"],
        node["nearest_mode"],
        node["axes"],
        node["keep_aspect_ratio_policy"],
        node["cubic_coeff_a"],
        bool(node["antialias"]),
        bool(node["exclude_outside"]),
        node["extrapolation_value"],
    )
    return node.becomes(operation)


@OPERATORS.declare("Upsample", inputs=2, mode=["nearest", "linear"])
def upsample(node: OnnxNode) -> None:
    operation = Resize(node["mode"], "asymmetric", "by_scale")
    node.becomes(operation, node.inputs[0], None, node.input(1))


# Before opset 20, the modes were called bilinear and bicubic.
@OPERATORS.declare(
    "GridSample",
    inputs=2,
    mode=["linear", "nearest", "cubic", "bilinear", "bicubic"],
    padding_mode=["zeros", "border", "reflection"],
    align_corners=FLAG,
)
def grid_sample(node: OnnxNode) -> None:
    mode = node["mode"].removeprefix("bi")
    node.becomes(GridSample(mode, node["padding_mode"], bool(node["align_corners"])))
