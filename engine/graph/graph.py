"""A model as the passes see it: nodes in order, and constants that load when they are needed."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from gemmserve.engine.errors import GemmserveError, shorten
from gemmserve.kernels.buffers import FLOAT32, Array, Constant, DType, Shape

DYNAMIC = -1
_LISTED_AT_MOST = 500
_serials = count()


@dataclass(frozen=True)
class TensorSpec:
    """The type and shape of a model's input or output. An axis of any length is -1."""

    dtype: DType
    shape: Shape


@dataclass(frozen=True, eq=False)
class Node:
    op: str  # prefixed with its domain, unless that is ONNX's own
    inputs: tuple[str, ...]  # "" is an optional input that was left out
    outputs: tuple[str, ...]
    attributes: Mapping[str, Any]
    opset: int
    label: str  # of the node in the file that this one came from
    target: Node | None = None  # a QuantizeLinear of its result, which it has absorbed

    @property
    def output(self) -> str:
        return self.outputs[0]

    def input(self, index: int) -> str:
        return self.inputs[index] if index < len(self.inputs) else ""


@dataclass
class Graph:
    """A pass changes how a tensor is computed, and leaves the nodes that it bypassed in place.

    So every name in the file can still be asked for, and asking changes no other tensor.
    """

    inputs: dict[str, TensorSpec]
    outputs: dict[str, TensorSpec | None]  # as declared
    nodes: list[Node]  # each after those that it reads
    constants: dict[str, Constant]
    nbytes: int  # of the file
    computed: set[str] = field(default_factory=set)  # from the inputs' data, even by refused nodes

    def needed_for(self, names: Iterable[str]) -> list[Node]:
        wanted, nodes = set(names), []
        for node in reversed(self.nodes):
            if wanted.intersection(node.outputs):
                wanted.update(filter(None, node.inputs))
                nodes.append(node)
        return nodes[::-1]

    def float_constants(self, names: Iterable[str]) -> list[Constant]:
        """Those that are not left out, or none unless all of them are float32 constants."""
        given = [name for name in names if name]
        found = [self.constants[name] for name in given if name in self.constants]
        return found if sum(one.dtype == FLOAT32 for one in found) == len(given) else []

    def read_once(self) -> dict[str, Node]:
        """The tensors that have a single use, each with the node that writes it."""
        uses = Counter([*self.outputs, *(name for node in self.nodes for name in node.inputs)])
        return {node.output: node for node in self.nodes if uses[node.output] == 1}


@dataclass
class Refusals:
    """Why nodes cannot run. They are gathered, so that one answer names them all."""

    labels: dict[str, dict[str, None]] = field(default_factory=dict)  # by reason
    codes: set[str] = field(default_factory=set)

    def add(self, node: Node, error: GemmserveError) -> None:
        self.labels.setdefault(str(error), {})[node.label] = None
        self.codes.add(error.code)

    def raise_any(self, subject: str, field: str) -> None:
        if not self.labels:
            return
        parts, room = [], _LISTED_AT_MOST
        for reason, labels in self.labels.items():
            if room > 0:
                parts.append(f"{', '.join(list(labels)[:room])}: {reason}")
            room -= len(labels)
        parts += [f"and {-room} more nodes"] * (room < 0)
        code = next((c for c in ("unsupported", "too_large") if c in self.codes), "invalid")
        raise GemmserveError(f"{subject}. {'. '.join(parts)}", code, field)


def unsupported(reason: str) -> GemmserveError:
    """For what may be valid ONNX, but cannot run here with inputs of any shape."""
    return GemmserveError(reason, "unsupported", "model")


def malformed(reason: str) -> GemmserveError:
    return GemmserveError(reason, "invalid", "model")


def fresh_name() -> str:
    """For a tensor that a pass adds. Names in a file are printable, so this is none of them."""
    return f"\n{next(_serials)}"


def quoted(name: str) -> str:
    return f"'{shorten(name, 80)}'"


def lazy(dtype: DType, shape: Shape, source: Callable[[], Array]) -> Constant:
    """Its key is its own. A graph is made once, so all its programs share prepared weights."""
    return Constant(dtype, shape, object(), source)


def held(array: Array) -> Constant:
    return lazy(array.dtype, array.shape, lambda: array)
