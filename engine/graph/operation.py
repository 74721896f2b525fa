"""What every operation is, and what it sees of the node that it lowers."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, TypeVar

import numpy as np

from gemmserve.engine.compile.builder import Builder
from gemmserve.engine.errors import GemmserveError
from gemmserve.engine.graph.budget import FoldBudget, StepBudget
from gemmserve.engine.graph.refusals import malformed, unsupported
from gemmserve.engine.graph.view import View, as_view
from gemmserve.engine.ops.parts.rescale import Rounding
from gemmserve.engine.tensors.dtypes import HELD_AS
from gemmserve.engine.tensors.tensor import MAX_RANK, TensorInfo
from gemmserve.kernels.buffers import Array, Constant, DType

Arrays = Sequence[Array | None]  # None is an optional input that was left out
Made = TypeVar("Made")

_LONGEST_PARAMETER = 1 << 20


class Operation:
    """What a node does. Each is a frozen dataclass, whose docstring lists the node's inputs.

    Those in brackets may be left out. Scales, axes and other parameters must be constants or come
    from shapes.
    """

    any_type: ClassVar[bool] = False  # its operands may be int64 or bool
    any_rounding: ClassVar[bool] = False  # it follows its node's rule; others know only "float"
    keeps_order: ClassVar[bool] = False  # quantizing before it gives the same bytes as after
    keeps_values: ClassVar[bool] = False  # it moves or picks integers, and computes none
    reads_data: ClassVar[bool] = True

    def lower(self, node: NodeContext) -> View | list[View]:
        """Checks the operands, emits the steps, and returns each of the node's results."""
        raise NotImplementedError


class Foldable(Operation):
    """One that is computed on the host if all its inputs are constants or come from shapes."""

    # It repeats its first input to a shape that its second decides, which may be the batch's.
    repeats: ClassVar[bool] = False

    @property
    def compares(self) -> bool:
        """Whether it changes evenly for as long as neither of its two inputs passes the other."""
        return False

    def can_fold(self, dtypes: Sequence[DType]) -> bool:
        return True

    def fold(self, inputs: Arrays, budget: FoldBudget) -> Array | list[Array]:
        """It may let NumPy complain of operands that do not fit."""
        raise NotImplementedError

    def is_linear(self, changing: Sequence[bool]) -> bool:
        """Whether its results change evenly, when these inputs do as the batch grows."""
        return False

    def evaluate(self, inputs: Arrays, budget: FoldBudget) -> list[Array]:
        if any(array.dtype.kind not in "biuf" for array in present(inputs)):
            raise unsupported("constants must be booleans, or numbers of 8 bits or more")
        try:
            with np.errstate(all="ignore"):
                folded = self.fold(inputs, budget)
        except (ValueError, IndexError, TypeError, OverflowError):
            operands = ", ".join(_summary(array) for array in present(inputs)[:4])
            raise malformed(f"its constant operands do not fit it: {operands}") from None
        results = folded if isinstance(folded, list) else [np.asarray(folded)]
        if any(result.ndim > MAX_RANK for result in results):
            raise unsupported(f"tensors may have at most {MAX_RANK} dimensions")
        return results


class HostOnly(Foldable):
    """One that no step computes."""

    def lower(self, node: NodeContext) -> View:
        raise self.refusal()

    @staticmethod
    def refusal() -> GemmserveError:
        return unsupported("supported only on constants and shapes")


@dataclass(frozen=True)
class Refused(Operation):
    """Stands for what cannot run. It is harmless unless an output needs it."""

    error: GemmserveError


def present(inputs: Arrays) -> list[Array]:
    return [array for array in inputs if array is not None]


def _summary(array: Array) -> str:
    return str(array.tolist()) if array.size <= MAX_RANK else f"one of shape {list(array.shape)}"


@dataclass
class Tensors:
    """Those of a model that have been lowered so far, by name."""

    found: dict[str, View | Constant]
    stated: Mapping[str, TensorInfo]  # the inputs, as the request describes them
    # The inputs that came with a quantization, whose integers each tensor still holds.
    carried: dict[str, set[str]]
    varying: set[str]  # they depend on an input's data
    # What each shape that depends on the batch would be, if the batch had one more row.
    grown: dict[str, Array]
    shared: dict[object, Any] = field(default_factory=dict)  # see NodeContext.shared


