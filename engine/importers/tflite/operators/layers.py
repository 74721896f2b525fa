"""Pools, reductions, softmax and resizing."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from gemmserve.engine.graph.operation import Operation
from gemmserve.engine.graph.operations.conversions.casts import Convert
from gemmserve.engine.graph.operations.elementwise.activations import Clamp
from gemmserve.engine.graph.operations.elementwise.arithmetic import Divide, Multiply
from gemmserve.engine.graph.operations.fixed_point.reductions import (
    FixedAveragePool,
    FixedSoftmax,
    FixedSum,
)
from gemmserve.engine.graph.operations.fixed_point.resize import FixedResize
from gemmserve.engine.graph.operations.layers.pools import AveragePool, MaxPool, Mean
from gemmserve.engine.graph.operations.layers.ranking import ArgExtreme
from gemmserve.engine.graph.operations.layers.reductions import Reduce
from gemmserve.engine.graph.operations.layers.softmax import LogSoftmax, Softmax
from gemmserve.engine.graph.refusals import malformed
from gemmserve.engine.importers.tflite.nodes import FLOATS, NUMBERS, REALS, Declarations, FileNode
from gemmserve.engine.importers.tflite.operators.products import window_of
from gemmserve.kernels.buffers import FLOAT32, Array

OPERATORS = Declarations()
declare = OPERATORS.declare


@declare("AVERAGE_POOL_2D", "MAX_POOL_2D", types=REALS, options="Pool2D")
def _pool(node: FileNode) -> None:
    window = replace(window_of(node), size=(node["FilterHeight"], node["FilterWidth"]))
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
