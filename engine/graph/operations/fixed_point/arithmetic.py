"""Sums and products of 8-bit elements in fixed point. Operands broadcast, as in NumPy."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache
from itertools import product
from typing import Any

import numpy as np

from gemmserve.engine.compile.assembly import on_host
from gemmserve.engine.compile.builder import Value
from gemmserve.engine.compile.terms import Term, where
from gemmserve.engine.graph.operation import NodeContext, Operation
from gemmserve.engine.graph.operations.fixed_point.quantization import Quantization, split
from gemmserve.engine.graph.operations.shared.axes import aligned, broadcast
from gemmserve.engine.graph.view import View
from gemmserve.engine.ops.parts.activation import bit_patterns
from gemmserve.engine.ops.parts.fixed_point import rescaled
from gemmserve.kernels.buffers import FLOAT32, INT32, Constant
from gemmserve.kernels.reference.floats import fma
from gemmserve.kernels.reference.products import quantized_sum
from gemmserve.kernels.stage import QuantizedSum, type_range
from gemmserve.kernels.steps import Add

_LONGEST_PARAMETER = 4096  # a constant this short is read now, in case it is all one value
_SHORTEST_TUNED = 1024  # elements of a sum, to repay the search for its tuned step
_LAST_TUNED = 1024  # step of a model, so that no file can ask for a minute of searching
_NUDGES = (0, 1, -1, 2, -2, 3, -3)


@dataclass(frozen=True)
class _OfTwo(Operation):
    a: Quantization
    b: Quantization
    result: Quantization

    def steps(self, a: Term, b: Term) -> Term:
        """From each operand's steps above its zero point, to the result's."""
        raise NotImplementedError

    def lower(self, node: NodeContext) -> View:
        (a, b), order = aligned(node, [self.a.operand(node, 0), self.b.operand(node, 1)])
        with np.errstate(all="ignore"):
            return View.of(self._emit(node, a, b), order)

    def _emit(self, node: NodeContext, a: Value, b: Value) -> Value:
        steps = self.steps(_centred(a), _centred(b))
        return self.result.compute(node, steps, broadcast(a.shape, b.shape))

    def _in_common(self, a: Term, b: Term, bits: int) -> tuple[Term, Term, float]:
        """Both in one unit, which has so many bits after the point. Then that unit."""
        twice = 2 * max(self.a.scale, self.b.scale)
        a, b = (
            rescaled(x << bits, *split(one.scale / twice)) for x, one in ((a, self.a), (b, self.b))
        )
        return a, b, twice / 2**bits


def _centred(operand: Value) -> Term:
    buffer = operand.buffer
    if isinstance(buffer, Constant) and buffer.size <= _LONGEST_PARAMETER:
        return Term.of(buffer.load().astype(INT32) - operand.info.zero_point)
    return Term.of(buffer) - int(operand.info.zero_point)


@dataclass(frozen=True)
class FixedAdd(_OfTwo):
    """a, b."""

    def steps(self, a: Term, b: Term) -> Term:
        a, b, unit = self._in_common(a, b, 20)
        return rescaled(a + b, *split(unit / self.result.scale))

    def _emit(self, node: NodeContext, a: Value, b: Value) -> Value:
        pays = a.info.size >= _SHORTEST_TUNED and len(node.builder.steps) < _LAST_TUNED
        if not (pays and a.shape == b.shape and (tuned := _same_in_floats(self))):
            return super()._emit(node, a, b)
        output = node.builder.allocate(self.result.dtype, a.shape)
        node.builder.emit(Add(a=a.buffer, b=b.buffer, sum=tuned, output=output))
        return Value(output, self.result.of(a.shape))


@lru_cache(4096)
def _same_in_floats(add: FixedAdd) -> QuantizedSum | None:
    """A float32 sum with the same result for all 65,536 pairs, which a convolution can take in.

    Only pairs near a tie can differ, and moving the last bits of its numbers tends to cure them.
    """
    a_ratio, b_ratio = (one.scale / add.result.scale for one in (add.a, add.b))
    if not (add.a.dtype == add.b.dtype == add.result.dtype and a_ratio + b_ratio < 256):
        return None
    levels, (low, high) = bit_patterns(add.a.dtype).astype(INT32), type_range(add.result.dtype)
    a, b = np.repeat(levels, 256), np.tile(levels, 256)
    steps = add.steps(Term.of(a) - add.a.zero_point, Term.of(b) - add.b.zero_point)
    wanted = add.result.levels(on_host(steps, INT32))

    def offset(a_ratio: Any, b_ratio: Any) -> Any:
        a_zero, b_zero = np.float64(add.a.zero_point), np.float64(add.b.zero_point)
        return add.result.zero_point - a_zero * a_ratio - b_zero * b_ratio

    reals = np.clip(a * a_ratio + b * b_ratio + offset(a_ratio, b_ratio), low, high)
    hard = np.argpartition(-abs(reals - wanted), 64)[:64]
    nudges = np.array(list(product(_NUDGES, repeat=3)), FLOAT32).T[:, :, None]
    ratios = np.array([a_ratio, b_ratio], FLOAT32)[:, None, None]
    ra, rb = ratios + nudges[:2] * np.spacing(ratios)
    centre = offset(ra, rb).astype(FLOAT32)
    k = centre + nudges[2] * np.spacing(np.maximum(abs(centre), 32))
    sums = np.clip(np.rint(fma(a[hard], ra, fma(b[hard], rb, k))), low, high)
    for index in np.flatnonzero((sums == wanted[hard]).all(axis=1))[:2]:
        tuned = QuantizedSum(ra[index].item(), rb[index].item(), k[index].item(), low, high)
        if np.array_equal(quantized_sum(a, b, tuned), wanted):
            return tuned
    return None


@dataclass(frozen=True)
class FixedSubtract(_OfTwo):
    """a, b."""

    def steps(self, a: Term, b: Term) -> Term:
        a, b, unit = self._in_common(a, b, 20)
        return rescaled(a - b, *split(unit / self.result.scale))


@dataclass(frozen=True)
class FixedSquaredDifference(_OfTwo):
    """a, b."""

    def steps(self, a: Term, b: Term) -> Term:
        a, b, unit = self._in_common(a, b, 7)
        return rescaled((a - b) * (a - b), *split(unit * unit / self.result.scale))


@dataclass(frozen=True)
class FixedMultiply(_OfTwo):
    """a, b."""

    def steps(self, a: Term, b: Term) -> Term:
        return rescaled(a * b, *split(self.a.scale * self.b.scale / self.result.scale))


@dataclass(frozen=True)
class FixedPRelu(FixedMultiply):
    """x, and the slope of what is below zero."""

    def steps(self, a: Term, b: Term) -> Term:
        above = rescaled(a, *split(self.a.scale / self.result.scale))
        return where(a < 0, super().steps(a, b), above)
