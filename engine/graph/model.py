"""A graph after every pass, ready to be lowered for the inputs of any request."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property

from gemmserve.engine.compile.builder import Builder, Value
from gemmserve.engine.graph.graph import Graph, Node
from gemmserve.engine.graph.lowering import Lowering
from gemmserve.engine.graph.operation import HostOnly, Refused
from gemmserve.engine.graph.passes import (
    constants,
    dynamic,
    norms,
    quantized,
    residuals,
    rows,
    transformers,
)
from gemmserve.engine.graph.refusals import combined, unsupported
from gemmserve.engine.graph.trials import Interface, find_interface
from gemmserve.engine.settings import EngineSettings


class Model:
    def __init__(self, graph: Graph, limits: EngineSettings) -> None:
        """It changes the graph, and raises if an output needs a node that is refused."""
        self.graph = graph
        self._limits = limits
        self._weight_bytes = sum(constant.nbytes for constant in graph.constants.values())
        graph.sort()
        graph.nodes = graph.needed_for([*graph.outputs, *graph.extras])
        constants.fold_constants(graph)
        data = graph.data_tensors()
        graph.nodes = [_checked(node, data) for node in graph.nodes]
        if any(isinstance(node.operation, Refused) for node in graph.nodes):
            find_interface(graph, self._weight_bytes, limits)  # raises, naming other faults too
        rows.keep_apart(graph)
        transformers.recognize(graph)
        dynamic.scale_products(graph)
        norms.fold_norms(graph)
        residuals.defer_biases(graph)
        quantized.absorb(graph)
        quantized.keep_biases_whole(graph)

    @cached_property
    def tensor_names(self) -> frozenset[str]:
        """Those that a request may ask for."""
        graph = self.graph
        results = (name for node in graph.nodes for name in node.outputs)
        return frozenset(filter(str.isprintable, (*graph.inputs, *graph.constants, *results)))

    @cached_property
    def interface(self) -> Interface:
        """Lowers the whole model, and raises what is wrong with it."""
        return find_interface(self.graph, self._weight_bytes, self._limits)

    def lower(
        self,
        builder: Builder,
        inputs: Mapping[str, Value],
        names: Sequence[str],
        allow_nan: bool = False,
    ) -> Lowering:
        """Emits the steps of the named tensors. Inputs are in the types that devices hold."""
        lowering = Lowering(self.graph, self._weight_bytes, builder, inputs, allow_nan)
        lowering.visit(names)
        for error in lowering.faults.values():
            if (error.field or "").startswith("inputs."):  # the request's fault, not a node's
                raise error
        if lowering.faults:
            faults = ((node.label, error) for node, error in lowering.faults.items())
            raise combined("the model cannot be run on inputs of these shapes", faults, "inputs")
        return lowering


def _checked(node: Node, data: set[str]) -> Node:
    operation = node.operation
    if isinstance(operation, HostOnly) and not data.isdisjoint(node.inputs):
        return replace(node, operation=Refused(operation.refusal()))
    if node.rounding != "float" and not operation.any_rounding:
        error = unsupported(f"it cannot round by the rule {node.rounding}")
        return replace(node, operation=Refused(error))
    return node
