"""How a LiteRT operator is declared, and how a node is checked against that and translated.

Quantized tensors are raw integers in the graph. A rule picks the operation for its node's type.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, count
from typing import Any

import numpy as np

from gemmserve.engine.errors import GemmserveError
from gemmserve.engine.graph.graph import Graph, Source, fresh_name
from gemmserve.engine.graph.operation import Operation, Refused
from gemmserve.engine.graph.operations.elementwise.activations import Clamp
from gemmserve.engine.graph.operations.fixed_point.quantization import Describe, Quantization
from gemmserve.engine.graph.refusals import malformed, quoted, unsupported
from gemmserve.engine.importers.tflite.file import Operator, Tensor
from gemmserve.engine.ops.parts.activation import Activation
from gemmserve.engine.ops.parts.rescale import Rounding
from gemmserve.engine.tensors.tensor import MAX_RANK
from gemmserve.kernels.buffers import FLOAT32
from gemmserve.kernels.stage import type_range

MANY = 1024
FLOATS = ("float32",)
REALS = ("float32", "int8", "uint8")
NUMBERS = (*REALS, "int32")
ANY = (*REALS, "int16", "int32", "int64", "bool")

Bounds = tuple[float, float]
UNBOUNDED = (-math.inf, math.inf)
_FUSED = {0: UNBOUNDED, 1: (0.0, math.inf), 2: (-1.0, 1.0), 3: (0.0, 6.0)}
_LONGEST_NAME = 1024


@dataclass
class Names:
    """A file need not name its tensors, or name them apart."""

    taken: set[str] = field(default_factory=set)
    written: set[str] = field(default_factory=set)  # by the nodes so far
    states: set[Tensor] = field(default_factory=set)  # those that a node has made its own

    def claim(self, *wishes: str) -> str:
        """The first that is free and can be typed, or else the last with a number."""
        numbered = (f"{wishes[-1]}_{number}" for number in count(len(self.taken)))
        names = (name for name in chain(wishes, numbered) if name not in self.taken)
        name = next(one for one in names if 0 < len(one) <= _LONGEST_NAME and one.isprintable())
        self.taken.add(name)
        return name


@dataclass(frozen=True)
class FileNode:
    """A node that fits its declaration. `node["Axis"]` is an option, named as in the schema."""

    graph: Graph
    names: Names
    label: str
    operator: Operator
    is_float: bool
    is_8_bit: bool

    def __getitem__(self, option: str) -> Any:
        assert self.operator.options is not None
        return self.operator.options[option]

    @property
    def output(self) -> Tensor:
        return self.operator.outputs[0]

    @property
    def kind(self) -> str:
        return self.operator.kind

    def with_output(self, index: int) -> FileNode:
        """The same node, as if that were its only one."""
        return replace(
            self, operator=replace(self.operator, outputs=(self.operator.outputs[index],))
        )

    def has(self, index: int) -> bool:
        return any(self.operator.inputs[index : index + 1])

    def tensor(self, index: int) -> Tensor:
        if not self.has(index):
            raise malformed(f"it lacks its input {index}")
        tensor = self.operator.inputs[index]
        assert tensor is not None
        return tensor

    def input(self, index: int) -> str:
        return self.tensor(index).name if self.has(index) else ""

    def levels(self, index: int) -> Quantization:
        return self.tensor(index).quantization

    def numbers(self, index: int, role: str, most: int = 2 * MAX_RANK) -> list[int]:
        """A short list of them that the file holds, such as axes."""
        data = self.tensor(index).data
        if data is None:
            raise unsupported(f"its {role} must be a constant")
        if data.dtype.kind != "i" or data.size > most:
            raise malformed(f"its {role} must be a few whole numbers")
        return list(data.reshape(-1).tolist())

    def number(self, index: int, role: str) -> int:
        if len(numbers := self.numbers(index, role)) != 1:
            raise malformed(f"its {role} must be one number")
        return numbers[0]

    def add(self, operation: Operation, *inputs: Source, rounding: Rounding = "float") -> str:
        """A part of its work. Returns the name of that part's result."""
        return self.graph.add(operation, *inputs, label=self.label, rounding=rounding)

    def becomes(self, operation: Operation, *inputs: Source, bounds: Bounds | None = None) -> None:
        """The operation that gives its outputs. By default that has the node's own inputs.

        They are then clamped to real bounds, by default those of its fused activation.
        """
        inputs = inputs or tuple(self.tensor(i).name for i in range(len(self.operator.inputs)))
        chains = [self._finishing(tensor, bounds) for tensor in self.operator.outputs]
        self.graph.add(operation, *inputs, outputs=[c[0] for c, _ in chains], label=self.label)
        for names, operations in chains:
            for source, then, name in zip(names, operations, names[1:], strict=False):
                self.graph.add(then, source, outputs=[name], label=self.label)

    def _finishing(
        self, tensor: Tensor, bounds: Bounds | None
    ) -> tuple[list[str], list[Operation]]:
        """What is still done to a result, and its name before and after each of those."""
        bounds, operations = bounds or self._fused(), list[Operation]()
        if bounds != UNBOUNDED and tensor.dtype != FLOAT32:
            bounds = _levels_of(bounds, tensor.quantization)
        if bounds != UNBOUNDED:
            operations.append(Clamp(*bounds))
        if tensor.is_quantized:
            operations.append(Describe(tensor.quantization))
        return [*(fresh_name() for _ in operations), tensor.name], operations

    def _fused(self) -> Bounds:
        code = (self.operator.options or {}).get("FusedActivationFunction", 0)
        if code not in _FUSED:
            raise unsupported("its fused activation must be RELU, RELU6 or RELU_N1_TO_1")
        return _FUSED[code]


