"""What one model may cost to prepare, so that a small file cannot ask for hours or gigabytes."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence

import numpy as np

from gemmserve.engine.errors import GemmserveError, human_size
from gemmserve.engine.settings import MIB
from gemmserve.kernels.buffers import Buffer, Constant, DType
from gemmserve.kernels.steps import Step, leaves

MAX_STEPS, MAX_OPERANDS = 4096, 16_384
_SPARE_BYTES = 256 * MIB
_GROWTH = 8  # 8-bit weights may be needed as floats, and by more than one node
_LONGEST_DERIVATION = 64
_DEEPEST_KEY = 160  # loading a derived constant takes up to three calls for each level of its key


class TooCostlyError(GemmserveError):
    """It is no one node's fault, and it ends the lowering."""

    def __init__(self, limit: str) -> None:
        super().__init__(f"a model may take at most {limit}", "too_large", "model")


class FoldBudget:
    """For the arrays that nodes compute on the host."""

    def __init__(self, nbytes: int) -> None:
        self._most = self._left = nbytes

    def claim(self, elements: int, dtype: DType) -> None:
        """Called before the array is made."""
        if (nbytes := max(elements, 0) * dtype.itemsize) > self._left:
            complaint = f"the constants to compute pass the limit of {human_size(self._most)}"
            raise GemmserveError(f"{complaint}; store them in the model", "too_large")
        self._left -= nbytes


class StepBudget:
    """For the steps of one lowering, with their weights and multipliers."""

    def __init__(self, weight_bytes: int) -> None:
        self._most_bytes = _SPARE_BYTES + _GROWTH * weight_bytes
        self._bytes = self._steps = self._operands = 0
        self._seen: set[Hashable] = set()
        self._derivations: dict[str, int] = {}

    def spend(self, nbytes: int) -> None:
        self._bytes += nbytes
        if self._bytes > self._most_bytes:
            most = human_size(self._most_bytes)
            raise TooCostlyError(f"{most} of weights and multipliers, for a file of this size")

    def add_steps(self, steps: Sequence[Step]) -> None:
        for step in steps:
            operands = list(leaves(step, Buffer))
            self._steps += 1
            self._operands += len(operands)
            self.spend(sum(array.nbytes for array in leaves(step, np.ndarray)))
            for operand in operands:
                if isinstance(operand, Constant) and _shallow(operand).key not in self._seen:
                    self._seen.add(operand.key)
                    self.spend(operand.nbytes)
        if self._steps > MAX_STEPS or self._operands > MAX_OPERANDS:
            raise TooCostlyError(f"{MAX_STEPS} steps, with {MAX_OPERANDS} operands among them")

    def add_derived(self, name: str, constant: Constant, sources: Iterable[str]) -> None:
        """It is a constant that is not kept, so each use works through all the nodes behind it."""
        count = 1 + sum(self._derivations.get(source, 0) for source in sources)
        if count > _LONGEST_DERIVATION:
            raise TooCostlyError(f"{_LONGEST_DERIVATION} nodes to derive one tensor of weights")
        _shallow(constant)
        self._derivations[name] = count


def _shallow(constant: Constant) -> Constant:
    """One node may derive a constant in many turns, each of which nests its source's key."""
    level = [constant.key]
    for _ in range(_DEEPEST_KEY):
        inner = {id(part): part for key in level if isinstance(key, tuple) for part in key}
        if not (level := list(inner.values())):
            return constant
    raise TooCostlyError("a few dozen moves and sums to derive one tensor of weights")
