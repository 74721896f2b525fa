"""Computes once, on the host, the nodes that depend on no input."""

from __future__ import annotations

from dataclasses import replace

from gemmserve.engine.errors import GemmserveError
from gemmserve.engine.graph.budget import FoldBudget
from gemmserve.engine.graph.graph import Graph, held
from gemmserve.engine.graph.operation import Foldable, Refused
from gemmserve.engine.settings import MIB

_BUDGET = 256 * MIB


def fold_constants(graph: Graph) -> None:
    budget, nodes, constants = FoldBudget(_BUDGET), [], graph.constants
    for node in graph.nodes:
        known = all(name in constants for name in node.inputs if name)
        dtypes = [constants[name].dtype for name in node.inputs if name and known]
        if not (known and isinstance(node.operation, Foldable) and node.operation.can_fold(dtypes)):
            nodes.append(node)
            continue
        # Not `load`, which would copy a view that is unaligned or transposed.
        inputs = [constants[name].source() if name else None for name in node.inputs]
        try:
            results = node.operation.evaluate(inputs, budget)
        except GemmserveError as error:
            nodes.append(replace(node, operation=Refused(error)))
        else:
            constants.update(zip(node.outputs, map(held, results), strict=True))
    graph.nodes = nodes
