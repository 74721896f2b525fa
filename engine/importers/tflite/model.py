"""From a .tflite file to a graph: its tensors' names, its inputs and outputs, and its state."""

from __future__ import annotations

import math
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from gemmserve.engine.graph.graph import DYNAMIC, Graph, TensorSpec
from gemmserve.engine.graph.operations.movement.shapes import Identity
from gemmserve.engine.graph.refusals import quoted, unsupported
from gemmserve.engine.importers.options import ImportOptions
from gemmserve.engine.importers.tflite.file import Subgraph, Tensor, parse
from gemmserve.engine.importers.tflite.nodes import Names, add_node
from gemmserve.engine.importers.tflite.operators import OPERATORS
from gemmserve.engine.store.record import ALONE
from gemmserve.engine.tensors.safetensors import raw_bytes
from gemmserve.kernels.buffers import UINT8, Array, Constant

_EDGE_TYPES = ("float32", "uint8", "int8", "int16", "int32", "int64", "bool")
_OPTIONS = {name: declared.options for name, declared in OPERATORS.items()}


def collect(path: Path, options: ImportOptions) -> dict[str, Array]:
    return {ALONE: np.fromfile(path, UINT8)}


def read(members: Mapping[str, Constant]) -> Graph:
    file = members[ALONE].load() if ALONE in members else np.zeros(0, UINT8)
    subgraph, graph, names = parse(raw_bytes(file), _OPTIONS), Graph(), Names()
    results = _name_tensors(subgraph, names)
    for tensor, _ in subgraph.inputs:
        graph.inputs[tensor.name], tensor.data = _input(tensor), None
    if not graph.inputs or not results:
        raise unsupported("the model has no inputs, or no outputs")
    for tensor in subgraph.tensors:
        if tensor.data is not None:
            graph.constant(tensor.data, tensor.name)
    for name, tensor in results.items():
        graph.outputs[name] = _spec(tensor)
        if name != tensor.name:
            graph.add(Identity(), tensor.name, outputs=[name])
    for operator in subgraph.operators:
        add_node(graph, operator, names, OPERATORS)
    return graph


def _name_tensors(subgraph: Subgraph, names: Names) -> dict[str, Tensor]:
    """Inputs and outputs have their names in the signature, if any. Returns the outputs."""
    own: dict[Tensor, str] = {}
    for tensor, name in subgraph.inputs:
        own[tensor] = names.claim(name, tensor.name, f"tensor_{tensor.index}")
    results = {}
    for tensor, name in subgraph.outputs:
        results[name := names.claim(name, tensor.name, f"tensor_{tensor.index}")] = tensor
        if tensor.name in names.taken or not tensor.name:
            own.setdefault(tensor, name)
    for tensor in subgraph.tensors:
        tensor.name = own.get(tensor) or names.claim(tensor.name, f"tensor_{tensor.index}")
    return results


def _spec(tensor: Tensor) -> TensorSpec | None:
    if tensor.kind not in _EDGE_TYPES:
        return None
    if not tensor.is_quantized:
        return TensorSpec(tensor.dtype, tensor.signature)
    levels = tensor.quantization
    return TensorSpec(tensor.dtype, tensor.signature, levels.scale, levels.zero_point)


def _input(tensor: Tensor) -> TensorSpec:
    spec, subject = _spec(tensor), f"the model's input {quoted(tensor.name)}"
    if spec is None:
        raise unsupported(f"{subject} is {tensor.kind}, but must be {', '.join(_EDGE_TYPES)}")
    if not 0 < math.prod(n for n in spec.shape if n != DYNAMIC) < 2**31:
        raise unsupported(f"{subject} must have from 1 to 2^31 elements")
    return spec
