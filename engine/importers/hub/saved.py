"""A text model's graph as it is stored: its nodes in JSON, and its constants as members.

So a stored model keeps its results when a later release would import its source in another way.
The names and fields of these operations are part of the store's format.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError

from gemmserve.engine.graph.budget import MAX_STEPS
from gemmserve.engine.graph.graph import DYNAMIC, Graph, TensorSpec
from gemmserve.engine.graph.operation import Operation
from gemmserve.engine.graph.operations.layers.softmax import Softmax
from gemmserve.engine.graph.operations.movement.rearranging import Concat
from gemmserve.engine.graph.operations.transformers import encoder
from gemmserve.engine.graph.refusals import unsupported
from gemmserve.engine.text.lowering import BY_TEXT, BY_TOKEN
from gemmserve.kernels.buffers import INT32, Array, Constant

GRAPH, WEIGHTS = "graph.json", "weights/"  # a member, and the prefix of others

_LONGEST_GRAPH = 4 << 20
_OPERATIONS: dict[str, type[Operation]] = {
    "attention": encoder.SelfAttention,
    "activation": encoder.GatedActivation,
    "concat": Concat,
    "embedding": encoder.Embedding,
    "ends": encoder.SequenceEnds,
    "int8_linear": encoder.Int8Linear,
    "layer_norm": encoder.LayerNorm,
    "linear": encoder.Linear,
    "pool": encoder.SequencePool,
    "softmax": Softmax,
}
_NAMES = {kind: name for name, kind in _OPERATIONS.items()}


class _Node(BaseModel):
    model_config = ConfigDict(extra="forbid")

    operation: str
    fields: dict[str, Any]
    inputs: list[str] = Field(min_length=1, max_length=8)
    output: str = Field(min_length=1)


class _Graph(BaseModel):
    model_config = ConfigDict(extra="forbid")

    nodes: list[_Node] = Field(max_length=MAX_STEPS)
    outputs: list[str] = Field(min_length=1, max_length=2)


def json_bytes(value: object) -> bytes:
    """A digest covers these. Python spells a float in one way, which orjson's versions do not."""
    return json.dumps(value, ensure_ascii=False, sort_keys=True, separators=(",", ":")).encode()


def text_graph() -> Graph:
    """With the inputs of every text model, and nothing else."""
    return Graph(dict.fromkeys((*BY_TOKEN, *BY_TEXT), TensorSpec(INT32, (DYNAMIC,))))


def save_graph(graph: Graph) -> tuple[bytes, dict[str, Array]]:
    """The nodes, and the members that hold the constants which they read."""
    nodes = [
        {
            "operation": _NAMES[type(node.operation)],
            "fields": asdict(node.operation),  # type: ignore[call-overload]
            "inputs": node.inputs,
            "output": node.output,
        }
        for node in graph.nodes
    ]
    read = {name for node in graph.nodes for name in node.inputs}
    constants = {
        WEIGHTS + name: one.load() for name, one in graph.constants.items() if name in read
    }
    return json_bytes({"nodes": nodes, "outputs": list(graph.outputs)}), constants


def load_graph(members: Mapping[str, Constant]) -> Graph:
    graph = text_graph()
    try:
        if members[GRAPH].nbytes > _LONGEST_GRAPH:
            raise KeyError(GRAPH)
        saved = _Graph.model_validate_json(members[GRAPH].load().tobytes())
        adapters = {name: TypeAdapter(kind) for name, kind in _OPERATIONS.items()}
        for node in saved.nodes:
            operation = adapters[node.operation].validate_python(node.fields)
            graph.add(operation, *node.inputs, outputs=[node.output])
    except (KeyError, ValidationError):
        raise unsupported("the model's graph is damaged, or needs a later gemmserve") from None
    for key, constant in members.items():
        if key.startswith(WEIGHTS):
            graph.constant(constant, key.removeprefix(WEIGHTS))
    graph.outputs = dict.fromkeys(saved.outputs)
    return graph