@dataclass
class NodeContext:
    """What an operation sees of the node that it lowers."""

    builder: Builder
    tensors: Tensors
    budget: StepBudget
    allow_nan: bool  # for an expression that quantizes. `infer` sees to the step `Quantize`
    operation: Operation
    inputs: tuple[str, ...]
    label: str
    rounding: Rounding
    target: TensorInfo | None = None  # a scalar in 8 bits; the result may be quantized so
    mixes_rows: bool = False  # an operation sets this if the first axis stops being a mere batch
    makes_rows: bool = False  # or this, if it gives a constant a row for each of the batch's
    judged: set[int] = field(default_factory=set)  # the inputs that went through `if_grown`

    def name(self, index: int) -> str:
        return self.inputs[index] if index < len(self.inputs) else ""

    def has(self, index: int) -> bool:
        return bool(self.name(index))

    def varies(self, index: int) -> bool:
        return self.name(index) in self.tensors.varying

    def blamed(self, index: int) -> str:
        """What a run names, if an input holds a value that it cannot take."""
        name = self.name(index)
        return f"inputs.{name}" if name in self.tensors.stated else f"the input of {self.label}"

    def operand(self, index: int) -> View:
        view = self.view(self.inputs[index])
        if view.dtype in HELD_AS and not self.operation.any_type:
            raise unsupported(f"its operands can be {view.dtype} only as constants and shapes")
        return view

    def is_known(self, index: int) -> bool:
        """Whether an input is left out, or can be had from `constant`."""
        found = self.tensors.found.get(self.name(index))
        return not isinstance(found, View) or isinstance(found.value.buffer, Constant)

    def operands(self) -> list[View]:
        return [self.operand(index) for index in range(len(self.inputs))]

    def constant(self, index: int, role: str) -> Array | None:
        """A parameter, or None if it was left out."""
        if not self.has(index):
            return None
        found = self.tensors.found[self.inputs[index]]
        if isinstance(found, View):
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

    def number(self, index: int, role: str, default: float) -> float:
        array = self.constant(index, role)
        if array is not None and array.size != 1:
            raise malformed(f"its {role} must be one number")
        return default if array is None else float(array.item())

    def if_grown(self, index: int, role: str) -> Array | None:
        """A parameter as it would be for one more row. The operation answers for `mixes_rows`."""
        self.judged.add(index)
        return self.tensors.grown.get(self.name(index), self.constant(index, role))

    def part(self, operation: Operation, *inputs: str | Array) -> str:
        """Lowers another operation as a part of this one, and returns a name for its result."""
        names = [one if isinstance(one, str) else self.named(Constant.of(one)) for one in inputs]
        context = replace(self, operation=operation, inputs=tuple(names), target=None, judged=set())
        result = operation.lower(context)
        assert isinstance(result, View)
        self.mixes_rows = context.mixes_rows
        return self.named(result, *names)

    def named(self, tensor: View | Constant, *sources: str) -> str:
        """A name by which parts can read a tensor that was made from these others."""
        name = f"\r{len(self.tensors.found)}"  # unlike any name in a graph
        self.tensors.found[name] = tensor
        if not self.tensors.varying.isdisjoint(sources):
            self.tensors.varying.add(name)
        return name

    def shared(self, key: Hashable, make: Callable[[], Made]) -> Made:
        """What the first node that needs it makes, for all others of its kind with this key."""
        shared = self.tensors.shared.setdefault(type(self.operation), {})
        if key not in shared:
            shared[key] = make()
        made: Made = shared[key]
        return made

    def view(self, name: str) -> View:
        """A constant's is kept, since making it may read all of its values."""
        if isinstance(found := self.tensors.found[name], View):
            return found
        if found not in self.tensors.shared:
            self.tensors.shared[found] = as_view(found)
        view: View = self.tensors.shared[found]
        return view

    def follows_batch(self) -> bool:
        """Whether an input that the operation did not judge changes with the batch's size."""
        names = (name for index, name in enumerate(self.inputs) if index not in self.judged)
        return not self.tensors.grown.keys().isdisjoint(names)
