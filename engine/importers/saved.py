"""A graph of our own as it is stored: its nodes in JSON, and its constants as members.

So a stored model keeps its results when a later release would import its source in another way.
An operation is stored as its class's name and the fields that differ from their defaults, so those
names and defaults are part of the store's format. A new field needs a default that does as before.
"""

from __future__ import annotations

import json
import math
import pkgutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import fields, is_dataclass
from enum import Enum
from functools import cache
from importlib import import_module
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from gemmserve.engine.graph import operations
from gemmserve.engine.graph.budget import MAX_OPERANDS
from gemmserve.engine.graph.graph import DYNAMIC, Graph, Node, TensorSpec, held, lazy
from gemmserve.engine.graph.operation import Operation, Refused
from gemmserve.engine.graph.operations.transformers import encoder
from gemmserve.engine.graph.refusals import unsupported
from gemmserve.engine.importers.formats import FORMAT
from gemmserve.engine.ops.parts.rescale import Rounding
from gemmserve.engine.tensors.dtypes import DTYPES, EDGE_TYPES
from gemmserve.engine.tensors.tensor import MAX_RANK
from gemmserve.kernels.buffers import UINT8, Array, Constant, DType

GRAPH, WEIGHTS = "graph.json", "weights/"  # a member, and what a constant's place follows

_LONGEST_GRAPH = 16 << 20
_EDGE = ("scale", "zero_point", "optional")
_TYPES = {np.dtype(code).name: np.dtype(code) for code in "?bBhHiIqQefd"}


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid")


class _Tensor(_Strict):
    name: str = Field(min_length=1)
    dtype: str
    shape: tuple[int, ...] = Field(max_length=MAX_RANK)


class _Edge(_Tensor):
    """The rest of an input's or an output's `TensorSpec`. A default is not stored."""

    scale: float | None = Field(None, gt=0, allow_inf_nan=False)
    zero_point: int = 0
    optional: bool = False


class _Node(_Strict):
    operation: str
    fields: dict[str, Any]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...] = Field(min_length=1)
    label: str
    rounding: Rounding


class _Graph(_Strict):
    inputs: list[_Edge] = Field(min_length=1)
    outputs: list[str] = Field(min_length=1)
    constants: list[_Tensor] = Field(max_length=MAX_OPERANDS)
    nodes: list[_Node] = Field(max_length=MAX_OPERANDS)
    extras: tuple[str, ...] = ()
    declared: list[_Edge] = []  # outputs


def graph_members(graph: Graph) -> dict[str, Array]:
    """All that its outputs need, of a graph that no pass has changed."""
    graph.sort()
    nodes, hidden = graph.needed_for([*graph.outputs, *graph.extras]), dict[str, str]()
    read = dict.fromkeys([*(name for node in nodes for name in node.inputs), *graph.outputs])
    constants = {name: graph.constants[name] for name in read if name in graph.constants}

    def saved(name: str) -> str:
        """The number in a fresh name depends on all that this process has done."""
        return name if name.isprintable() else hidden.setdefault(name, f"\t{len(hidden)}")

    def tensors(specs: Mapping[str, TensorSpec | Constant]) -> list[dict[str, Any]]:
        return [
            {"name": saved(name), "dtype": one.dtype.name, "shape": one.shape}
            | {key: _plain(value) for key in _EDGE if (value := getattr(one, key, None))}
            for name, one in specs.items()
        ]

    whole = {
        "inputs": tensors(graph.inputs),
        "outputs": list(graph.outputs),
        "constants": tensors(constants),
        "nodes": [
            {
                "operation": _name_of(node),
                "fields": _plain(node.operation),
                "inputs": list(map(saved, node.inputs)),
                "outputs": list(map(saved, node.outputs)),
                "label": node.label,
                "rounding": node.rounding,
            }
            for node in nodes
        ],
    }
    if declared := {name: spec for name, spec in graph.outputs.items() if spec}:
        whole["declared"] = tensors(declared)
    if graph.extras:
        whole["extras"] = list(graph.extras)
    text = json.dumps(whole, sort_keys=True, separators=(",", ":"), allow_nan=False).encode()
    members = {FORMAT: np.frombuffer(b"graph", UINT8), GRAPH: np.frombuffer(text, UINT8)}
    for place, constant in enumerate(constants.values()):
        if constant.size:  # a store holds no empty tensor, and other types only as their bytes
            array = constant.load()
            members[f"{WEIGHTS}{place}"] = (
                array if array.dtype in DTYPES else array.reshape(-1).view(UINT8)
            )
    return members


