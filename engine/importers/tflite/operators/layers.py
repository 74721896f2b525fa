"""Products, pools, reductions, softmax and resizing."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from gemmserve.engine.graph.graph import Source
from gemmserve.engine.graph.operation import Operation
from gemmserve.engine.graph.operations.conversions.casts import Convert
from gemmserve.engine.graph.operations.conversions.quantizing import Dequantize, Quantize
from gemmserve.engine.graph.operations.elementwise.activations import Clamp
from gemmserve.engine.graph.operations.elementwise.arithmetic import Divide, Multiply
from gemmserve.engine.graph.operations.fixed_point.dense import FixedDense
from gemmserve.engine.graph.operations.fixed_point.reductions import (
    FixedAveragePool,
    FixedSoftmax,
    FixedSum,
)
from gemmserve.engine.graph.operations.fixed_point.resize import FixedResize
from gemmserve.engine.graph.operations.layers.conv_transpose import ConvTranspose
from gemmserve.engine.graph.operations.layers.pools import AveragePool, MaxPool, Mean
from gemmserve.engine.graph.operations.layers.products import Conv, Dense, MatMul
from gemmserve.engine.graph.operations.layers.reductions import ArgExtreme, Reduce
from gemmserve.engine.graph.operations.layers.softmax import LogSoftmax, Softmax
from gemmserve.engine.graph.operations.movement.rearranging import Transpose
from gemmserve.engine.graph.operations.movement.shapes import Reshape
from gemmserve.engine.graph.operations.shared.windows import Same, WindowSpec
from gemmserve.engine.graph.refusals import malformed, unsupported
from gemmserve.engine.importers.tflite.nodes import FLOATS, NUMBERS, REALS, Declarations, FileNode
from gemmserve.kernels.buffers import FLOAT32, Array

OPERATORS = Declarations()
declare = OPERATORS.declare

_SAME = 0  # the schema's padding. The other is VALID


def _window(node: FileNode) -> WindowSpec:
    strides, pads = (
        (node["StrideH"], node["StrideW"]),
        Same.AFTER if node["Padding"] == _SAME else (),
    )
    return WindowSpec(strides=strides, pads=pads, channels_last=True)


def _dilated(node: FileNode) -> WindowSpec:
    return replace(_window(node), dilations=(node["DilationHFactor"], node["DilationWFactor"]))


def _channels(node: FileNode, default: int) -> int:
    """Of the image, as the file declares them. Lowering checks that."""
    shape = node.tensor(0).shape
    return shape[3] if len(shape) == 4 else default


def _weights(node: FileNode, rank: int) -> tuple[int, ...]:
    if len(shape := node.tensor(1).shape) != rank or 0 in shape:
        raise malformed(f"its weights must have {rank} dimensions")
    return shape


def _bias(node: FileNode, index: int = 2) -> str:
    """LiteRT adds an int32 bias to the sums, whatever scale it states."""
    if node.has(index) and node.tensor(index).kind != ("float32" if node.is_float else "int32"):
        raise unsupported("its bias must be float32 with floats, and int32 with 8 bits")
    return node.input(index)


def _weight_levels(node: FileNode, axis: int, symmetric: bool) -> tuple[Array, int]:
    """Their scale or one for each channel, and their zero point."""
    weights = node.tensor(1)
    if weights.scales.size <= 1:
        scales, zero_point = weights.scales, weights.quantization.zero_point
    elif weights.kind == "int8" and (weights.axis, weights.scales.size) == (
        axis,
        weights.shape[axis],
    ):
        scales, zero_point, symmetric = weights.scales, int(weights.zero_points.any()), True
    else:
        raise unsupported("its weights need one scale, or in int8 one for each output channel")
    if symmetric and zero_point:
        raise unsupported("its weights must have the zero point 0")
    if not np.all(np.isfinite(scales) & (scales >= 0)):
        raise malformed("its weights' scales must be finite, and not negative")
    # A dead channel's may be 0. Either way, all its sums are rescaled to 0.
    return np.maximum(scales, np.finfo(FLOAT32).smallest_normal), zero_point


def _reals(node: FileNode, name: str, index: int) -> str:
    """Of a tensor that is quantized as that input is."""
    return node.add(Dequantize(), name, *node.levels(index).arrays())


def _rounded(node: FileNode, product: Operation, *inputs: Source) -> tuple[Source, ...]:
    """The inputs of the `Quantize` that a product of 8-bit operands will absorb."""
    return node.add(product, *inputs, rounding="double"), *node.output.quantization.arrays()


def _convolve(node: FileNode, conv: Operation, weights: str, axis: int = 0, image: int = 0) -> None:
    """`weights` are OHWI, and `axis` is where the file has their O. `image` is an input's index."""
    x, bias = node.input(image), _bias(node, max(image + 1, 2))
    if node.is_float:
        return node.becomes(conv, x, weights, bias)
    scales, zero_point = _weight_levels(node, axis, symmetric=node.output.kind == "int8")
    zero_points = np.full(scales.shape, zero_point, node.output.dtype)
    weights = node.add(Dequantize(axis=0), weights, scales, zero_points)
    return node.becomes(Quantize(), *_rounded(node, conv, _reals(node, x, image), weights, bias))


