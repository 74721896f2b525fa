"""Attention as models write it. Where its shapes and its mask allow, it is the tuned step."""

from __future__ import annotations

import math
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from gemmserve.engine.compile.repeats import repeats_along
from gemmserve.engine.compile.terms import Term, equal, maximum, require, where
from gemmserve.engine.graph.operation import NodeContext, Operation
from gemmserve.engine.graph.operations.elementwise.activations import Activate
from gemmserve.engine.graph.operations.elementwise.arithmetic import Add, Divide, Multiply
from gemmserve.engine.graph.operations.layers.products import MatMul
from gemmserve.engine.graph.operations.layers.softmax import Softmax
from gemmserve.engine.graph.operations.shared.along_axes import reduce_middle
from gemmserve.engine.graph.operations.transformers.encoder import LOG2_E, even_ends
from gemmserve.engine.graph.view import View, bare
from gemmserve.kernels.backend import NOT_FINITE
from gemmserve.kernels.buffers import FLOAT32, Buffer, Constant
from gemmserve.kernels.steps import Curve
from gemmserve.kernels.tensor_steps import Reducer
from gemmserve.kernels.transformer_steps import LARGEST_HEAD, LONGEST_SEQUENCE, FloatAttention

_QUERIES, _KEYS, _VALUES, _MASK, _QUERY_FACTOR, _KEY_FACTOR, _FACTOR, _DIVISOR = range(8)
_LARGEST_MASK = 2.0**100  # the step's must be finite
_SCALES = 2.0**-40, 2.0**10  # that the step takes


class Until(IntEnum):
    """How far attention goes."""

    SCORES = 0
    CAPPED = 1
    MASKED = 2
    WEIGHTS = 3
    END = 4


@dataclass(frozen=True)
class Attend(Operation):
    """q, k transposed, v, [mask], [q's factor], [k's factor], [the scores' factor], [divisor].

    It gives `softmax(qk·factor/divisor + mask)·v`, with products as in NumPy.
    """

    softmax: Softmax = Softmax()  # noqa: RUF009
    zeroes_unseeing: bool = False  # a query whose keys are all masked gives zeros, and not NaN
    cap: float = 0.0  # if set, scores become `cap·tanh(score/cap)` before the mask is added
    until: Until = Until.END

    def lower(self, node: NodeContext) -> View:
        if self._suits_the_step(node) and _SCALES[0] <= (scale := _scale(node)) <= _SCALES[1]:
            if not node.has(_MASK):
                return self._in_one_step(node, scale, None)
            key = node.name(_MASK), node.operand(_QUERIES).shape
            if mask := node.shared(key, lambda: _key_mask(node)):
                return self._in_one_step(node, scale, mask)
        return node.view(self._in_parts(node))

    def _suits_the_step(self, node: NodeContext) -> bool:
        q, k, v = map(node.operand, (_QUERIES, _KEYS, _VALUES))
        if q.rank not in (3, 4) or self.softmax.axis not in (-1, q.rank - 1):
            return False
        *heads, length, depth = q.shape
        return (
            (k.shape, v.shape) == ((*heads, depth, length), q.shape)
            and (self.cap, self.until) == (0, Until.END)
            and depth <= LARGEST_HEAD
            and length <= LONGEST_SEQUENCE
        )

    def _in_one_step(self, node: NodeContext, scale: float, mask: Buffer | None) -> View:
        builder, shape = node.builder, node.operand(_QUERIES).shape
        batch, (length, depth), last = shape[0], shape[-2:], len(shape) - 1
        order = (0, last - 1, *range(1, last - 1), last)  # with a token's heads together
        q, k, v = (node.operand(index).floats(builder) for index in (_QUERIES, _KEYS, _VALUES))
        k = k.transposed((*range(last - 1), last, last - 1))
        parts = [one.arranged(builder, order).value for one in (q, k, v)]
        joined = builder.concat([part.buffer.reshape(batch * length, -1) for part in parts], 1)
        rows = joined.reshape(batch * length, 3, -1, depth)
        step = FloatAttention(
            input=rows,
            ends=even_ends(batch, length),
            longest=length,
            scale=scale,
            mask=mask and _in_powers_of_two(node, mask, batch),
            label=f"the attention of {node.label}",
            output=Buffer(FLOAT32, (batch * length, *rows.shape[2:])),
        )
        output = builder.emit(step).reshape(*parts[0].shape)
        if mask and self.zeroes_unseeing and _may_hide_all(mask):
            output = _zeroed(node, output, mask)
        node.mixes_rows |= not all(map(node.varies, (_QUERIES, _KEYS, _VALUES)))
        if mask:
            leads = node.operand(_MASK).rank == len(shape)
            node.mixes_rows |= not leads if node.varies(_MASK) else mask.shape[0] > 1
        return View.of(bare(output), order)

    def _in_parts(self, node: NodeContext) -> str:
        def applied(operation: Operation, x: str, index: int) -> str:
            return node.part(operation, x, node.name(index)) if node.has(index) else x

        q = applied(Multiply(), node.name(_QUERIES), _QUERY_FACTOR)
        k = applied(Multiply(), node.name(_KEYS), _KEY_FACTOR)
        x = applied(Divide(), applied(Multiply(), node.part(MatMul(), q, k), _FACTOR), _DIVISOR)
        if self.cap and self.until >= Until.CAPPED:
            cap = np.array(self.cap, FLOAT32)
            x = node.part(Activate(Curve.TANH), node.part(Divide(), x, cap))
            x = node.part(Multiply(), x, cap)
        if self.until >= Until.MASKED:
            x = applied(Add(), x, _MASK)
        if self.until >= Until.WEIGHTS:
            x = node.part(self.softmax, x)
            if self.zeroes_unseeing:
                weights = node.view(x)
                term = Term.of(weights.value.buffer)
                buffer = node.builder.compute(where(equal(term, term), term, 0), FLOAT32)
                x = node.named(weights.holding(bare(buffer)), x)
        return applied(MatMul(), x, _VALUES) if self.until == Until.END else x


