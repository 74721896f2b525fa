"""Folds BatchNormalization into the float32 weights of the product before it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from gemmserve.engine.graph.graph import Graph, Node, fresh_name, lazy
from gemmserve.kernels.buffers import FLOAT32, Array, Constant


def scale_and_shift(node: Node, parameters: Sequence[Array]) -> tuple[Array, Array]:
    """The node as `x·scale + shift`, in float64."""
    with np.errstate(all="ignore"):
        gain, bias, mean, variance = (array.astype(np.float64) for array in parameters)
        scale = gain / np.sqrt(variance + node.attributes["epsilon"])
        return scale, bias - mean * scale


def fold_norms(graph: Graph) -> None:
    readers = Counter([*graph.outputs, *(name for node in graph.nodes for name in node.inputs)])
    writers = {node.output: node for node in graph.nodes}
    for index, node in enumerate(graph.nodes):
        if node.op == "BatchNormalization" and readers[source := node.inputs[0]] == 1:
            folded = _folded(writers[source], node, graph) if source in writers else None
            graph.nodes[index] = folded or node


def _folded(product: Node, norm: Node, graph: Graph) -> Node | None:
    attributes = product.attributes
    if product.op == "Conv":
        axis = 0
    elif product.op == "Gemm" and attributes["alpha"] == attributes["beta"] == 1:
        axis = 0 if attributes["transB"] else 1
    else:
        return None
    names = [name for name in (product.inputs[1], *norm.inputs[1:], product.input(2)) if name]
    if not all(name in graph.constants for name in names):
        return None
    weights, *vectors = constants = [graph.constants[name] for name in names]
    if len(weights.shape) < 2 or any(constant.dtype != FLOAT32 for constant in constants):
        return None
    if any(vector.shape != (weights.shape[axis],) for vector in vectors):
        return None
    new = {fresh_name(): constant for constant in _rescaled(norm, weights, axis, vectors)}
    graph.constants.update(new)
    return replace(product, inputs=(product.inputs[0], *new), outputs=norm.outputs)


def _rescaled(norm: Node, weights: Constant, axis: int, vectors: list[Constant]) -> list[Constant]:
    """They are computed when they are prepared, so that no second copy of them is kept."""

    def affine() -> tuple[Array, Array]:
        return scale_and_shift(norm, [vector.load() for vector in vectors[:4]])

    @np.errstate(all="ignore")
    def new_weights() -> Array:
        along = [-1 if other == axis else 1 for other in range(len(weights.shape))]
        return (weights.load() * affine()[0].reshape(along)).astype(FLOAT32)

    @np.errstate(all="ignore")
    def new_bias() -> Array:
        scale, shift = affine()
        return np.asarray(sum((bias.load() * scale for bias in vectors[4:]), shift), FLOAT32)

    return [lazy(FLOAT32, weights.shape, new_weights), lazy(FLOAT32, vectors[0].shape, new_bias)]