def read(members: Mapping[str, Constant]) -> Graph:
    with refusing_damage():
        if members[GRAPH].nbytes > _LONGEST_GRAPH:
            raise ValueError
        saved = _Graph.model_validate_json(members[GRAPH].load().tobytes())
        graph = Graph({one.name: _input(one) for one in saved.inputs}, dict.fromkeys(saved.outputs))
        graph.outputs |= {one.name: _spec(one) for one in saved.declared}
        for place, tensor in enumerate(saved.constants):
            graph.constant(_constant(tensor, members, f"{WEIGHTS}{place}"), tensor.name)
        graph.nodes, graph.extras = [_node(node) for node in saved.nodes], saved.extras
    return graph


@contextmanager
def refusing_damage() -> Iterator[None]:
    """Also for a graph's first lowering: operations leave it to importers to count their inputs."""
    try:
        yield
    except (ArithmeticError, AssertionError, AttributeError, LookupError, TypeError, ValueError):
        raise unsupported("the model's graph is damaged, or needs a later gemmserve") from None


@cache
def stored_operations() -> dict[str, type[Operation]]:
    modules = pkgutil.walk_packages(operations.__path__, f"{operations.__name__}.")
    return {
        name: kind
        for module in modules
        for name, kind in vars(import_module(module.name)).items()
        if getattr(kind, "__module__", None) == module.name
        and is_dataclass(kind)
        and isinstance(kind, type)
        and issubclass(kind, Operation)
        and not name.startswith("_")
    }


def _name_of(node: Node) -> str:
    if isinstance(node.operation, Refused):
        raise node.operation.error
    name = type(node.operation).__name__
    if stored_operations().get(name) is not type(node.operation):
        raise unsupported(f"the model's {node.label} runs, but cannot be stored once it is changed")
    return name


def _input(edge: _Edge) -> TensorSpec:
    lengths = [n for n in edge.shape if n != DYNAMIC]
    if min(lengths, default=1) < 1 or math.prod(lengths) >= 2**31:
        raise ValueError
    return _spec(edge)


def _spec(edge: _Edge) -> TensorSpec:
    if (dtype := _TYPES[edge.dtype]) not in EDGE_TYPES:
        raise ValueError
    return TensorSpec(dtype, edge.shape, edge.scale, edge.zero_point, edge.optional)


def _constant(tensor: _Tensor, members: Mapping[str, Constant], key: str) -> Constant:
    dtype, shape = _TYPES[tensor.dtype], tensor.shape
    if 0 in shape:
        return held(np.empty(shape, dtype))
    member = members[key]
    if (member.dtype, member.shape) == (dtype, shape):
        return member
    as_bytes = UINT8, (math.prod(shape) * dtype.itemsize,)
    if (member.dtype, member.shape) != as_bytes or min(shape, default=1) < 0:
        raise ValueError
    return lazy(dtype, shape, lambda: member.load().view(dtype).reshape(shape))


def _node(node: _Node) -> Node:
    operation = _typed(node.fields, stored_operations()[node.operation])
    # Kernels trust the ends of sequences, which only a text model's tokenizer vouches for.
    reads_ends = isinstance(operation, encoder.SelfAttention | encoder.SequencePool)
    if reads_ends and any(node.inputs[1:2]):
        raise ValueError
    return Node(operation, node.inputs, node.outputs, node.label, node.rounding)


def _plain(value: Any) -> Any:
    """A field as JSON holds it."""
    if isinstance(value, Enum | np.dtype):
        return value.name
    if is_dataclass(value):
        plain = {field: _plain(getattr(value, field.name)) for field in fields(value)}
        # As text, since 0.0 equals -0.0.
        return {f.name: one for f, one in plain.items() if str(one) != str(_plain(f.default))}
    if isinstance(value, tuple | list):
        return list(map(_plain, value))
    value = value.item() if isinstance(value, np.generic) else value
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _typed(value: Any, kind: Any) -> Any:
    """What `_plain` was given, by the field's annotation. Raises if it is anything else."""
    origin, parts = get_origin(kind), get_args(kind)
    if origin in (Union, UnionType):
        for part in parts:
            with suppress(KeyError, ValueError, TypeError):
                return _typed(value, part)
    elif origin is Literal:
        return parts[parts.index(value)]
    elif origin is tuple and type(value) is list:
        kinds = parts[:1] * len(value) if ... in parts else parts
        return tuple(_typed(*pair) for pair in zip(value, kinds, strict=True))
    elif kind == DType:
        return _TYPES[value]
    elif is_dataclass(kind) and isinstance(kind, type) and type(value) is dict:
        hints = get_type_hints(kind)
        return kind(**{name: _typed(item, hints[name]) for name, item in value.items()})
    elif isinstance(kind, type) and issubclass(kind, Enum):
        return kind[value]
    elif kind is float and type(value) in (int, float, str):
        return float(str(value))
    elif type(value) is kind or (kind is bool and value in (0, 1)):
        return value
    raise TypeError
