"""Lowers a graph for inputs of known shapes, one node after another."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from gemmserve.engine.compile.builder import Builder, Value
from gemmserve.engine.errors import GemmserveError
from gemmserve.engine.graph.budget import Budget, TooCostlyError
from gemmserve.engine.graph.call import Call, Tensors, as_operand
from gemmserve.engine.graph.fold import FOLDS, Folder
from gemmserve.engine.graph.graph import DYNAMIC, Graph, Node, Refusals, held, unsupported
from gemmserve.engine.graph.placed import Placed
from gemmserve.engine.graph.rules import RULES, linear
from gemmserve.engine.settings import MIB
from gemmserve.engine.tensors.tensor import TensorInfo
from gemmserve.kernels.buffers import FLOAT32, Array, Buffer, Constant

_SHAPE_BUDGET = 16 * MIB


class Walk:
    def __init__(self, graph: Graph, builder: Builder, inputs: Mapping[str, Value]) -> None:
        self._graph = graph
        self._builder = builder
        self._stated = {name: value.info for name, value in inputs.items()}
        placed = {name: Placed.plain(value) for name, value in inputs.items()}
        self._tensors = Tensors({**graph.constants, **placed}, set(inputs), {})
        self._folder = Folder(_SHAPE_BUDGET)
        self._budget = Budget(graph.nbytes)
        lengths = {value.shape[:1] for value in inputs.values()}
        dynamic = all(spec.shape[:1] == (DYNAMIC,) for spec in graph.inputs.values())
        self._batch = lengths.pop() if dynamic and len(lengths) == 1 else None
        # What varies with the batch in any other way than by having a row for each of its rows.
        self._mixed = set() if self._batch else set(inputs)
        self.writers: dict[object, str] = {}  # the label of the node that wrote each memory

    def lower(self, names: Sequence[str], refusals: Refusals) -> dict[str, Value]:
        """The named tensors, or none if any node is refused."""
        self.visit(self._graph.needed_for(names), refusals)
        found, builder = self._tensors.found, self._builder
        return {
            name: as_operand(found[name]).arranged(builder).literal(builder).value
            for name in (() if refusals.labels else names)
        }

    def visit(self, nodes: Sequence[Node], refusals: Refusals) -> None:
        """Goes on past a refused node with a stand-in for its result, to find the others too."""
        found, steps = self._tensors.found, self._builder.steps
        guessed: set[str] = set()
        for node in nodes:
            missing = {name for name in node.inputs if name and name not in found}
            if not self._graph.computed.issuperset(missing):
                continue
            found.update((name, _stand_in()) for name in missing)
            if missing or not guessed.isdisjoint(node.inputs):
                guessed.update(missing, node.outputs)
            first = len(steps)
            try:
                self._visit(node)
            except TooCostlyError:
                raise
            except GemmserveError as error:
                if error.code == "unsupported" or node.output not in guessed:
                    refusals.add(node, error)
            self._budget.add_steps(steps[first:])
            self.writers.update((step.output.memory, node.label) for step in steps[first:])

    def keeps_rows(self, names: Sequence[str]) -> bool:
        """Whether each row of these tensors comes from that row of the inputs alone."""
        return self._tensors.varying.issuperset(names) and self._mixed.isdisjoint(names)

    def _visit(self, node: Node) -> None:
        tensors, names = self._tensors, [name for name in node.inputs if name]
        if not self._mixed.isdisjoint(names):
            self._mixed.add(node.output)
        if node.op == "Shape":
            self._measure(node)
        elif node.op in FOLDS and all(isinstance(tensors.found[n], Constant) for n in names):
            self._fold(node)
        else:
            self._apply(node)

    def _apply(self, node: Node) -> None:
        if node.op not in RULES:
            raise unsupported("supported only on constants and shapes")
        tensors = self._tensors
        call = Call(self._builder, node, tensors, self._budget, self._stated)
        if node.target:
            call.target = linear.output_info(replace(call, node=node.target), ())
        result = RULES[node.op](call)
        if call.target:
            result = linear.quantized(call, result, call.target)
        if isinstance(result.value.buffer, Constant):
            self._budget.add_recipe(node)
        tensors.found[node.output] = result
        # Reshape judges for itself what a shape that follows the batch does.
        operands = node.inputs[:1] if node.op == "Reshape" else node.inputs
        mixed = not tensors.grown.keys().isdisjoint(operands)
        if not tensors.varying.isdisjoint(node.inputs):
            tensors.varying.add(node.output)
            mixed |= call.mixes_rows or result.shape[:1] != self._batch
        if mixed or (node.output not in tensors.varying and node.input(1) in tensors.grown):
            self._mixed.add(node.output)

    def _measure(self, node: Node) -> None:
        source, span = node.inputs[0], slice(node.attributes["start"], node.attributes["end"])
        shape = np.array(self._tensors.found[source].shape, np.int64)
        grown = shape.copy()
        grown[:1] += source in self._tensors.varying
        if source in self._tensors.grown:
            grown = np.array(self._tensors.grown[source].shape, np.int64)
        self._know(node.output, shape[span], grown[span])

    def _fold(self, node: Node) -> None:
        found, grown = self._tensors.found, self._tensors.grown
        inputs = [
            constant.source() if isinstance(constant := found.get(name), Constant) else None
            for name in node.inputs
        ]
        value = larger = self._folder.evaluate(node, inputs)
        if not grown.keys().isdisjoint(node.inputs):
            others = [grown.get(*pair) for pair in zip(node.inputs, inputs, strict=True)]
            try:
                larger = self._folder.evaluate(node, others)
            except GemmserveError:
                self._mixed.add(node.output)
        self._know(node.output, value, larger)

    def _know(self, name: str, value: Array, grown: Array) -> None:
        if value.nbytes > _SHAPE_BUDGET // 16:
            raise unsupported("a constant that depends on a shape may take at most 1 MiB")
        self._tensors.found[name] = held(value)
        if not np.array_equal(value, grown):
            self._tensors.grown[name] = grown


def _stand_in() -> Placed:
    shape = (1, 1, 1, 1)
    return Placed.plain(Value(Buffer(FLOAT32, shape), TensorInfo(shape)))
