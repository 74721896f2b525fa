"""How an ONNX operator is declared, and how a node is checked against that and translated.

Whatever a declaration does not list is refused: an attribute, its value, an input or an output.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto

from gemmserve.engine.errors import GemmserveError, shorten
from gemmserve.engine.graph.graph import Graph, Source, fresh_name
from gemmserve.engine.graph.operation import Operation, Refused
from gemmserve.engine.graph.refusals import malformed, quoted, unsupported
from gemmserve.engine.importers.manual import Section
from gemmserve.engine.importers.onnx.tensors import read_array, read_name

MANY = 1024
FLAG = [0, 1]

OUT_OF_SCOPE = {
    "control flow": "If Loop Scan",
    "strings": "RegexFullMatch StringConcat StringNormalizer StringSplit TfIdfVectorizer",
    "sequences and optionals": "ConcatFromSequence Optional OptionalGetElement OptionalHasElement "
    "SequenceAt SequenceConstruct SequenceEmpty SequenceErase SequenceInsert SequenceLength "
    "SequenceMap SplitToSequence",
    "results whose shape depends on data": "Compress ImageDecoder NonMaxSuppression NonZero Unique",
}


@dataclass(frozen=True)
class OnnxNode:
    """A node that fits its declaration. `node["axis"]` is an attribute, or its default."""

    graph: Graph
    label: str
    opset: int
    inputs: tuple[str, ...]  # "" is an optional input that was left out
    outputs: tuple[str, ...]
    given: Mapping[str, Any]  # the attributes that it states
    defaults: Mapping[str, Any]

    def __getitem__(self, attribute: str) -> Any:
        return self.given[attribute] if attribute in self.given else self.defaults[attribute]

    def input(self, index: int) -> str:
        return self.inputs[index] if index < len(self.inputs) else ""

    def parameter(self, index: int, attribute: str) -> Source:
        """What is an attribute in older opsets, and an input in newer ones."""
        if attribute not in self.given:
            return self.input(index)
        if self.input(index):
            raise malformed(f"it has {attribute} both as an attribute and as an input")
        value = self.given[attribute]
        return np.array(value, np.float32 if isinstance(value, float) else np.int64)

    def add(self, operation: Operation, *inputs: Source) -> str:
        """A part of its work. Returns the name of that part's result."""
        return self.graph.add(operation, *inputs, label=self.label)

    def add_several(self, count: int, operation: Operation, *inputs: Source) -> tuple[str, ...]:
        """The same, for an operation with so many results."""
        names = tuple(fresh_name() for _ in range(count))
        self.graph.add(operation, *inputs, outputs=names, label=self.label)
        return names

    def with_outputs(self, first: int, count: int = 1) -> OnnxNode:
        """The node with only so many of its outputs. Any that it left out get new names."""
        names = self.outputs[first : first + count]
        return replace(self, outputs=(*names, *(fresh_name() for _ in range(count - len(names)))))

    def becomes(self, operation: Operation, *inputs: Source) -> None:
        """The operation that writes its outputs. By default that has the node's own inputs."""
        self.graph.add(operation, *(inputs or self.inputs), outputs=self.outputs, label=self.label)


Rule = Callable[[OnnxNode], None]


@dataclass(frozen=True)
class Declaration:
    rule: Rule
    inputs: tuple[int, int]  # the least and the most. Of MANY, none may be left out
    outputs: int  # the most that the rule writes
    unread_outputs: int  # how many more it may have, so long as nothing reads them
    # Each is its default, a list of its only values with the default first, or if it is required,
    # its type.
    attributes: Mapping[str, Any]
    section: Section

    @cached_property
    def defaults(self) -> dict[str, Any]:
        listed = self.attributes.items()
        return {name: one[0] if isinstance(one, list) else one for name, one in listed}


