"""Makes a graph's products int8. docs/arithmetic.md has the recipe."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

import numpy as np

from gemmserve.engine.graph.graph import Graph, Node, held
from gemmserve.engine.graph.operations.transformers.encoder import (
    GatedActivation,
    Int8Linear,
    SelfAttention,
    rotation_block,
)
from gemmserve.kernels.backend import Backend, KeepingCache
from gemmserve.kernels.buffers import FLOAT32, INT8, UINT8, Array, Buffer, Constant
from gemmserve.kernels.program import Program
from gemmserve.kernels.steps import Curve
from gemmserve.kernels.transformer_steps import QuantizeRotated

_LEAST_BALANCE = 2.0**-10  # of the largest, so that a channel with no weights divides nothing by 0
# A share of the mean power that every channel is given, since other texts may wake a silent one.
_POWER_FLOOR = 0.1
_PARTS = ("int8", "scale", "balance")
_GELU = GatedActivation(Curve.GELU)


def add_int8_weights(graph: Graph, powers: Mapping[str, Array], backend: Backend) -> None:
    """Adds the constants that `with_int8` needs.

    `powers` holds, by product, the mean square of each channel of its input, or any multiple.
    """
    for node in graph.nodes:
        if node.output in powers:
            weights = graph.constants[node.input(1)].load()
            balance = _balance(weights, powers[node.output])
            parts = *_quantized(weights, balance, backend), balance
            graph.constants |= {
                f"{node.output}.{name}": held(part)
                for name, part in zip(_PARTS, parts, strict=True)
            }


def with_int8(graph: Graph, products: Collection[str]) -> Graph:
    """A copy in which these products are int8, and pass float16 among them where they can."""
    bridges = _bridges(graph, products)
    gelus = {name: node for name, node in bridges.items() if node.operation == _GELU}
    halves = {name for node in bridges.values() for name in _rows_read(node)}

    def quantized(node: Node) -> Node:
        x, _, bias, residual = node.inputs
        gelu, gate = x in gelus, ""
        if gelu:
            x, gate = gelus[x].input(0), gelus[x].input(1)
        weights, scale, balance = (f"{node.output}.{name}" for name in _PARTS)
        return replace(
            node,
            operation=Int8Linear(gelu=gelu, half=node.output in halves),
            inputs=(x, weights, bias, residual, scale, balance, gate),
        )

    nodes = [
        quantized(node) if node.output in products else node
        for node in graph.nodes
        if node.output not in gelus
    ]
    return replace(graph, nodes=nodes, constants=dict(graph.constants))


def _bridges(graph: Graph, products: Collection[str]) -> dict[str, Node]:
    """The attentions and GELUs that lie between int8 products and meet nothing else, by result."""
    readers: dict[str, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        for name in node.inputs:
            readers[name].append(node)

    def is_bridge(node: Node) -> bool:
        sources, after = _rows_read(node), readers[node.output]
        return all(name in products and len(readers[name]) == 1 for name in sources) and all(
            reader.output in products and reader.input(0) == node.output for reader in after
        )

    kinds = (n for n in graph.nodes if n.operation == _GELU or type(n.operation) is SelfAttention)
    return {node.output: node for node in kinds if is_bridge(node)}


def _rows_read(node: Node) -> list[str]:
    return [name for name in node.inputs[: 2 if node.operation == _GELU else 1] if name]


def ordered_sum(rows: Iterable[Array]) -> Array:
    """In float64 and one by one, which a library's sum would not promise."""
    return sum(rows, np.zeros(()))


def _balance(weights: Array, power: Array) -> Array:
    """What makes each channel as large in the input as in the weights."""
    power = power + _POWER_FLOOR * ordered_sum(power) / len(power) if power.any() else power + 1
    balance = np.sqrt(np.sqrt(ordered_sum(np.square(weights, dtype=np.float64)) / power))
    return np.asarray(np.maximum(balance / (balance.max() or 1), _LEAST_BALANCE), FLOAT32)


def _quantized(weights: Array, balance: Array, backend: Backend) -> tuple[Array, Array]:
    """Weights are rotated by the very step that rotates activations, which no machine changes."""
    columns, depth = weights.shape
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
    return (levels ^ 128).view(INT8), scale / np.float32(step.block)
