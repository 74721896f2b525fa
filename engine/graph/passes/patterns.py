"""Finds expressions in a graph.

    Of(Add, Of(Multiply, "x", "x"), 1.0)

matches a tensor that is `x·x + 1`, and tells which tensor `x` is.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from gemmserve.engine.graph.graph import Graph, Node
from gemmserve.engine.graph.operation import Operation
from gemmserve.engine.graph.operations.elementwise.arithmetic import Add, Multiply
from gemmserve.engine.tensors.tensor import MAX_RANK
from gemmserve.kernels.buffers import FLOAT32

Found = dict[str, str]  # a tensor's name for each of the pattern's
_TOLERANCE = 1e-5  # of a number, which may have been typed with six digits


class Of:
    """The result of an operation: of any of a class, or of one with these very fields."""

    def __init__(self, kind: type[Operation] | Operation, *inputs: Pattern, name: str = "") -> None:
        self.kind, self.inputs, self.name = kind, inputs, name


# A string names any tensor, a float is a scalar constant, and a list is a choice.
Pattern = Of | str | float | list["Pattern"]


class Finder:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.writers = {name: node for node in graph.nodes for name in node.outputs}

    def rewrite(self, pattern: Pattern, rule: Callable[[Found], Rewritten | None]) -> None:
        """Has each tensor that matches computed as the rule says, unless that declines."""
        for index, node in enumerate(self.graph.nodes):
            if new := next(filter(None, map(rule, self.matches(pattern, node.output, {}))), None):
                node = replace(node, operation=new[0], inputs=tuple(new[1]))
                self.graph.nodes[index] = self.writers[node.output] = node

    def matches(self, pattern: Pattern, name: str, found: Found) -> Iterator[Found]:
        if isinstance(pattern, Of):
            yield from self._results(pattern, self.writers.get(name), found)
        elif isinstance(pattern, list):
            for choice in pattern:
                yield from self.matches(choice, name, found)
        elif isinstance(pattern, str):
            if found.get(pattern, name) == name:
                yield found | {pattern: name}
        elif _stands_for(self.number(name), pattern):
            yield found

    def number(self, name: str) -> float:
        """NaN unless it is a constant of one float."""
        constant = self.graph.constants.get(name)
        is_number = constant and constant.shape in ((), (1,)) and constant.dtype == FLOAT32
        return float(constant.source().item()) if constant and is_number else math.nan

    def numbers(self, name: str) -> tuple[int, ...]:
        """Empty unless it is a constant of a few whole numbers."""
        constant = self.graph.constants.get(name)
        if not constant or constant.dtype.kind != "i" or len(constant.shape) > 1:
            return ()
        return tuple(constant.source().reshape(-1).tolist()) if constant.size <= MAX_RANK else ()

    def _results(self, pattern: Of, node: Node | None, found: Found) -> Iterator[Found]:
        if node is None or pattern.kind not in (type(node.operation), node.operation):
            return
        if any(node.inputs[len(pattern.inputs) :]):
            return
        names = [node.input(index) for index in range(len(pattern.inputs))]
        if pattern.name:
            if found.get(pattern.name, node.output) != node.output:
                return
            found = found | {pattern.name: node.output}
        for order in (names, names[::-1])[: 1 + (pattern.kind in (Add, Multiply))]:
            yield from self._all(pattern.inputs, order, found)

    def _all(self, patterns: Sequence[Pattern], names: list[str], found: Found) -> Iterator[Found]:
        if not patterns:
            yield found
            return
        for more in self.matches(patterns[0], names[0], found):
            yield from self._all(patterns[1:], names[1:], more)


def _stands_for(number: float, wanted: float) -> bool:
    return math.isclose(number, wanted, rel_tol=_TOLERANCE) or number == float(np.float16(wanted))


Rewritten = tuple[Operation, Sequence[str]]  # with its inputs
