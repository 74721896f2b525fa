"""Attention from whole queries, keys and values: their heads, their past, and masks by position."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import reduce
from operator import and_

import numpy as np

from gemmserve.engine.compile.assembly import Listing
from gemmserve.engine.compile.terms import Term, where
from gemmserve.engine.graph.operation import NodeContext, Operation
from gemmserve.engine.graph.operations.movement.rearranging import Concat, Transpose
from gemmserve.engine.graph.operations.movement.shapes import Reshape
from gemmserve.engine.graph.operations.shared.axes import broadcast
from gemmserve.engine.graph.operations.shared.expressions import compute
from gemmserve.engine.graph.operations.transformers.attention import Attend, Until
from gemmserve.engine.graph.refusals import malformed
from gemmserve.engine.graph.view import View, bare
from gemmserve.engine.tensors.dtypes import BOOL, INT64
from gemmserve.kernels.buffers import FLOAT32, INT32, Buffer, Shape

_MASK, _PAST_KEYS, _PAST_VALUES, _LENGTHS = range(3, 7)
_HEADS_FIRST = Transpose((0, 2, 1, 3))
_FARTHEST = 1 << 30


@dataclass(frozen=True)
class HeadAttention(Operation):
    """q, k, v, [mask], [past keys], [past values], [how many keys each sequence has].

    Each is [batch, heads, tokens, depth], or the first three are [batch, tokens, heads·depth].
    A mask is bool or is added, and hides the keys past its end. The results are the attended
    values, all keys, all values, and the scores as far as `shown`.
    """

    any_type = True

    results: int = 1  # as many as the node has
    query_heads: int = 0  # these two are for operands of three dimensions
    key_heads: int = 0
    scale: float | None = None  # by default 1/√depth
    cap: float = 0.0  # as in Attend
    behind: int | None = None  # how far a query sees
    ahead: int | None = None
    shown: Until = Until.SCORES

    def lower(self, node: NodeContext) -> list[View]:
        counts = self.query_heads, self.key_heads, self.key_heads
        q, *new = (_split(node, node.name(index), heads) for index, heads in enumerate(counts))
        k, v = (
            node.part(Concat(2), node.name(index), one) if node.has(index) else one
            for index, one in zip((_PAST_KEYS, _PAST_VALUES), new, strict=True)
        )
        (batch, heads, queries, depth), keys = node.view(q).shape, node.view(k).shape[2]
        if node.view(k).shape[:3] != node.view(v).shape[:3] or node.view(k).shape[0] != batch:
            raise malformed("its keys and values must have the same batch, heads and length")
        mask = self._mask(node, (batch, heads, queries, keys))
        scale = np.array(1 / math.sqrt(depth) if self.scale is None else self.scale, FLOAT32)
        turned = node.part(Transpose((0, 1, 3, 2)), _for_each_head(node, k, heads))
        operands = q, turned, _for_each_head(node, v, heads), mask, "", ""

        def attended(until: Until) -> str:
            attend = Attend(zeroes_unseeing=bool(mask), cap=self.cap, until=until)
            return node.part(attend, *operands, scale)

        y = attended(Until.END)
        if node.operand(0).rank == 3:
            y = _reshaped(node, node.part(_HEADS_FIRST, y), 0, 0, -1)
        names = [y, k, v, attended(self.shown)] if self.results > 3 else [y, k, v][: self.results]
        return list(map(node.view, names))

    def _mask(self, node: NodeContext, scores: Shape) -> str:
        """To add to the scores. Layers with the same one share it."""
        if not (node.has(_MASK) or node.has(_LENGTHS)) and self.behind is self.ahead is None:
            return ""
        past = node.operand(_PAST_KEYS).shape[2] if node.has(_PAST_KEYS) else 0
        sources = node.name(_MASK), node.name(_LENGTHS)
        for index in filter(node.has, (_MASK, _LENGTHS)):
            by_row = index == _LENGTHS or node.operand(index).rank == 4
            listed = by_row and node.operand(index).shape[:1] > (1,)
            node.mixes_rows |= not by_row if node.varies(index) else listed

        def make() -> str:
            given = _given_mask(node, scores) if node.has(_MASK) else 0.0
            limits = self._limits(node, scores, past)
            term = where(reduce(and_, limits), given, -math.inf) if limits else given
            assert isinstance(term, Term)
            mask = compute(node, term, FLOAT32, broadcast((1, 1, 1, 1), Listing(term).shape))
            return node.named(View.of(mask), *sources)

        return node.shared((*sources, scores, past, self.behind, self.ahead), make)

    def _limits(self, node: NodeContext, scores: Shape, past: int) -> list[Term]:
        """What a key's place must meet, for a query to see it."""
        batch, _, queries, keys = scores
        node.budget.spend(INT32.itemsize * (queries + keys))
        key, query = Term.of(np.arange(keys)), Term.of(np.arange(queries)[:, None] + past)
        limits = []
        if node.has(_LENGTHS):
            lengths = node.operand(_LENGTHS)
            if past or lengths.dtype not in (INT32, INT64) or lengths.shape != (batch,):
                raise malformed("its lengths must be a whole number a sequence, and have no past")
            length = Term.of(lengths.value.buffer.reshape(batch, 1, 1, 1))
            query += length - queries  # the queries are the last tokens
            limits.append(key < length)
        if self.behind is not None:
            limits.append(query - key <= max(min(self.behind, _FARTHEST), 0))
        if self.ahead is not None:
            limits.append(key - query <= max(min(self.ahead, _FARTHEST), 0))
        return limits