class Declarations(dict[str, Declaration]):
    """Operators by name, which has a prefix unless the domain is ONNX's own."""

    _section = Section("Other")

    def section(self, kind: str, notes: str = "") -> None:
        """Starts the row of the manual's table in which the next declarations are listed."""
        self._section = Section(kind, notes)

    def declare(
        self,
        *names: str,
        inputs: int | tuple[int, int] = 1,
        outputs: int = 1,
        unread_outputs: int = 0,
        **attributes: Any,
    ) -> Callable[[Rule], Rule]:
        def register(rule: Rule) -> Rule:
            counts = (inputs, inputs) if isinstance(inputs, int) else inputs
            declaration = Declaration(
                rule, counts, outputs, unread_outputs, attributes, self._section
            )
            self.update(dict.fromkeys(names, declaration))
            return rule

        return register

    def same_as(self, name: str, operation: Operation, inputs: int | tuple[int, int] = 1) -> None:
        """Declares an operator that has no attributes, and is one operation."""
        self.declare(name, inputs=inputs)(lambda node: node.becomes(operation))


def add_node(graph: Graph, proto: onnx.NodeProto, opset: int, operators: Declarations) -> None:
    kind, domain, name = (read_name(one, True) for one in (proto.op_type, proto.domain, proto.name))
    inputs = tuple(read_name(one, optional=True) for one in proto.input)
    outputs = [read_name(one, optional=True) for one in proto.output]
    op = kind if domain in ("", "ai.onnx") else f"{domain}.{kind}"
    label, first = f"{op[:60]} {quoted(name or outputs[0])}", len(graph.nodes)

    def refuse(error: GemmserveError, names: list[str]) -> None:
        if named := list(filter(None, names)):
            graph.add(Refused(error), *inputs, outputs=named, label=label)

    try:
        if op not in operators or proto.overload:
            kinds = [kind for kind, names in OUT_OF_SCOPE.items() if op in names.split()]
            raise unsupported(", as gemmserve has no ".join(["not a supported operator", *kinds]))
        declared = operators[op]
        _check_counts(declared, inputs, outputs)
        given = _attributes(declared, proto)
        written = tuple(one or fresh_name() for one in outputs[: declared.outputs])
        declared.rule(OnnxNode(graph, label, opset, inputs, written, given, declared.defaults))
    except GemmserveError as error:
        del graph.nodes[first:]
        refuse(error, outputs)
    else:
        refuse(unsupported("only the first output is supported"), outputs[declared.outputs :])


def _check_counts(declared: Declaration, inputs: tuple[str, ...], outputs: list[str]) -> None:
    least, most = declared.inputs
    if not least <= len(inputs) <= most or "" in inputs[: len(inputs) if most == MANY else least]:
        raise malformed(f"needs from {least} to {most} inputs")
    if any(outputs[declared.outputs + declared.unread_outputs :]):
        raise unsupported("it has more outputs than are supported; export the model after eval()")


def _attributes(declared: Declaration, proto: onnx.NodeProto) -> dict[str, Any]:
    given = {}
    for attribute in proto.attribute:
        name = read_name(attribute.name, optional=True)
        if name in given:
            raise malformed(f"it has the attribute {shorten(name, 40)} twice")
        allowed, example = declared.attributes.get(name), declared.defaults.get(name)
        given[name] = value = None if allowed is None else _value(attribute)
        kind = example if isinstance(example, type) else type(example)
        if value is None or type(value) is not kind:
            raise unsupported(f"the attribute {shorten(name, 40)} is unknown, or of the wrong type")
        if isinstance(allowed, list) and value not in allowed:
            raise unsupported(f"{name} must be {' or '.join(map(str, allowed))}")
    for name, allowed in declared.attributes.items():
        if isinstance(allowed, type) and name not in given:
            raise malformed(f"it needs the attribute {name}")
    return given


def _value(attribute: onnx.AttributeProto) -> Any:
    """None for the kinds that no supported operator has, such as graphs."""
    match None if attribute.ref_attr_name else attribute.type:
        case AttributeProto.INT:
            return attribute.i
        case AttributeProto.FLOAT:
            return attribute.f
        case AttributeProto.STRING:
            return attribute.s.decode(errors="replace")
        case AttributeProto.INTS:
            return tuple(attribute.ints)
        case AttributeProto.FLOATS:
            return np.array(attribute.floats, np.float32)
        case AttributeProto.TENSOR:
            return read_array(attribute.t)
    return None
