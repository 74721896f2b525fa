"""What a rule sees of the node that it lowers."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from gemmserve.engine.compile.builder import Builder, Value, check_size
from gemmserve.engine.graph import shapes
from gemmserve.engine.graph.budget import Budget
from gemmserve.engine.graph.graph import Node, malformed, unsupported
from gemmserve.engine.graph.placed import Placed
from gemmserve.engine.tensors.dtypes import DTYPES
from gemmserve.engine.tensors.tensor import TensorInfo
from gemmserve.kernels.buffers import Array, Constant


@dataclass
class Tensors:
    """Those of a model that have been lowered so far, by name."""

    found: dict[str, Placed | Constant]
    varying: set[str]  # they depend on an input's data
    # What each shape that depends on the batch would be, if the batch had one more row.
    grown: dict[str, Array]


@dataclass
class Call:
    builder: Builder
    node: Node
    tensors: Tensors
    budget: Budget
    stated: Mapping[str, TensorInfo]  # the inputs, as the request describes them
    target: TensorInfo | None = None  # a scalar in 8 bits; a rule may quantize its result so
    mixes_rows: bool = False  # a rule sets this if the first axis stops being a mere batch

    def __getitem__(self, attribute: str) -> Any:
        return self.node.attributes[attribute]

    def has(self, index: int) -> bool:
        return bool(self.node.input(index))

    def varies(self, index: int) -> bool:
        return self.node.input(index) in self.tensors.varying

    def operand(self, index: int) -> Placed:
        return as_operand(self.tensors.found[self.node.inputs[index]])

    def operands(self) -> list[Placed]:
        return [self.operand(index) for index in range(len(self.node.inputs))]

    def constant(self, index: int, role: str) -> Array | None:
        """None if this input was left out."""
        if not self.has(index):
            return None
        found = self.tensors.found[self.node.inputs[index]]
        if isinstance(found, Placed):
            buffer = found.arranged(self.builder).literal(self.builder).value.buffer
            if not isinstance(buffer, Constant):
                raise unsupported(f"its {role} must be a constant")
            found = buffer
        if found.dtype.kind not in "biuf":
            raise unsupported(f"its {role} cannot be {found.dtype}")
        if found.size > _LONGEST_PARAMETER:
            raise unsupported(f"its {role} may have at most {_LONGEST_PARAMETER} elements")
        self.budget.spend(found.nbytes)
        return found.load()

    def numbers(self, index: int, attribute: str) -> tuple[int, ...]:
        """A list that is an attribute in older opsets, and an input in newer ones."""
        listed: tuple[int, ...] = self.node.attributes.get(attribute, ())
        return listed or shapes.whole_numbers(self.constant(index, attribute))

    def number(self, index: int, attribute: str) -> float:
        """Likewise."""
        array = self.constant(index, attribute)
        if array is not None and array.size != 1:
            raise malformed(f"its {attribute} must be one number")
        return float(self[attribute] if array is None else array.item())


_LONGEST_PARAMETER = 1 << 20


def as_operand(tensor: Placed | Constant) -> Placed:
    if isinstance(tensor, Placed):
        return tensor
    if tensor.dtype not in DTYPES or not tensor.size:
        kind = tensor.dtype if tensor.size else "empty"
        raise unsupported(f"a tensor that is {kind} can be neither an operand nor an output")
    check_size(tensor.shape)
    return Placed.plain(Value(tensor, TensorInfo(tensor.shape, tensor.dtype)))
