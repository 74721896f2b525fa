"""A model as importers write it and passes see it: nodes, and the named tensors between them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter
from itertools import count

import numpy as np

from gemmserve.engine.graph.operation import Operation
from gemmserve.engine.graph.refusals import malformed, quoted
from gemmserve.engine.ops.parts.rescale import Rounding
from gemmserve.kernels.buffers import FLOAT32, Array, Constant, DType, Shape

DYNAMIC = -1
_serials = count()


@dataclass(frozen=True)
class TensorSpec:
    """The type and shape of a model's input or output. An axis of any length is -1."""

    dtype: DType
    shape: Shape
    scale: float | None = None  # if the model's file states one for the tensor itself
    zero_point: int = 0
    optional: bool = False  # it is a state, which holds real zeros if it is left out

    def zeros(self) -> Constant:
        shape = tuple(1 if length == DYNAMIC else length for length in self.shape)
        return held(np.broadcast_to(np.array(self.zero_point, self.dtype), shape))


@dataclass(frozen=True, eq=False)
class Node:
    operation: Operation
    inputs: tuple[str, ...]  # "" is an optional input that was left out
    outputs: tuple[str, ...]
    label: str  # what messages and descriptions call it
    rounding: Rounding = "float"  # how it rescales integers
    target: Node | None = None  # a Quantize of its result, which it has absorbed

    @property
    def output(self) -> str:
        return self.outputs[0]

    def input(self, index: int) -> str:
        return self.inputs[index] if index < len(self.inputs) else ""


# A tensor's name, a constant that needs none, or None for an optional input that is left out.
Source = str | Constant | Array | None


@dataclass
class Graph:
    """A pass changes how a tensor is computed, and leaves the nodes that it bypassed in place.

    So every name that the importer gave can still be asked for, and asking changes no other tensor.
    """

    inputs: dict[str, TensorSpec] = field(default_factory=dict)
    outputs: dict[str, TensorSpec | None] = field(default_factory=dict)  # as declared, if they are
    nodes: list[Node] = field(default_factory=list)
    constants: dict[str, Constant] = field(default_factory=dict)
    extras: tuple[str, ...] = ()  # tensors that no output needs, and that requests may still name

    def add(
        self,
        operation: Operation,
        *inputs: Source,
        outputs: Sequence[str] = (),
        label: str = "",
        rounding: Rounding = "float",
    ) -> str:
        """Adds a node, and returns the name of its first result. By default that is a new name."""
        names = [one if isinstance(one, str | None) else self.constant(one) for one in inputs]
        node = Node(
            operation,
            tuple(name or "" for name in names),
            tuple(outputs) or (fresh_name(),),
            label or " ".join([type(operation).__name__, *map(quoted, outputs[:1])]),
            rounding,
        )
        self.nodes.append(node)
        return node.output

    def constant(self, value: Constant | Array, name: str = "") -> str:
        if name in self.constants or name in self.inputs:
            raise _defined_twice(name)
        name = name or fresh_name()
        self.constants[name] = value if isinstance(value, Constant) else held(value)
        return name

    def sort(self) -> None:
        """Checks the wiring, and puts each node after those that it reads."""
        writers: dict[str, Node | None] = dict.fromkeys([*self.inputs, *self.constants])
        for node in self.nodes:
            for name in node.outputs:
                if name in writers:
                    raise _defined_twice(name)
                writers[name] = node

        def sources(names: Iterable[str], reader: str) -> list[Node]:
            for name in names:
                if name and name not in writers:
                    raise malformed(f"{reader} needs {quoted(name)}, which nothing in it defines")
            return [node for name in names if (node := writers.get(name))]

        sources(self.outputs, "the model")
        before = {node: sources(node.inputs, f"the model's {node.label}") for node in self.nodes}
        place = {node: index for index, node in enumerate(self.nodes)}
        # The importer's own order is kept if it is valid, since it tends to free memory early.
        if all(place[source] < place[node] for node in before for source in before[node]):
            return
        try:
            self.nodes = list(TopologicalSorter(before).static_order())
        except CycleError as error:
            raise malformed(f"the model has a cycle through {error.args[1][0].label}") from None

    def needed_for(self, names: Iterable[str]) -> list[Node]:
        wanted, nodes = set(names), []
        for node in reversed(self.nodes):
            if wanted.intersection(node.outputs):
                wanted.update(filter(None, node.inputs))
                nodes.append(node)
        return nodes[::-1]

    def data_tensors(self) -> set[str]:
        """Those that depend on the data of an input, and not merely on its shape."""
        names = set(self.inputs)
        for node in self.nodes:
            if node.operation.reads_data and not names.isdisjoint(node.inputs):
                names.update(node.outputs)
        return names

    def float_constants(self, names: Iterable[str]) -> list[Constant]:
        """Those that are not left out, or none unless all of them are float32 constants."""
        given = [name for name in names if name]
        found = [self.constants[name] for name in given if name in self.constants]
        return found if sum(one.dtype == FLOAT32 for one in found) == len(given) else []

    def read_once(self) -> dict[str, Node]:
        """The tensors that have a single use, each with the node that writes it."""
        uses = Counter([*self.outputs, *(name for node in self.nodes for name in node.inputs)])
        return {name: node for node in self.nodes for name in node.outputs if uses[name] == 1}


def _defined_twice(name: str) -> Exception:
    return malformed(f"the model defines {quoted(name)} twice")


def fresh_name() -> str:
    """For a tensor that users cannot ask for. Their names are printable, and this one is not."""
    return f"\n{next(_serials)}"


def lazy(dtype: DType, shape: Shape, source: Callable[[], Array]) -> Constant:
    """Its key is its own. A graph is made once, so all its programs share prepared weights."""
    return Constant(dtype, shape, object(), source)


def held(array: Array) -> Constant:
    return lazy(array.dtype, array.shape, lambda: array)