def _given_mask(node: NodeContext, scores: Shape) -> Term:
    builder, mask = node.builder, node.operand(_MASK)
    buffer = mask.arranged(builder).literal(builder).value.buffer
    *rows, covered = mask.shape or (0,)
    if mask.dtype not in (BOOL, FLOAT32) or not 0 < covered <= scores[3]:
        raise malformed(f"its mask must be bool or floats, for up to {scores[3]} keys")
    if broadcast((*rows, 1), scores) != scores:
        raise malformed(f"its mask does not broadcast to {list(scores)}")
    if hidden := scores[3] - covered:
        rest = builder.filled(buffer.dtype, (*rows, hidden), 0 if mask.dtype == BOOL else -math.inf)
        buffer = builder.concat([buffer, rest], len(rows))
    return where(Term.of(buffer), 0.0, -math.inf) if mask.dtype == BOOL else Term.of(buffer)


def _reshaped(node: NodeContext, name: str, *shape: int) -> str:
    return node.part(Reshape(zero_keeps=True), name, np.array(shape, INT64))


def _split(node: NodeContext, name: str, heads: int) -> str:
    """As [batch, heads, tokens, depth]."""
    view = node.view(name)
    if view.dtype != FLOAT32 or view.rank not in (3, 4) or view.rank != node.operand(0).rank:
        raise malformed("its queries, keys and values must be floats, all of 3 dimensions or of 4")
    if view.rank == 4:
        return name
    if heads < 1:
        raise malformed("with operands of 3 dimensions, it needs its numbers of heads")
    return node.part(_HEADS_FIRST, _reshaped(node, name, 0, 0, heads, -1))


def _for_each_head(node: NodeContext, name: str, heads: int) -> str:
    """Keys or values that groups of heads share, repeated."""
    view = node.view(name)
    batch, groups, tokens, depth = view.shape
    if heads % groups:
        raise malformed(f"its {heads} heads do not form {groups} groups")
    if heads == groups:
        return name
    view = view.floats(node.builder).arranged(node.builder, _HEADS_FIRST.order)
    rows = view.value.buffer.reshape(-1, 1, depth)
    spread = node.builder.broadcast(rows, (rows.shape[0], heads // groups, depth))
    return node.named(view.holding(bare(spread.reshape(batch, tokens, heads, depth))), name)


@dataclass(frozen=True)
class PaddingMask(Operation):
    """x [batch, tokens, …], and either each sequence's length or a 1 for each token that counts.

    It gives what to add to the scores, as [batch, 1, 1, tokens].
    """

    any_type = True

    hidden: float

    def lower(self, node: NodeContext) -> View:
        shape, mask = node.operand(0).shape[:2], node.operand(1).arranged(node.builder)
        fits = len(shape) == 2 and mask.shape in (shape[:1], shape)
        if not fits or mask.dtype not in (INT32, INT64):
            raise malformed("its mask must be whole numbers, as [batch] or [batch, tokens]")
        node.mixes_rows |= not node.varies(1)

        def make() -> Buffer:
            node.budget.spend(INT32.itemsize * shape[1])
            given = Term.of(mask.value.buffer.reshape(shape[0], -1))
            seen = given > (Term.of(np.arange(shape[1])) if mask.rank == 1 else 0)
            return node.builder.compute(where(seen, 0.0, self.hidden), FLOAT32, shape)

        terms = node.shared((node.name(1), shape, self), make)
        return View.of(bare(terms.reshape(shape[0], 1, 1, shape[1])))
