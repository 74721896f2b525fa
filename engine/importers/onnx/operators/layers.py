"""Products, pools, reductions and norms."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from gemmserve.engine.graph.operation import Operation
from gemmserve.engine.graph.operations.layers import (
    convolutions,
    norms,
    pools,
    products,
    ranking,
    reductions,
)
from gemmserve.engine.graph.operations.layers.conv_transpose import ConvTranspose
from gemmserve.engine.graph.operations.layers.einsum import Einsum
from gemmserve.engine.graph.operations.layers.reductions import Reduce
from gemmserve.engine.graph.operations.layers.softmax import LogSoftmax, Softmax
from gemmserve.engine.graph.operations.shared.windows import Same, WindowSpec
from gemmserve.engine.graph.refusals import malformed, unsupported
from gemmserve.engine.importers.onnx.nodes import FLAG, MANY, Declarations, OnnxNode

OPERATORS = Declarations()

WINDOW: dict[str, Any] = {
    "auto_pad": ["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"],
    **dict.fromkeys(("kernel_shape", "strides", "dilations", "pads"), ()),
}
_POOL: dict[str, Any] = {**WINDOW, "ceil_mode": FLAG}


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


OPERATORS.section(
    "Products",
    "Windows of one or two dimensions. In integers if both operands are 8-bit. "
    "`Einsum` takes one operand or two, and no diagonal",
)


@OPERATORS.declare("Conv", inputs=(2, 3), group=1, **WINDOW)
def conv(node: OnnxNode) -> None:
    node.becomes(convolutions.Conv(_window(node), node["group"]))


@OPERATORS.declare(
    "ConvTranspose", inputs=(2, 3), group=1, output_padding=(), output_shape=(), **WINDOW
)
def conv_transpose(node: OnnxNode) -> None:
    window, plane = _window(node), node["output_shape"]
    if plane and not isinstance(window.pads, Same):  # it overrides any pads
        window = replace(window, pads=Same.BEFORE)
    node.becomes(ConvTranspose(window, node["group"], node["output_padding"], plane))


@OPERATORS.declare("ConvInteger", inputs=(2, 4), group=1, **WINDOW)
def conv_integer(node: OnnxNode) -> None:
    node.becomes(convolutions.IntegerConv(_window(node), node["group"]))


@OPERATORS.declare("Gemm", inputs=(2, 3), alpha=1.0, beta=1.0, transA=FLAG, transB=FLAG)
def gemm(node: OnnxNode) -> None:
    transposed = bool(node["transA"]), bool(node["transB"])
    node.becomes(products.Dense(node["alpha"], node["beta"], *transposed))


@OPERATORS.declare("Einsum", inputs=(1, MANY), equation=str)
def einsum(node: OnnxNode) -> None:
    if len(node.inputs) > 2:
        raise unsupported("it may have at most two operands")
    node.becomes(Einsum(node["equation"]))


OPERATORS.same_as("MatMul", products.MatMul(), inputs=2)
OPERATORS.same_as("MatMulInteger", products.IntegerMatMul(), inputs=(2, 4))


OPERATORS.section("Pools", "Of one or two dimensions, with `ceil_mode` and dilations")


# The second output, and `storage_order`, are about indices.
@OPERATORS.declare("MaxPool", unread_outputs=1, storage_order=FLAG, **_POOL)
def max_pool(node: OnnxNode) -> None:
    node.becomes(pools.MaxPool(_pool_window(node)))


@OPERATORS.declare("AveragePool", count_include_pad=FLAG, **_POOL)
def average_pool(node: OnnxNode) -> None:
    node.becomes(pools.AveragePool(_pool_window(node), bool(node["count_include_pad"])))


OPERATORS.same_as("GlobalMaxPool", pools.GlobalMaxPool())
OPERATORS.same_as("GlobalAveragePool", pools.GlobalAveragePool())


OPERATORS.section(
    "Reductions", "Sums, means and products also take int32 and int64, and extremes any type"
)
_REDUCE: dict[str, Any] = {"axes": (), "keepdims": [1, 0], "noop_with_empty_axes": FLAG}


def _reduction(op: str, operation: Callable[[bool, bool], Operation]) -> None:
    @OPERATORS.declare(f"Reduce{op}", inputs=(1, 2), **_REDUCE)
    def rule(node: OnnxNode) -> None:
        made = operation(bool(node["keepdims"]), not node["noop_with_empty_axes"])
        node.becomes(made, node.inputs[0], node.parameter(1, "axes"))


_reduction("Mean", pools.Mean)
_reduction("Sum", partial(Reduce, "sum"))
_reduction("Prod", partial(Reduce, "product"))
_reduction("Max", partial(Reduce, "max"))
_reduction("Min", partial(Reduce, "min"))
_reduction("L1", partial(Reduce, "l1"))
_reduction("L2", partial(Reduce, "l2"))
_reduction("SumSquare", partial(Reduce, "squares"))
_reduction("LogSum", partial(Reduce, "log_sum"))
_reduction("LogSumExp", partial(Reduce, "log_sum_exp"))


def _arg(greatest: bool, node: OnnxNode) -> None:
    flags = bool(node["keepdims"]), bool(node["select_last_index"])
    node.becomes(ranking.ArgExtreme(node["axis"], greatest, *flags))


OPERATORS.declare("ArgMax", axis=0, keepdims=[1, 0], select_last_index=FLAG)(partial(_arg, True))
OPERATORS.declare("ArgMin", axis=0, keepdims=[1, 0], select_last_index=FLAG)(partial(_arg, False))


@OPERATORS.declare("TopK", inputs=(1, 2), outputs=2, axis=-1, k=0, largest=[1, 0], sorted=[1, 0])
def top_k(node: OnnxNode) -> None:
    best = ranking.TopK(node["axis"], bool(node["largest"]))
    node.with_outputs(0, 2).becomes(best, node.inputs[0], node.parameter(1, "k"))


@OPERATORS.declare("CumSum", inputs=2, exclusive=FLAG, reverse=FLAG)
def cumulative_sum(node: OnnxNode) -> None:
    node.becomes(reductions.RunningSum(bool(node["exclusive"]), bool(node["reverse"])))


OPERATORS.section("Norms", "A batch norm is folded into a float32 product before it")
_NORM: dict[str, Any] = {"epsilon": 1e-5, "stash_type": [1]}


@OPERATORS.declare("LayerNormalization", inputs=(2, 3), outputs=3, axis=-1, **_NORM)
def layer_normalization(node: OnnxNode) -> None:
    fields = node["axis"], node["epsilon"]
    node.with_outputs(0).becomes(norms.AxesNorm(*fields))
    if len(node.outputs) > 1:
        node.with_outputs(1, 2).becomes(norms.NormStatistics(*fields), node.inputs[0])


@OPERATORS.declare("RMSNormalization", inputs=2, axis=-1, **_NORM)
def rms_normalization(node: OnnxNode) -> None:
    node.becomes(norms.AxesNorm(node["axis"], node["epsilon"], centred=False))


@OPERATORS.declare("InstanceNormalization", inputs=3, epsilon=1e-5)
def instance_normalization(node: OnnxNode) -> None:
    node.becomes(norms.GroupNorm(node["epsilon"]))


@OPERATORS.declare("GroupNormalization", inputs=3, num_groups=int, **_NORM)
def group_normalization(node: OnnxNode) -> None:
    node.becomes(norms.GroupNorm(node["epsilon"], node["num_groups"]))


@OPERATORS.declare("LpNormalization", axis=-1, p=[2, 1])
def lp_normalization(node: OnnxNode) -> None:
    node.becomes(norms.UnitNorm(node["axis"], euclidean=node["p"] == 2))


# Before opset 14 it is in training mode if it has more outputs, whether or not they are read.
@OPERATORS.declare("BatchNormalization", inputs=5, epsilon=1e-5, momentum=0.9, training_mode=[0])
def batch_normalization(node: OnnxNode) -> None:
    node.becomes(norms.BatchNorm(node["epsilon"]))


def _along_axis(operation: Callable[[int, bool], Operation], node: OnnxNode) -> None:
    """Before opset 13, it takes the later axes too."""
    old = node.opset < 13
    node.becomes(operation(node.given.get("axis", 1 if old else -1), old))


OPERATORS.declare("Softmax", axis=-1)(partial(_along_axis, Softmax))
OPERATORS.declare("LogSoftmax", axis=-1)(partial(_along_axis, LogSoftmax))
