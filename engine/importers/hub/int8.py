"""Makes a graph's products int8, with no calibration. docs/arithmetic.md has the recipe."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from gemmserve.engine.graph.graph import Graph, Node, held
from gemmserve.engine.graph.operations.transformers import rotation_block
from gemmserve.kernels.backend import Backend, KeepingCache
from gemmserve.kernels.buffers import FLOAT32, INT8, UINT8, Array, Buffer, Constant
from gemmserve.kernels.program import Program
from gemmserve.kernels.transformer_steps import QuantizeRotated

_LEAST_BALANCE = 2.0**-10  # of the largest, so that a channel with no weights divides nothing by 0
_PARTS = ("int8", "scale", "balance")


def add_int8_weights(graph: Graph, products: Collection[str], backend: Backend) -> None:
    """Adds the constants that `with_int8` needs for these products."""
    for node in graph.nodes:
        if node.output in products:
            parts = _quantized(graph.constants[node.input(1)].load(), backend)
            graph.constants |= {
                f"{node.output}.{name}": held(part)
                for name, part in zip(_PARTS, parts, strict=True)
            }


def with_int8(graph: Graph, products: Collection[str]) -> Graph:
    """A copy in which these products are int8."""

    def quantized(node: Node) -> Node:
        weights, scale, balance = (f"{node.output}.{name}" for name in _PARTS)
        x, _, bias, residual = node.inputs
        return replace(node, inputs=(x, weights, bias, residual, scale, balance))

    nodes = [quantized(node) if node.output in products else node for node in graph.nodes]
    return replace(graph, nodes=nodes, constants=dict(graph.constants))


def _quantized(weights: Array, backend: Backend) -> tuple[Array, Array, Array]:
    """Weights are rotated by the very step that rotates activations, which no machine changes."""
    columns, depth = weights.shape
    squares = np.zeros(depth)
    for row in weights.astype(np.float64):  # in this order, which a library's sum would not promise
        squares += row * row
    balance = np.sqrt(np.sqrt(squares))
    balance = np.maximum(balance / (balance.max() or 1), _LEAST_BALANCE).astype(FLOAT32)
    step = QuantizeRotated(
        input=Buffer(FLOAT32, weights.shape),
        balance=Constant.of(np.float32(1) / balance),
        block=rotation_block(depth),
        scale=Buffer(FLOAT32, (columns,)),
        label="the model's weights",
        output=Buffer(UINT8, weights.shape),
    )
    program = Program((step.input,), (step.output, step.scale), (step,))
    levels, scale = backend.compile(program, KeepingCache()).run([weights])
    return (levels ^ 128).view(INT8), scale / np.float32(step.block), balance
