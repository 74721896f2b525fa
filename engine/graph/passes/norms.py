"""Folds a BatchNorm into the float32 weights of the product before it."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from gemmserve.engine.graph.graph import Graph, Node, lazy
from gemmserve.engine.graph.operations.layers.convolutions import Conv
from gemmserve.engine.graph.operations.layers.norms import BatchNorm
from gemmserve.engine.graph.operations.layers.products import Dense
from gemmserve.kernels.buffers import FLOAT32, Array, Constant


def fold_norms(graph: Graph) -> None:
    writers = graph.read_once()
    for index, node in enumerate(graph.nodes):
        if isinstance(norm := node.operation, BatchNorm) and node.inputs[0] in writers:
            graph.nodes[index] = _folded(writers[node.inputs[0]], node, norm, graph) or node


def _folded(product: Node, node: Node, norm: BatchNorm, graph: Graph) -> Node | None:
    match product.operation:
        case Conv(window=window) if not window.channels_last:
            axis = 0
        case Dense(alpha=1, beta=1, transpose_b=transposed):
            axis = 0 if transposed else 1
        case _:
            return None
    constants = graph.float_constants((product.inputs[1], *node.inputs[1:], product.input(2)))
    if not constants or len(constants[0].shape) < 2:
        return None
    weights, *vectors = constants
    if any(vector.shape != (weights.shape[axis],) for vector in vectors):
        return None
    names = map(graph.constant, _rescaled(norm, weights, axis, vectors))
    return replace(product, inputs=(product.inputs[0], *names), outputs=node.outputs)


def _rescaled(
    norm: BatchNorm, weights: Constant, axis: int, vectors: list[Constant]
) -> list[Constant]:
    """They are computed when they are prepared, so that no second copy of them is kept."""

    def affine() -> tuple[Array, Array]:
        return norm.scale_and_shift([vector.load() for vector in vectors[:4]])

    @np.errstate(all="ignore")
    def new_weights() -> Array:
        along = [-1 if other == axis else 1 for other in range(len(weights.shape))]
        return np.asarray(weights.load() * affine()[0].reshape(along))

    @np.errstate(all="ignore")
    def new_bias() -> Array:
        scale, shift = affine()
        return np.asarray(sum((bias.load() * scale for bias in vectors[4:]), shift), FLOAT32)

    return [lazy(FLOAT32, weights.shape, new_weights), lazy(FLOAT32, vectors[0].shape, new_bias)]
