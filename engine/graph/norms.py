"""Folds BatchNormalization into the float32 weights of the product before it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from gemmserve.engine.graph.graph import Graph, Node, fresh_name, lazy
from gemmserve.kernels.buffers import FLOAT32, Array, Constant


def scale_and_shift(node: Node, parameters: Sequence[Array]) -> tuple[Array, Array]:
    """The node as `x·scale + shift`, with each of ONNX Runtime's roundings to float32.

    A last bit of either can move a quantized value by a step, which grows in later layers.
    """
    with np.errstate(all="ignore"):
        gain, bias, mean, variance = (array.astype(FLOAT32) for array in parameters)
        scale = 1 / np.sqrt(variance + np.float32(node.attributes["epsilon"])) * gain
        return scale, bias - mean * scale


def fold_norms(graph: Graph) -> None:
    writers = graph.read_once()
    for index, node in enumerate(graph.nodes):
        if node.op == "BatchNormalization" and (product := writers.get(node.inputs[0])):
            graph.nodes[index] = _folded(product, node, graph) or node


def _folded(product: Node, norm: Node, graph: Graph) -> Node | None:
    attributes = product.attributes
    if product.op == "Conv":
        axis = 0
    elif product.op == "Gemm" and attributes["alpha"] == attributes["beta"] == 1:
        axis = 0 if attributes["transB"] else 1
    else:
        return None
    constants = graph.float_constants((product.inputs[1], *norm.inputs[1:], product.input(2)))
    if not constants or len(constants[0].shape) < 2:
        return None
    weights, *vectors = constants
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
        return np.asarray(weights.load() * affine()[0].reshape(along))

    @np.errstate(all="ignore")
    def new_bias() -> Array:
        scale, shift = affine()
        return np.asarray(sum((bias.load() * scale for bias in vectors[4:]), shift), FLOAT32)

    return [lazy(FLOAT32, weights.shape, new_weights), lazy(FLOAT32, vectors[0].shape, new_bias)]
