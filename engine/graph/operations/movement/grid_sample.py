"""Reads images at places that are data."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import reduce
from itertools import product
from operator import mul
from typing import Literal, NamedTuple

from gemmserve.engine.compile import functions
from gemmserve.engine.compile.terms import Term, clamp, fma, number, to_int, where
from gemmserve.engine.graph.operation import NodeContext, Operation
from gemmserve.engine.graph.operations.movement.resizing import cubic_far, cubic_near
from gemmserve.engine.graph.operations.shared.along_axes import gathered
from gemmserve.engine.graph.operations.shared.expressions import compute, term_of
from gemmserve.engine.graph.refusals import malformed, unsupported
from gemmserve.engine.graph.view import View, bare
from gemmserve.kernels.buffers import FLOAT32, INT32

_CUBIC_A = -0.75
_FURTHEST = 2.0**23  # floats count pixels exactly up to twice this


class _Tap(NamedTuple):
    place: Term  # a whole number, in float32
    weight: Term


@dataclass(frozen=True)
class GridSample(Operation):
    """x [N, C, …], and a grid [N, …, axes] of places from -1 to 1, the last axis's first."""

    mode: Literal["linear", "nearest", "cubic"] = "linear"
    padding: Literal["zeros", "border", "reflection"] = "zeros"
    align_corners: bool = False  # -1 and 1 are the centres of the outer pixels, not their edges

    def lower(self, node: NodeContext) -> View:
        builder = node.builder
        source, grid = (operand.floats(builder) for operand in node.operands())
        if source.rank not in (4, 5) or max(source.shape[2:]) > _FURTHEST:
            raise unsupported(f"it needs 2 or 3 axes of pixels, each of up to {_FURTHEST:.0f}")
        batch, channels, *plane = source.shape
        if grid.rank != source.rank or (grid.shape[0], grid.shape[-1]) != (batch, len(plane)):
            raise malformed(f"a grid of {list(grid.shape)} does not fit {list(source.shape)}")
        node.mixes_rows |= not (node.varies(0) and node.varies(1))
        order = (0, *range(2, source.rank), 1)
        table = source.arranged(builder, order).value.reshape((batch, math.prod(plane), channels))
        points = grid.arranged(builder).value.buffer.reshape(batch, -1, len(plane))
        each, total = (*points.shape[:2], 1), number(0, is_float=True)
        by_axis: list[list[_Tap]] = []
        for axis, length in enumerate(reversed(plane)):
            given = term_of(bare(builder.cut(points, 2, range(axis, axis + 1))))
            centre = compute(node, self._centre(given, length), FLOAT32, each)
            by_axis.insert(0, self._taps(term_of(centre), length))
        for taps in product(*by_axis):
            offset, inside = number(0, is_float=False), number(1, is_float=False)
            for tap, length in zip(taps, plane, strict=True):
                offset = offset * length + to_int(clamp(tap.place, 0, length - 1))
                inside &= (tap.place >= 0) & (tap.place < length)
            offsets = compute(node, offset, INT32, each).buffer.reshape(batch, -1)
            pixels = gathered(node, table, offsets)
            weight = compute(node, reduce(mul, (tap.weight for tap in taps)), FLOAT32, each)
            seen = where(term_of(compute(node, inside, INT32, each)), term_of(pixels), 0)
            result = compute(node, fma(seen, term_of(weight), total), FLOAT32, pixels.shape)
            total = term_of(result)
        return View(result.reshape((*grid.shape[:-1], channels)), order, FLOAT32)

    def _centre(self, place: Term, length: int) -> Term:
        scale, shift = (length - 1, 0) if self.align_corners else (length, 1)
        centre = clamp(((place + 1) * scale - shift) * 0.5, -_FURTHEST, _FURTHEST)
        return self._padded(centre, length) if self.mode == "linear" else centre

    def _taps(self, centre: Term, length: int) -> list[_Tap]:
        if self.mode == "nearest":
            return [_Tap(self._padded(functions.rint(centre), length), centre * 0 + 1)]
        base = functions.floor(centre)
        t = centre - base
        if self.mode == "linear":
            return [_Tap(base, 1 - t), _Tap(base + 1, t)]
        near = [cubic_near(d, _CUBIC_A) for d in (t, 1 - t)]
        far = [cubic_far(d, _CUBIC_A) for d in (t + 1, 2 - t)]
        weights = enumerate((far[0], *near, far[1]), -1)
        return [_Tap(self._padded(base + i, length), weight) for i, weight in weights]

    def _padded(self, place: Term, length: int) -> Term:
        """Where a place that may lie outside reads from."""
        if self.padding == "zeros":
            return place
        low, width = (0, length - 1) if self.align_corners else (-0.5, length)
        if self.padding == "reflection" and width:
            turns = functions.rint((place - low) / (2 * width))
            place = abs(fma(turns, -2 * width, place - low)) + low
        return clamp(place, 0, length - 1)
