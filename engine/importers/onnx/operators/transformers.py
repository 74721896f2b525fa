"""Attention, and the fused operators that ONNX Runtime's optimizer writes for transformers."""

from __future__ import annotations

import numpy as np
from onnx import TensorProto

from gemmserve.engine.graph.graph import Source
from gemmserve.engine.graph.operation import Refused
from gemmserve.engine.graph.operations.elementwise.activations import Activate
from gemmserve.engine.graph.operations.elementwise.arithmetic import Add, Multiply
from gemmserve.engine.graph.operations.layers.norms import AxesNorm
from gemmserve.engine.graph.operations.layers.products import MatMul
from gemmserve.engine.graph.operations.layers.reductions import Reduce
from gemmserve.engine.graph.operations.movement.shapes import Identity, ShapeOf
from gemmserve.engine.graph.operations.movement.slices import Pick, Slice, Split
from gemmserve.engine.graph.operations.transformers.attention import Until
from gemmserve.engine.graph.operations.transformers.multi_head import HeadAttention, PaddingMask
from gemmserve.engine.graph.refusals import malformed, unsupported
from gemmserve.engine.importers.onnx.nodes import FLAG, Declarations, OnnxNode
from gemmserve.kernels.steps import Curve

OPERATORS = Declarations()

_FLOATS = [TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.DOUBLE]


OPERATORS.section("Transformers", "See [how they run](models.md#transformers)")


@OPERATORS.declare(
    "Attention",
    inputs=(3, 7),
    outputs=4,
    is_causal=FLAG,
    q_num_heads=0,
    kv_num_heads=0,
    scale=0.0,
    softcap=0.0,
    softmax_precision=_FLOATS,
    qk_matmul_output_mode=[0, 1, 2, 3],
    left_window_size=-1,
    right_window_size=-1,
)
def attention(node: OnnxNode) -> None:
    behind, ahead = (node[f"{side}_window_size"] for side in ("left", "right"))
    if min(behind, ahead) < -1:
        raise malformed("its window's sizes must be -1 or more")
    operation = HeadAttention(
        results=len(node.outputs),
        query_heads=node["q_num_heads"],
        key_heads=node["kv_num_heads"],
        scale=node.given.get("scale"),
        cap=max(node["softcap"], 0.0),
        behind=None if behind < 0 else behind,
        ahead=0 if node["is_causal"] else None if ahead < 0 else ahead,
        shown=Until(node["qk_matmul_output_mode"]),
    )
    node.becomes(operation)


@OPERATORS.declare(
    "com.microsoft.Attention",
    inputs=(2, 4),
    num_heads=int,
    unidirectional=[0],
    scale=0.0,
    mask_filter_value=-10000.0,
    qkv_hidden_sizes=(),
)
def packed_attention(node: OnnxNode) -> None:
    x, lengths = node.inputs[0], np.array(node["qkv_hidden_sizes"], np.int64)
    packed = _sum(node, node.add(MatMul(), x, node.inputs[1]), node.input(2))
    parts = node.add_several(3, Split(-1, 3), packed, lengths if lengths.size else None)
    mask = node.input(3) and node.add(PaddingMask(node["mask_filter_value"]), x, node.input(3))
    heads = node["num_heads"]
    node.becomes(HeadAttention(1, heads, heads, node["scale"] or None), *parts, mask)


# The second and third outputs are statistics for training, and the fourth is the sum.
@OPERATORS.declare("com.microsoft.SkipLayerNormalization", inputs=(3, 5), outputs=4, epsilon=1e-12)
def skip_layer_normalization(node: OnnxNode) -> None:
    total = _sum(node, _sum(node, node.inputs[0], node.input(4)), node.inputs[1])
    node.with_outputs(0).becomes(
        AxesNorm(-1, node["epsilon"]), total, node.inputs[2], node.input(3)
    )
    for index in (1, 2):
        node.with_outputs(index).becomes(Refused(unsupported("its statistics are not supported")))
    node.with_outputs(3).becomes(Identity(), total)


@OPERATORS.declare(
    "com.microsoft.EmbedLayerNormalization",
    inputs=(1, 9),
    outputs=3,
    epsilon=1e-12,
    mask_index_type=[1, 0],
)
def embed_layer_normalization(node: OnnxNode) -> None:
    ids, types, words, places, kinds, gain, bias, mask, positions = map(node.input, range(9))
    if not (words and places and bool(types) == bool(kinds)):
        raise malformed("it lacks a table, or the indices into one")
    first: Source = np.zeros(1, np.int64)
    placed = (
        node.add(Pick(), places, positions)
        if positions
        else node.add(Slice(), places, first, node.add(ShapeOf(1, 2), ids))
    )
    total = _sum(node, node.add(Pick(), words, ids), placed)
    total = _sum(node, total, types and node.add(Pick(), kinds, types))
    node.with_outputs(0).becomes(AxesNorm(-1, node["epsilon"]), total, gain, bias)
    if mask:
        node.with_outputs(1).becomes(Reduce("sum", keep_axes=False), mask, np.ones(1, np.int64))
    else:
        node.with_outputs(1).becomes(Refused(unsupported("its lengths need a mask")))
    node.with_outputs(2).becomes(Identity(), total)


@OPERATORS.declare("com.microsoft.Gelu", "com.microsoft.BiasGelu", inputs=(1, 2))
def gelu(node: OnnxNode) -> None:
    node.becomes(Activate(Curve.GELU), _sum(node, node.inputs[0], node.input(1)))


@OPERATORS.declare("com.microsoft.FastGelu", inputs=(1, 2))
def fast_gelu(node: OnnxNode) -> None:
    node.becomes(Activate(Curve.GELU_TANH), _sum(node, node.inputs[0], node.input(1)))


@OPERATORS.declare("com.microsoft.QuickGelu", alpha=1.702)
def quick_gelu(node: OnnxNode) -> None:
    scaled = node.add(Multiply(), node.inputs[0], np.array(node["alpha"], np.float32))
    node.becomes(Multiply(), node.inputs[0], node.add(Activate(Curve.SIGMOID), scaled))


def _sum(node: OnnxNode, x: str, optional: str) -> str:
    return node.add(Add(), x, optional) if optional else x