def _levels_of(bounds: Bounds, of: Quantization) -> Bounds:
    levels = Activation(*bounds).levels(of.dtype, np.array(of.scale), np.array(of.zero_point))
    raw = float(levels.low), float(levels.high)
    return UNBOUNDED if raw == type_range(of.dtype) else raw


Rule = Callable[[FileNode], None]


@dataclass(frozen=True)
class Declaration:
    rule: Rule
    types: tuple[str, ...]  # that its data may have
    options: str  # its table in the schema
    inputs: tuple[int, int]  # the least and the most
    outputs: int  # the most
    data: Sequence[int]  # the inputs that are data, of one type. The rest are parameters
    converts: bool  # its outputs have another type


class Declarations(dict[str, Declaration]):
    def declare(
        self,
        *names: str,
        types: tuple[str, ...],
        options: str = "",
        inputs: int | tuple[int, int] = 1,
        outputs: int = 1,
        data: Sequence[int] = (0,),
        converts: bool = False,
    ) -> Callable[[Rule], Rule]:
        def register(rule: Rule) -> Rule:
            counts = (inputs, inputs) if isinstance(inputs, int) else inputs
            table = options and f"{options}Options"
            declaration = Declaration(rule, types, table, counts, outputs, data, converts)
            self.update(dict.fromkeys(names, declaration))
            return rule

        return register


def add_node(graph: Graph, operator: Operator, names: Names, operators: Declarations) -> None:
    """One without outputs could only write a variable, and nothing that reads one is supported."""
    if not operator.outputs:
        return
    label, first = f"{operator.kind} {quoted(operator.outputs[0].name)}", len(graph.nodes)
    try:
        if operator.kind not in operators:
            raise unsupported("not a supported operator")
        kind = _checked_type(operator, declared := operators[operator.kind])
        is_8_bit = kind in ("int8", "uint8")
        declared.rule(FileNode(graph, names, label, operator, kind == "float32", is_8_bit))
    except GemmserveError as error:
        del graph.nodes[first:]
        computed = (one for one in operator.inputs if one and one.name in names.written)
        outputs = [tensor.name for tensor in operator.outputs]
        graph.add(Refused(error), *(one.name for one in computed), outputs=outputs, label=label)
    names.written.update(tensor.name for tensor in operator.outputs)


def _checked_type(operator: Operator, declared: Declaration) -> str:
    (least, most), inputs = declared.inputs, operator.inputs
    data = [inputs[index] for index in declared.data if index < len(inputs)]
    if not least <= len(inputs) <= most or None in data:
        raise malformed(f"needs from {least} to {most} inputs")
    if len(operator.outputs) > declared.outputs:
        raise malformed("it has too many outputs")
    if operator.options is None:
        raise unsupported("it has an option that is newer than gemmserve")
    for tensor in filter(None, (*inputs, *operator.outputs)):
        _ = tensor.dtype  # it raises for a type that nothing takes
    typed = filter(None, (*data, *(() if declared.converts else operator.outputs)))
    kind, *others = sorted({tensor.kind for tensor in typed})
    if others == ["int8"] and kind == "float32" and len(declared.data) == 2:
        cure = "convert it with a representative dataset, or without quantizing"
        raise unsupported(f"it mixes float32 with int8, as dynamic-range models do; {cure}")
    if others or kind not in declared.types:
        kinds = " and ".join([kind, *others])
        raise unsupported(f"it is in {kinds}, but must be in one of {', '.join(declared.types)}")
    return kind