def _scale(node: NodeContext) -> float:
    """Of the scores, in powers of two. NaN unless each factor is one known number."""
    scale = np.float64(LOG2_E)
    for index in filter(node.has, (_QUERY_FACTOR, _KEY_FACTOR, _FACTOR, _DIVISOR)):
        if not node.is_known(index) or node.operand(index).shape not in ((), (1,)):
            return math.nan
        with np.errstate(all="ignore"):
            number = np.float64(node.number(index, "factor", 1))
            scale = scale / number if index == _DIVISOR else scale * number
    return float(np.float32(scale)) if abs(scale) <= _SCALES[1] else math.nan


def _key_mask(node: NodeContext) -> Buffer | None:
    """[sequences or 1, keys], if the mask is the same for all heads and queries."""
    builder, mask, (*scores, _) = node.builder, node.operand(_MASK), node.operand(_QUERIES).shape
    shape = (1,) * (len(scores) + 1 - mask.rank) + mask.shape
    if len(shape) > len(scores) + 1 or shape[-1] != scores[-1]:
        return None
    if any(n not in (1, wanted) for n, wanted in zip(shape, scores, strict=False)):
        return None
    buffer = mask.floats(builder).arranged(builder).value.buffer.reshape(shape[0], -1, shape[-1])
    if isinstance(buffer, Constant):
        node.budget.spend(buffer.nbytes)
        if not (buffer.load() < _LARGEST_MASK).all():
            return None
    if not repeats_along(builder.steps, buffer, 1):
        return None
    return builder.cut(buffer, 1, range(1)).reshape(shape[0], -1)


def _in_powers_of_two(node: NodeContext, mask: Buffer, batch: int) -> Buffer:
    given, shape = Term.of(mask), (batch, mask.shape[1])
    if not isinstance(mask, Constant):
        given = require(given, given < _LARGEST_MASK, node.blamed(_MASK), NOT_FINITE)
    term = maximum(given * LOG2_E, -_LARGEST_MASK)
    terms = node.shared((mask, batch), lambda: node.builder.compute(term, FLOAT32, shape))
    return terms.reshape(-1)


def _may_hide_all(mask: Buffer) -> bool:
    return not (isinstance(mask, Constant) and np.isfinite(mask.load()).any(axis=1).all())


def _zeroed(node: NodeContext, output: Buffer, mask: Buffer) -> Buffer:
    keys = mask.reshape(*mask.shape, 1)
    largest = node.shared(mask, lambda: reduce_middle(node.builder, keys, Reducer.MAX))
    rows = Term.of(output.reshape(output.shape[0], -1))
    zeroed = node.builder.compute(where(Term.of(largest) > -math.inf, rows, 0), FLOAT32)
    return zeroed.reshape(*output.shape)
