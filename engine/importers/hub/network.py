"""The shared parts that a family is written in. Each adds nodes, and returns a tensor's name."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from gemmserve.engine.graph.graph import Graph
from gemmserve.engine.graph.operation import Operation
from gemmserve.engine.graph.operations.transformers import encoder as operations
from gemmserve.engine.graph.refusals import malformed
from gemmserve.engine.importers.hub.folder import Checkpoint, Settings
from gemmserve.kernels.buffers import Array
from gemmserve.kernels.steps import Curve
from gemmserve.kernels.transformer_steps import Pooling

# By their names in transformers.
ACTIVATIONS = {
    **dict.fromkeys(("gelu", "gelu_python"), operations.GatedActivation(Curve.GELU)),
    **dict.fromkeys(
        ("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), operations.GatedActivation(Curve.GELU_TANH)
    ),
    "relu": operations.GatedActivation(rectified=True),
    "tanh": operations.GatedActivation(Curve.TANH),
    "sigmoid": operations.GatedActivation(Curve.SIGMOID),
}


class Layers:
    """Tensors are named after the weights that make them, so a source always gives one graph."""

    def __init__(self, graph: Graph, config: Settings, weights: Checkpoint) -> None:
        self.graph = graph
        self.config = config
        self.weights = weights

    def add(self, operation: Operation, name: str, *inputs: str | None) -> str:
        return self.graph.add(operation, *inputs, outputs=[name])

    def constant(self, name: str, array: Array) -> str:
        return self.graph.constant(np.ascontiguousarray(array), name)

    def linear(self, x: str, *names: str, residual: str | None = None) -> str:
        """Or those of queries, keys and values, side by side."""
        weights = _stacked([self.weights[f"{name}.weight"] for name in names], names)
        biases = [
            one for name in names if (one := self.weights.optional(f"{name}.bias")) is not None
        ]
        bias = _stacked(biases, names) if biases else None
        return self.product(
            x,
            names[0] if len(names) == 1 else f"{names[0].rpartition('.')[0]}.qkv",
            weights,
            bias,
            residual,
        )

    def product(
        self, x: str, name: str, weights: Array, bias: Array | None, residual: str | None = None
    ) -> str:
        inputs = x, self.constant(f"{name}.weight", weights), self._bias(name, bias), residual
        return self.add(operations.Linear(), name, *inputs)

    def norm(self, x: str, name: str, epsilon: float) -> str:
        gain = self.constant(f"{name}.weight", self.weights[f"{name}.weight"])
        bias = self._bias(name, self.weights.optional(f"{name}.bias"))
        return self.add(operations.LayerNorm(epsilon), name, x, gain, bias)

    def activation(self, x: str, kind: operations.GatedActivation, gate: str | None = None) -> str:
        return self.add(kind, f"{x}.activation", x, gate)

    def _bias(self, owner: str, array: Array | None) -> str | None:
        return None if array is None else self.constant(f"{owner}.bias", array)


class Network(Layers):
    """Of a text model."""

    def __init__(self, graph: Graph, config: Settings, weights: Checkpoint, longest: int) -> None:
        super().__init__(graph, config, weights)
        self.longest = longest  # tokens of a text
        self.ends = self.add(operations.SequenceEnds(), "ends", "lengths")

    def embedding(
        self, name: str, indices: str, addend: str | None = None, rows: int | None = None
    ) -> str:
        """Only the table's first `rows` are kept."""
        table = self.weights[f"{name}.weight"][:rows]
        if rows and len(table) < rows:
            raise malformed(f"the model's {name} has {len(table)} rows, but needs {rows}")
        inputs = self.constant(f"{name}.weight", table), indices, addend
        return self.add(operations.Embedding(), name, *inputs)

    def attention(
        self,
        qkv: str,
        heads: int,
        *,
        bias: str | None = None,
        angles: str | None = None,
        reach: int | None = None,
    ) -> str:
        operation = operations.SelfAttention(heads, self.longest, reach)
        return self.add(operation, f"{qkv}.attention", qkv, self.ends, bias, angles)

    def pool(self, x: str, pooling: Pooling, without_prompt: bool = False) -> str:
        inputs = x, self.ends, "skipped" if without_prompt else None
        return self.add(operations.SequencePool(pooling), f"pool.{pooling.name.lower()}", *inputs)


@dataclass(frozen=True)
class Family:
    prefixes: tuple[str, ...]  # of the encoder's weights, in a checkpoint that has a head too
    encode: Callable[[Network], str]  # gives a row for each token
    classify: Callable[[Network, str], str]  # from those rows to a row of logits for each text
    # For a family whose positions start after the padding token's id: that id.
    padding_token: Callable[[Settings], int | None] = lambda config: None


def _stacked(arrays: Sequence[Array], names: Sequence[str]) -> Array:
    if (
        len(arrays) != len(names)
        or len({array.shape for array in arrays}) > 1
        or not arrays[0].ndim
    ):
        raise malformed(f"the model's {' and '.join(names)} must have the same shapes")
    return np.concatenate(arrays) if len(arrays) > 1 else arrays[0]
