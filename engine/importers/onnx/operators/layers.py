"""Products, pools and norms."""

from __future__ import annotations

from typing import Any

from gemmserve.engine.graph.operations import elementwise, pools, products
from gemmserve.engine.graph.operations.windows import Same, WindowSpec
from gemmserve.engine.graph.refusals import malformed, unsupported
from gemmserve.engine.importers.onnx.nodes import FLAG, Declarations, OnnxNode

OPERATORS = Declarations()

WINDOW: dict[str, Any] = {
    "auto_pad": ["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"],
    **dict.fromkeys(("kernel_shape", "strides", "dilations", "pads"), ()),
}
POOL: dict[str, Any] = {**WINDOW, "ceil_mode": FLAG}


def _window(node: OnnxNode, ceil: bool = False) -> WindowSpec:
    """Automatic padding fixes the result's size, so it leaves `ceil` nothing to do."""
    if len(node["kernel_shape"]) > 2:
        raise unsupported("windows must have one or two dimensions")
    shape = node["kernel_shape"], node["strides"], node["dilations"]
    if (mode := node["auto_pad"]) == "NOTSET":
        return WindowSpec(*shape, node["pads"], ceil)
    if any(node["pads"]):
        raise malformed("it has both pads and auto_pad")
    if mode == "VALID":
        return WindowSpec(*shape)
    return WindowSpec(*shape, Same.AFTER if mode == "SAME_UPPER" else Same.BEFORE)


def _pool_window(node: OnnxNode) -> WindowSpec:
    if not node["kernel_shape"]:
        raise malformed("it needs a kernel_shape")
    return _window(node, bool(node["ceil_mode"]))


@OPERATORS.declare("Conv", inputs=(2, 3), group=1, **WINDOW)
def conv(node: OnnxNode) -> None:
    node.becomes(products.Conv(_window(node), node["group"]))


@OPERATORS.declare("ConvInteger", inputs=(2, 4), group=1, **WINDOW)
def conv_integer(node: OnnxNode) -> None:
    node.becomes(products.IntegerConv(_window(node), node["group"]))


@OPERATORS.declare("Gemm", inputs=(2, 3), alpha=1.0, beta=1.0, transA=FLAG, transB=FLAG)
def gemm(node: OnnxNode) -> None:
    transposed = bool(node["transA"]), bool(node["transB"])
    node.becomes(products.Dense(node["alpha"], node["beta"], *transposed))


OPERATORS.same_as("MatMul", products.MatMul(), inputs=2)
OPERATORS.same_as("MatMulInteger", products.IntegerMatMul(), inputs=(2, 4))


# The second output, and `storage_order`, are about indices.
@OPERATORS.declare("MaxPool", unread_outputs=1, storage_order=FLAG, **POOL)
def max_pool(node: OnnxNode) -> None:
    node.becomes(pools.MaxPool(_pool_window(node)))


@OPERATORS.declare("AveragePool", count_include_pad=FLAG, **POOL)
def average_pool(node: OnnxNode) -> None:
    node.becomes(pools.AveragePool(_pool_window(node), bool(node["count_include_pad"])))


OPERATORS.same_as("GlobalMaxPool", pools.GlobalMaxPool())
OPERATORS.same_as("GlobalAveragePool", pools.GlobalAveragePool())


@OPERATORS.declare("ReduceMean", inputs=(1, 2), axes=(), keepdims=[1, 0], noop_with_empty_axes=FLAG)
def reduce_mean(node: OnnxNode) -> None:
    mean = pools.Mean(bool(node["keepdims"]), all_by_default=not node["noop_with_empty_axes"])
    node.becomes(mean, node.inputs[0], node.parameter(1, "axes"))


# Before opset 14 it is in training mode if it has more outputs, whether or not they are read.
@OPERATORS.declare("BatchNormalization", inputs=5, epsilon=1e-5, momentum=0.9, training_mode=[0])
def batch_normalization(node: OnnxNode) -> None:
    node.becomes(elementwise.BatchNorm(node["epsilon"]))


@OPERATORS.declare("Softmax", axis=-1)
def softmax(node: OnnxNode) -> None:
    if node.opset >= 13:
        node.becomes(elementwise.Softmax(node["axis"]))
    else:
        node.becomes(elementwise.Softmax(node.given.get("axis", 1), with_later_axes=True))
