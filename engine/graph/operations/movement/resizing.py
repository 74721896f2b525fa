"""Resizing, one axis at a time from the last. docs/arithmetic.md gives the places and weights."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeVar

import numpy as np

from gemmserve.engine.compile import functions
from gemmserve.engine.compile.builder import check_size
from gemmserve.engine.compile.terms import Term, clamp, to_float, to_int, where
from gemmserve.engine.errors import GemmserveError
from gemmserve.engine.graph.operation import NodeContext, Operation
from gemmserve.engine.graph.operations.movement.padding import held_number
from gemmserve.engine.graph.operations.shared.along_axes import Lines, take
from gemmserve.engine.graph.operations.shared.axes import axes_of, whole_numbers, with_one_scale
from gemmserve.engine.graph.operations.shared.expressions import computed_like, term_of
from gemmserve.engine.graph.refusals import malformed, unsupported
from gemmserve.engine.graph.view import View, bare
from gemmserve.kernels.buffers import FLOAT32, INT8, INT32, UINT8, Array, Shape
from gemmserve.kernels.stage import type_range
from gemmserve.kernels.tensor_steps import Resample

Coordinates = Literal[
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "tf_half_pixel_for_nn",
    "align_corners",
    "asymmetric",
    "tf_crop_and_resize",
]
# The last goes down when enlarging, and up when shrinking.
Nearest = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil", "by_scale"]

Distance = TypeVar("Distance", Array, Term)

f32 = np.float32

_UNCHANGED = f32(1), f32(0), f32(1)  # a scale, and a region's start and end
_BYTES_PER_TAP = 48  # while its weight is derived


class _Axis(NamedTuple):
    length: int
    resized: int
    scale: np.float32


@dataclass(frozen=True)
class Resize(Operation):
    """x, [region], [scales], [sizes]. Of the last two it needs one; an empty one is left out."""

    any_type = True

    mode: Literal["nearest", "linear", "cubic"] = "nearest"
    coordinates: Coordinates = "half_pixel"
    nearest: Nearest = "round_prefer_floor"
    axes: tuple[int, ...] = ()  # those that its parameters are about, by default all
    aspect: Literal["stretch", "not_larger", "not_smaller"] = "stretch"  # how sizes are met
    cubic_a: float = -0.75
    antialias: bool = False  # shrinking widens the filter
    exclude_outside: bool = False  # taps beyond the edge are dropped, and do not repeat it
    outside: float = 0.0  # the result where a region leaves the input

    @np.errstate(all="ignore")
    def lower(self, node: NodeContext) -> View:
        given, scales = node.operand(0), node.constant(2, "scales")
        axes = self._axes(given.shape, scales, node.constant(3, "sizes"))
        if min((axis.resized for axis in axes.values()), default=1) < 1:
            raise unsupported(f"its result would be empty, from a shape of {list(given.shape)}")
        check_size([axes[i].resized if i in axes else n for i, n in enumerate(given.shape)])
        node.mixes_rows |= not self._keeps_rows(node, given.shape, scales, axes)
        source, regions, masks = self._readable(node, given), self._regions(node, list(axes)), []
        for index, axis in sorted(axes.items(), reverse=True):
            if axis.resized == axis.length and (axis.scale, *regions[index]) == _UNCHANGED:
                continue
            node.budget.spend(axis.resized * _BYTES_PER_TAP)
            centres = self._centres(axis, *regions[index])
            if self.coordinates == "tf_crop_and_resize":
                strays = (centres < 0) | (centres > axis.length - 1)
                masks.append(strays.reshape([-1 if i == index else 1 for i in source.order]))
            centres = centres.clip(-1, axis.length)
            if self.mode == "nearest":
                source = take(node, source, index, self._nearest(centres, axis))
            else:
                source = self._resampled(node, source, index, centres, axis)
        for mask in filter(np.any, masks):
            source = source.literal(node.builder)
            filled = where(Term.of(mask), held_number(self.outside, source), term_of(source))
            source = computed_like(node, filled, source)
        if source.dtype == given.dtype:
            return source
        levels = clamp(to_int(functions.rint(term_of(source))), *type_range(given.dtype))
        return computed_like(node, levels, source, given.dtype)

    def _readable(self, node: NodeContext, source: View) -> View:
        if self.mode == "nearest":
            return with_one_scale(node, source)
        if source.dtype in (UINT8, INT8):
            return computed_like(node, to_float(term_of(source)), source, FLOAT32)
        return source.floats(node.builder)

    def _axes(self, shape: Shape, scales: Array | None, sizes: Array | None) -> dict[int, _Axis]:
        axes = axes_of(self.axes, len(shape)) or range(len(shape))
        lengths, wanted = [shape[axis] for axis in axes], whole_numbers(sizes)
        count = 0 if scales is None else scales.size
        if not axes or sorted([count, len(wanted)]) != [0, len(axes)]:
            raise malformed(f"it needs either {len(axes)} scales or {len(axes)} sizes")
        if not wanted:
            assert scales is not None
            ratios = scales.astype(f32).reshape(-1)
            if not ((ratios > 0) & (ratios < 2**31)).all():
                raise malformed("its scales must be positive, and below 2^31")
            wanted = tuple(int(ratio * f32(n)) for ratio, n in zip(ratios, lengths, strict=True))
        elif min(wanted) < 0:
            raise malformed("its sizes cannot be negative")
        else:
            ratios = np.divide(wanted, lengths, dtype=f32)
            if self.aspect != "stretch":
                ratios[:] = ratios.min() if self.aspect == "not_larger" else ratios.max()
                wanted = tuple(int(float(ratios[0] * f32(n)) + 0.5) for n in lengths)
        return dict(zip(axes, map(_Axis, lengths, wanted, ratios), strict=True))

    def _keeps_rows(
        self, node: NodeContext, shape: Shape, scales: Array | None, axes: dict[int, _Axis]
    ) -> bool:
        """Whether one more row would be left as it is, and change nothing else."""
        if not shape or (0 in axes and (self.aspect != "stretch" or axes[0].scale != 1)):
            return False
        rows = shape[0] + 1
        try:
            grown = self._axes((rows, *shape[1:]), scales, node.if_grown(3, "sizes"))
        except GemmserveError:
            return False
        return grown == (axes | {0: _Axis(rows, rows, f32(1))} if 0 in axes else axes)

    def _regions(self, node: NodeContext, axes: list[int]) -> dict[int, tuple[f32, f32]]:
        """Where each axis starts and ends, as shares of the input."""
        if self.coordinates != "tf_crop_and_resize":
            return dict.fromkeys(axes, (f32(0), f32(1)))
        region = node.constant(1, "region")
        if region is None or region.shape != (2 * len(axes),) or not (abs(region) < 2**31).all():
            raise malformed(f"its region needs {2 * len(axes)} finite numbers")
        return dict(zip(axes, zip(*region.astype(f32).reshape(2, -1), strict=True), strict=True))

    def _centres(self, axis: _Axis, start: f32, end: f32) -> Array:
        """Where each result lies in the input. These roundings decide a nearest one's ties."""
        i, scale, half = np.arange(axis.resized).astype(f32), axis.scale, f32(0.5)
        last, gaps = f32(axis.length - 1), f32(axis.resized - 1)
        centres: Array
        match self.coordinates:
            case "pytorch_half_pixel" | "align_corners" if not gaps:
                centres = i
            case "half_pixel" | "pytorch_half_pixel":
                centres = (i + half) / scale - half
            case "half_pixel_symmetric":
                kept = f32(axis.resized) / (scale * f32(axis.length))
                centres = f32(axis.length) * half * (1 - kept) + (i + half) / scale - half
            case "tf_half_pixel_for_nn":
                centres = (i + half) / scale
            case "align_corners":
                centres = i * last / gaps
            case "asymmetric":
                centres = i / scale
            case "tf_crop_and_resize" if gaps:
                centres = start * last + i * (end - start) * last / gaps
            case "tf_crop_and_resize":
                centres = i + half * (start + end) * last
        return centres

    def _nearest(self, centres: Array, axis: _Axis) -> Array:
        exact = centres.astype(np.float64)
        shift = {"round_prefer_floor": -0.5, "round_prefer_ceil": 0.5}.get(self.nearest, 0)
        up = self.nearest in ("round_prefer_floor", "ceil") or (
            self.nearest == "by_scale" and axis.scale < 1
        )
        indices: Array = (np.ceil if up else np.floor)(exact + shift).clip(0, axis.length - 1)
        return indices

    def _resampled(
        self, node: NodeContext, source: View, index: int, centres: Array, axis: _Axis
    ) -> View:
        squeeze = min(float(axis.scale), 1.0) if self.antialias else 1.0
        reach = math.ceil((1 if self.mode == "linear" else 2) / squeeze)
        node.budget.spend(axis.resized * 2 * reach * _BYTES_PER_TAP)
        exact = centres.astype(np.float64)[:, None]
        taps = np.floor(exact) + np.arange(1 - reach, reach + 1)
        weights = self._filter(abs(taps - exact) * squeeze)
        if self.exclude_outside:
            weights[(taps < 0) | (taps >= axis.length)] = 0
        if self.exclude_outside or self.antialias:
            totals = weights.cumsum(axis=1)[:, -1:]  # `sum` leaves its order to the CPU
            weights /= np.where(totals == 0, 1, totals)
        lines = Lines.along(node, source, [index])
        outer, _, inner = lines.value.shape
        step = Resample(
            input=lines.value.buffer,
            taps=taps.clip(0, axis.length - 1).astype(INT32),
            weights=weights.astype(FLOAT32),
            output=node.builder.allocate(FLOAT32, (outer, axis.resized, inner)),
        )
        output = node.builder.emit(step)
        return lines.result(bare(output), [axis.resized])

    def _filter(self, d: Array) -> Array:
        """The weight of a tap at each distance."""
        if self.mode == "linear":
            return np.where(d < 1, 1 - d, 0)
        near, far = cubic_near(d, self.cubic_a), cubic_far(d, self.cubic_a)
        return np.where(d <= 1, near, np.where(d < 2, far, 0))


def cubic_near(d: Distance, a: float) -> Distance:
    """The weight of a tap at a distance of up to 1."""
    return ((a + 2) * d - (a + 3)) * d * d + 1


def cubic_far(d: Distance, a: float) -> Distance:
    """The same from 1 to 2."""
    weight: Distance = (((d - 5) * d + 8) * d - 4) * a
    return weight
