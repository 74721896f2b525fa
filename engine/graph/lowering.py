"""Lowers a graph for inputs of known shapes, one node after another.

On the way it works out whether the first axis is a mere batch: whether any number of rows would
lower to the same steps, with each row of a result made from that row of the inputs alone.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from gemmserve.engine.compile.builder import Builder, Value
from gemmserve.engine.compile.terms import Term, to_bits, where
from gemmserve.engine.errors import GemmserveError, human_size
from gemmserve.engine.graph import edges
from gemmserve.engine.graph.budget import FoldBudget, StepBudget, TooCostlyError
from gemmserve.engine.graph.graph import DYNAMIC, Graph, Node, held
from gemmserve.engine.graph.operation import (
    Foldable,
    HostOnly,
    NodeContext,
    Refused,
    Tensors,
    present,
)
from gemmserve.engine.graph.operations.conversions.casts import Convert, ConvertLike
from gemmserve.engine.graph.operations.conversions.quantizing import Quantize, quantized
from gemmserve.engine.graph.operations.movement.shapes import ShapeOf
from gemmserve.engine.graph.refusals import detached, unsupported
from gemmserve.engine.graph.view import View, as_view, bare
from gemmserve.engine.settings import MIB
from gemmserve.engine.tensors.tensor import quantization_of
from gemmserve.kernels.buffers import FLOAT32, Array, Buffer, Constant

_SHAPE_BUDGET, _LARGEST_SHAPE = 16 * MIB, MIB


class Lowering:
    def __init__(
        self,
        graph: Graph,
        weight_bytes: int,
        builder: Builder,
        inputs: Mapping[str, Value],
        allow_nan: bool = False,
    ) -> None:
        self._allow_nan = allow_nan
        self._graph = graph
        self._builder = builder
        self._first_input = next(iter(inputs.values())).buffer
        views = {
            name: edges.entering(builder, name, value, graph.inputs[name].dtype)
            for name, value in inputs.items()
        }
        stated = {name: value.info for name, value in inputs.items()}
        carried = {name: {name} for name, info in stated.items() if quantization_of(info)}
        self._tensors = Tensors({**graph.constants, **views}, stated, carried, set(inputs), {})
        self._fold_budget = FoldBudget(_SHAPE_BUDGET)
        self._budget = StepBudget(weight_bytes)
        left_out = graph.inputs.keys() - inputs.keys()
        self._tensors.found.update((name, graph.inputs[name].zeros()) for name in left_out)
        lengths = {value.shape[:1] for value in inputs.values()}
        dynamic = all(spec.shape[:1] == (DYNAMIC,) for spec in graph.inputs.values())
        self._batch = lengths.pop() if dynamic and len(lengths) == 1 else None
        # What varies with the batch in any other way than by having a row for each of its rows.
        self._mixed = set() if self._batch else set(inputs)
        self.writers: dict[object, str] = {}  # the label of the node that wrote each memory
        self.passed: set[Node] = set()
        self.faults: dict[Node, GemmserveError] = {}
        # Of nodes behind those at fault, which were given stand-ins for their operands.
        self.likely_faults: dict[Node, GemmserveError] = {}

    def visit(self, names: Sequence[str]) -> None:
        """Lowers the nodes that these tensors need. It goes on past a fault, to find the others."""
        found, steps = self._tensors.found, self._builder.steps
        data, guessed = self._graph.data_tensors(), set[str]()
        for node in self._graph.needed_for(names):
            missing = {name for name in node.inputs if name and name not in found}
            if isinstance(node.operation, Refused) or not data.issuperset(missing):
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
                if node.output not in guessed:
                    self.faults[node] = detached(error)
                elif error.code == "unsupported":
                    self.likely_faults[node] = detached(error)
            else:
                if node.output not in guessed:
                    self.passed.add(node)
            self._budget.add_steps(steps[first:])
            self.writers.update((step.output.memory, node.label) for step in steps[first:])

    def result(self, name: str) -> Value:
        """A tensor in the model's own order and type. No node may be at fault."""
        view = as_view(self._tensors.found[name]).arranged(self._builder).literal(self._builder)
        declared = self._graph.outputs.get(name)
        return edges.leaving(self._builder, view, declared.dtype if declared else view.dtype)

    def keeps_rows(self, names: Sequence[str]) -> bool:
        """Whether each row of these tensors comes from that row of the inputs alone."""
        return self._tensors.varying.issuperset(names) and self._mixed.isdisjoint(names)

    def _visit(self, node: Node) -> None:
        found, operation = self._tensors.found, node.operation
        if isinstance(operation, ConvertLike):  # it reads nothing but the type of its second input
            operation = Convert(found[node.inputs[1]].dtype)
            node = replace(node, operation=operation, inputs=node.inputs[:1])
        if not self._mixed.isdisjoint(node.inputs):
            self._mixed.update(node.outputs)
        if isinstance(operation, ShapeOf):
            self._measure(node, operation)
        elif not (isinstance(operation, Foldable) and self._fold(node, operation)):
            self._apply(node)

    def _context(self, node: Node) -> NodeContext:
        shared = self._builder, self._tensors, self._budget, self._allow_nan
        return NodeContext(*shared, node.operation, node.inputs, node.label, node.rounding)

    def _apply(self, node: Node) -> None:
        tensors, context = self._tensors, self._context(node)
        if node.target:
            assert isinstance(node.target.operation, Quantize)
            context.target = node.target.operation.result_info(self._context(node.target), ())
        lowered = node.operation.lower(context)
        results = lowered if isinstance(lowered, list) else [lowered]
        if context.makes_rows and tensors.varying.isdisjoint(node.inputs):
            results = list(map(self._tied_to_the_batch, results))
        varies = context.makes_rows or not tensors.varying.isdisjoint(node.inputs)
        carried = set[str]().union(*(tensors.carried.get(name, ()) for name in node.inputs))
        for name, result in zip(node.outputs, results, strict=True):
            tensors.found[name] = view = (
                quantized(context, result, context.target) if context.target else result
            )
            if isinstance(view.value.buffer, Constant):
                self._budget.add_derived(name, view.value.buffer, node.inputs)
            if node.operation.keeps_values and carried:
                tensors.carried[name] = carried
            if varies:
                tensors.varying.add(name)
                mixed = (
                    context.follows_batch() or context.mixes_rows or view.shape[:1] != self._batch
                )
            else:
                mixed = not tensors.grown.keys().isdisjoint(node.inputs)
            if mixed:
                self._mixed.add(name)

    def _tied_to_the_batch(self, view: View) -> View:
        """Equal rows, made by a step that reads an input, so that one plan serves many sizes.

        So is a single row: as a constant, it could lead later nodes to steps that round otherwise.
        """
        buffer, builder = view.value.buffer, self._builder
        if view.shape[:1] != self._batch or view.order[0]:
            return view
        rows = view.shape[0]
        column = Term.of(builder.cut(self._first_input.reshape(rows, -1), 1, range(1)))
        row = Term.of(builder.cut(buffer.reshape(rows, -1), 0, range(1)))
        tied = builder.compute(where(to_bits(column), row, row), buffer.dtype)
        return view.holding(Value(tied.reshape(*buffer.shape), view.value.info))

    def _measure(self, node: Node, operation: ShapeOf) -> None:
        [source], span = node.inputs, slice(operation.start, operation.end)
        shape = np.array(self._tensors.found[source].shape, np.int64)
        grown = shape.copy()
        grown[:1] += source in self._tensors.varying
        self._know(node.output, shape[span], grown[span])

    def _fold(self, node: Node, operation: Foldable) -> bool:
        """False if it is left to steps: it reads data, is large, or is repeated for each row."""
        found, grown = self._tensors.found, self._tensors.grown
        given = [found[name] for name in node.inputs if name]
        if any(isinstance(one, View) for one in given):
            return False
        has_steps = not isinstance(operation, HostOnly)
        by_rows = operation.repeats and node.input(1) in grown and given[0].dtype != np.float64
        if by_rows or not operation.can_fold([one.dtype for one in given]):
            return False
        inputs = [
            constant.source() if isinstance(constant := found.get(name), Constant) else None
            for name in node.inputs
        ]
        try:
            values = larger = operation.evaluate(inputs, self._fold_budget)
        except GemmserveError as error:
            if has_steps and error.code == "too_large":
                return False
            raise
        if (nbytes := max(value.nbytes for value in values)) > _LARGEST_SHAPE:
            if has_steps:
                return False
            most, size = human_size(_LARGEST_SHAPE), human_size(nbytes)
            raise unsupported(f"a constant that depends on a shape takes {size}, over {most}")
        if any(changing := [name in grown for name in node.inputs]):
            others = [grown.get(*pair) for pair in zip(node.inputs, inputs, strict=True)]
            # One more row tells what any number of them would do only if the change is even.
            if operation.is_linear(changing) or (
                operation.compares and self._never_meet(present(inputs), present(others))
            ):
                larger = operation.evaluate(others, self._fold_budget)
            if larger is values or not all(map(_grows_by_wholes, values, larger)):
                self._mixed.update(node.outputs)
        for name, value, other in zip(node.outputs, values, larger, strict=True):
            self._know(name, value, other)
        return True

    @np.errstate(all="ignore")
    def _never_meet(self, now: Sequence[Array], grown: Sequence[Array]) -> bool:
        """Whether two constants keep their gap, or widen it, from a batch of one upward."""
        gap, next_gap = (np.subtract(*pair, dtype=np.float64) for pair in (now, grown))
        growth, rows = next_gap - gap, self._batch[0] if self._batch else 1
        return bool(((growth == 0) | ((gap - growth * (rows - 1)) * growth > 0)).all())

    def _know(self, name: str, value: Array, grown: Array) -> None:
        self._tensors.found[name] = held(value)
        if not np.array_equal(value, grown):
            self._tensors.grown[name] = grown


@np.errstate(all="ignore")
def _grows_by_wholes(value: Array, grown: Array) -> bool:
    """A fraction, once it is dropped, would change with some rows and not with others."""
    if value.dtype.kind != "f" or value.shape != grown.shape:
        return True
    return bool(((grown == value) | ((grown - value) % 1 == 0)).all())


def _stand_in() -> View:
    return View.of(bare(Buffer(FLOAT32, (1, 1, 1, 1))))