@declare("CONV_2D", types=REALS, options="Conv2D", inputs=(2, 3), data=(0, 1))
def _conv(node: FileNode) -> None:
    depth = _weights(node, 4)[3]
    groups = max(_channels(node, depth) // depth, 1)
    _convolve(node, Conv(_dilated(node), groups), node.input(1))


@declare("DEPTHWISE_CONV_2D", types=REALS, options="DepthwiseConv2D", inputs=(2, 3), data=(0, 1))
def _depthwise(node: FileNode) -> None:
    groups = _channels(node, _weights(node, 4)[3] // max(node["DepthMultiplier"], 1))
    weights = node.add(Transpose((3, 1, 2, 0)), node.input(1))
    _convolve(node, Conv(_dilated(node), groups), weights, axis=3)


@declare("TRANSPOSE_CONV", types=REALS, options="TransposeConv", inputs=(3, 4), data=(1, 2))
def _transposed_conv(node: FileNode) -> None:
    """Its first input is the result's shape, which is computed if any length is dynamic."""
    _weights(node, 4)
    known = node.tensor(0).data is not None
    plane = tuple(node.numbers(0, "shape")[1:3]) if known else node.output.signature[1:3]
    if len(plane) != 2 or min(plane) < 1:
        raise unsupported("its result's height and width must be constants")
    # A VALID result is at least as long as all that the kernel touches, so nothing is cut then.
    window = replace(_window(node), pads=Same.AFTER)
    _convolve(node, ConvTranspose(window, plane=plane), node.input(1), image=2)


@declare("FULLY_CONNECTED", types=REALS, options="FullyConnected", inputs=(2, 3), data=(0, 1))
def _dense(node: FileNode) -> None:
    if node["WeightsFormat"]:
        raise unsupported("its weights are shuffled")
    x, depth = node.input(0), _weights(node, 2)[1]
    if not node["KeepNumDims"]:
        x = node.add(Reshape(), x, np.array([-1, depth]))
    if node.is_float:
        return node.becomes(Dense(transpose_b=True), x, node.input(1), _bias(node))
    scales, zero_point = _weight_levels(node, axis=0, symmetric=False)
    dense = FixedDense(node.levels(0), node.output.quantization, zero_point)
    return node.becomes(dense, x, node.input(1), scales, _bias(node))


@declare("BATCH_MATMUL", types=("float32", "int8"), options="BatchMatMul", inputs=2, data=(0, 1))
def _matmul(node: FileNode) -> None:
    operands = [node.input(0), node.input(1)]
    for index, option in enumerate(("AdjX", "AdjY")):
        if node[option]:
            rank = len(node.tensor(index).shape)
            swap = Transpose((*range(rank - 2), rank - 1, rank - 2))
            operands[index] = node.add(swap, operands[index])
    if node.is_float:
        return node.becomes(MatMul(), *operands)
    reals = (_reals(node, name, index) for index, name in enumerate(operands))
    return node.becomes(Quantize(), *_rounded(node, MatMul(), *reals))


@declare("AVERAGE_POOL_2D", "MAX_POOL_2D", types=REALS, options="Pool2D")
def _pool(node: FileNode) -> None:
    window = replace(_window(node), size=(node["FilterHeight"], node["FilterWidth"]))
    average = AveragePool(window) if node.is_float else FixedAveragePool(window)
    node.becomes(MaxPool(window) if node.kind == "MAX_POOL_2D" else average)


def _axes(node: FileNode) -> Array:
    """LiteRT lets an axis be named twice."""
    rank = len(node.tensor(0).shape)
    axes = {axis + rank if -rank <= axis < 0 else axis for axis in node.numbers(1, "axes")}
    return np.array(sorted(axes), np.int64)


@declare("MEAN", types=REALS, options="Reducer", inputs=2)
@declare("SUM", types=NUMBERS, options="Reducer", inputs=2)
def _sum(node: FileNode) -> None:
    mean, keep = node.kind == "MEAN", node["KeepDims"]
    operation: Operation = Mean(keep, False) if mean else Reduce("sum", keep, False)
    if node.is_8_bit:
        operation = FixedSum(node.levels(0), node.output.quantization, mean, keep)
    node.becomes(operation, node.input(0), _axes(node))


@declare("REDUCE_MAX", "REDUCE_MIN", types=NUMBERS, options="Reducer", inputs=2)
def _extreme(node: FileNode) -> None:
    reduce = Reduce("max" if node.kind == "REDUCE_MAX" else "min", node["KeepDims"], False)
    node.becomes(reduce, node.input(0), _axes(node))


@declare("REDUCE_PROD", types=("float32", "int32"), options="Reducer", inputs=2)
def _product(node: FileNode) -> None:
    node.becomes(Reduce("product", node["KeepDims"], False), node.input(0), _axes(node))


@declare("ARG_MAX", "ARG_MIN", types=NUMBERS, inputs=2, converts=True)
def _index_of_extreme(node: FileNode) -> None:
    if node.output.kind not in ("int32", "int64"):
        raise malformed("its result must be int32 or int64")
    extreme = ArgExtreme(node.number(1, "axis"), node.kind == "ARG_MAX", keep_axis=False)
    node.becomes(Convert(node.output.dtype), node.add(extreme, node.input(0)))


@declare("SOFTMAX", types=REALS, options="Softmax")
def _softmax(node: FileNode) -> None:
    x, beta = node.input(0), node["Beta"]
    if node.is_8_bit:
        return node.becomes(FixedSoftmax(node.levels(0), beta))
    return node.becomes(
        Softmax(), x if beta == 1 else node.add(Multiply(), x, np.array(beta, FLOAT32))
    )


@declare("LOG_SOFTMAX", types=FLOATS)
def _log_softmax(node: FileNode) -> None:
    node.becomes(LogSoftmax())


@declare("L2_NORMALIZATION", types=FLOATS, options="L2Norm")
def _normalize(node: FileNode) -> None:
    length = node.add(Reduce("l2"), node.input(0), np.array([-1]))
    node.becomes(Divide(), node.input(0), node.add(Clamp(low=1e-6), length))


@declare("RESIZE_BILINEAR", types=REALS, options="ResizeBilinear", inputs=2)
@declare("RESIZE_NEAREST_NEIGHBOR", types=REALS, options="ResizeNearestNeighbor", inputs=2)
def _resize(node: FileNode) -> None:
    bilinear, corners, centres = (
        node.kind == "RESIZE_BILINEAR",
        node["AlignCorners"],
        node["HalfPixelCenters"],
    )
    if bilinear and corners and centres:
        raise malformed("it cannot both align corners and have half-pixel centres")
    node.becomes(FixedResize(bilinear, corners, centres))
