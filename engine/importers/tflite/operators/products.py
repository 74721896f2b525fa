"""Convolutions and matrix products."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from gemmserve.engine.graph.graph import Source
from gemmserve.engine.graph.operation import Operation
from gemmserve.engine.graph.operations.conversions.quantizing import Dequantize, Quantize
from gemmserve.engine.graph.operations.fixed_point.dense import FixedDense
from gemmserve.engine.graph.operations.layers.conv_transpose import ConvTranspose
from gemmserve.engine.graph.operations.layers.convolutions import Conv
from gemmserve.engine.graph.operations.layers.products import Dense, MatMul
from gemmserve.engine.graph.operations.movement.rearranging import Transpose
from gemmserve.engine.graph.operations.movement.shapes import Reshape
from gemmserve.engine.graph.operations.shared.windows import Same, WindowSpec
from gemmserve.engine.graph.refusals import malformed, unsupported
from gemmserve.engine.importers.tflite.nodes import REALS, Declarations, FileNode
from gemmserve.kernels.buffers import FLOAT32, Array

OPERATORS = Declarations()
declare = OPERATORS.declare

_SAME = 0  # the schema's padding. The other is VALID


def window_of(node: FileNode) -> WindowSpec:
    strides, pads = (
        (node["StrideH"], node["StrideW"]),
        Same.AFTER if node["Padding"] == _SAME else (),
    )
    return WindowSpec(strides=strides, pads=pads, channels_last=True)


def _dilated(node: FileNode) -> WindowSpec:
    return replace(window_of(node), dilations=(node["DilationHFactor"], node["DilationWFactor"]))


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
    window = replace(window_of(node), pads=Same.AFTER)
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
