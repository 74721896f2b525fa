"""The operators that a model may hold, and what can be checked of a node without any shape."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np

from gemmserve.engine.errors import GemmserveError, shorten
from gemmserve.engine.graph.graph import Graph, Node, Refusals, held, malformed, unsupported

_MANY = 1024
_ARRAY = held(np.zeros(1, np.float32))


class Signature:
    """The least and the most inputs, and each attribute's default.

    A list holds the only values that are supported, the default first.
    """

    def __init__(self, least: int, most: int, /, **attributes: Any) -> None:
        self.least, self.most, self.attributes = least, most, attributes


_WINDOW: dict[str, Any] = {
    "auto_pad": ["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"],
    **dict.fromkeys(("kernel_shape", "strides", "dilations", "pads"), ()),
}
_LINEAR: dict[str, Any] = {"axis": 1, "block_size": [0]}

SIGNATURES = {
    "Conv": Signature(2, 3, group=1, **_WINDOW),
    "ConvInteger": Signature(2, 4, group=1, **_WINDOW),
    "Gemm": Signature(2, 3, alpha=1.0, beta=1.0, transA=0, transB=0),
    "MatMul": Signature(2, 2),
    "MatMulInteger": Signature(2, 4),
    "MaxPool": Signature(1, 1, ceil_mode=0, storage_order=0, **_WINDOW),
    "AveragePool": Signature(1, 1, ceil_mode=0, count_include_pad=0, **_WINDOW),
    "GlobalAveragePool": Signature(1, 1),
    "GlobalMaxPool": Signature(1, 1),
    "ReduceMean": Signature(1, 2, axes=(), keepdims=1, noop_with_empty_axes=0),
    **dict.fromkeys(("Add", "Sub", "Mul"), Signature(2, 2)),
    "Sum": Signature(1, _MANY),
    **dict.fromkeys(("Relu", "Sigmoid", "Tanh", "HardSwish", "Identity"), Signature(1, 1)),
    "LeakyRelu": Signature(1, 1, alpha=float(np.float32(0.01))),
    "HardSigmoid": Signature(1, 1, alpha=0.2, beta=0.5),
    "Clip": Signature(1, 3, min=-math.inf, max=math.inf),
    "Softmax": Signature(1, 1, axis=-1),
    "BatchNormalization": Signature(5, 5, epsilon=1e-5, momentum=0.9, training_mode=[0]),
    "QuantizeLinear": Signature(2, 3, output_dtype=0, precision=[0, 1], saturate=1, **_LINEAR),
    "DequantizeLinear": Signature(2, 3, output_dtype=[0, 1], **_LINEAR),
    "Cast": Signature(1, 1, to=0, saturate=1, round_mode="up"),
    "Concat": Signature(1, _MANY, axis=1),
    "Pad": Signature(1, 4, mode=["constant"], pads=(), value=0.0),
    "Dropout": Signature(1, 3, ratio=0.5, seed=0),
    "Flatten": Signature(1, 1, axis=1),
    "Reshape": Signature(2, 2, allowzero=0),
    "Transpose": Signature(1, 1, perm=()),
    **dict.fromkeys(("Squeeze", "Unsqueeze"), Signature(1, 2, axes=())),
    "Gather": Signature(2, 2, axis=0),
    "Slice": Signature(1, 5, starts=(), ends=(), axes=()),
    # These are for constants and shapes only.
    "Constant": Signature(
        0, 0, value=_ARRAY, value_float=0.0, value_floats=_ARRAY, value_int=0, value_ints=()
    ),
    "ConstantOfShape": Signature(1, 1, value=_ARRAY),
    "Shape": Signature(1, 1, start=0, end=2**31),
    "Div": Signature(2, 2),
}
_ON_CONSTANTS_ONLY = ("ConstantOfShape", "Div")


def check_nodes(graph: Graph, refusals: Refusals) -> None:
    """Fills in defaults, and drops the nodes that cannot run."""
    nodes, computed = [], graph.computed
    computed.update(graph.inputs)
    for node in graph.nodes:
        on_data = node.op != "Shape" and not computed.isdisjoint(node.inputs)
        computed.update(filter(None, node.outputs) if on_data else ())
        try:
            if on_data and node.op in _ON_CONSTANTS_ONLY:
                raise unsupported("supported only on constants and shapes")
            nodes.append(_checked(node))
        except GemmserveError as error:
            refusals.add(node, error)
    graph.nodes = nodes


def _checked(node: Node) -> Node:
    signature = SIGNATURES.get(node.op)
    if signature is None:
        raise unsupported("not a supported operator")
    if len(node.outputs) > 1:
        raise unsupported("only the first output is supported")
    required = len(node.inputs) if signature.most == _MANY else signature.least
    if not signature.least <= len(node.inputs) <= signature.most or "" in node.inputs[:required]:
        raise malformed(f"needs from {signature.least} to {signature.most} inputs")
    defaults = {}
    for name, allowed in signature.attributes.items():
        defaults[name] = allowed[0] if isinstance(allowed, list) else allowed
    for name, value in node.attributes.items():
        if name not in defaults or type(value) is not type(defaults[name]):
            raise unsupported(f"the attribute {shorten(name, 40)} is unknown, or of the wrong type")
        if isinstance(allowed := signature.attributes[name], list) and value not in allowed:
            raise unsupported(f"{name} must be {' or '.join(map(str, allowed))}")
    if len(node.attributes.get("kernel_shape", ())) > 2:
        raise unsupported("windows must have one or two dimensions")
    if node.op == "Constant":  # the attribute that it has is its value
        return node
    if node.op == "Softmax" and node.opset < 13:
        defaults["axis"] = 1
    return replace(node, attributes={**defaults, **node.attributes})
