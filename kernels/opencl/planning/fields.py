"""Records and small launches that several steps share."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence
from dataclasses import asdict
from typing import NamedTuple

from gemmserve.kernels.buffers import UINT8, DType
from gemmserve.kernels.opencl.runtime.launch import Launch, Memory
from gemmserve.kernels.opencl.source.modules import steps_module
from gemmserve.kernels.opencl.source.records import (
    CHUNK,
    TYPE_CODES,
    argument_record,
    ceil_div,
    divisor,
    record,
)
from gemmserve.kernels.opencl.source.tiles import Tuning
from gemmserve.kernels.stage import QuantizedSum
from gemmserve.kernels.steps import Window

_GROUPS_TO_FILL_A_UNIT = 3
_LINE = 8  # as in operands.cl


def window_record(window: Window, plane: Sequence[int], output: Sequence[int]) -> ctypes.Structure:
    """`plane` and `output` are a height and a width."""
    pairs = {
        "size": window.size,
        "stride": window.strides,
        "dilation": window.dilations,
        "padding": window.padding,
    }
    return record(
        "Window",
        height=plane[0],
        width=plane[1],
        output_height=divisor(output[0]),
        output_width=divisor(output[1]),
        **{
            f"{name}_{axis}": pair[i] for name, pair in pairs.items() for i, axis in enumerate("yx")
        },
    )


def sum_record(by: QuantizedSum) -> ctypes.Structure:
    return record("QuantizedSum", **asdict(by))


def team_bits(tuning: Tuning, tasks: int, length: int, coalescing: int) -> int:
    """How many work-items share each task of `length` reads, as a power of two.

    A GPU wants `coalescing` of them to read neighbouring memory, and more while it has idle units.
    """
    to_fill = tuning.compute_units * tuning.group * _GROUPS_TO_FILL_A_UNIT // tasks
    wanted = max(to_fill, coalescing if tuning.is_gpu else 1)
    return max(min(wanted, length // 2, tuning.group), 1).bit_length() - 1


def one_item_each(
    tuning: Tuning, kernel: str, tasks: int, buffers: Sequence[Memory | None], /, **fields: object
) -> Launch:
    """Of a kernel that is no product, in which a work-item does one task."""
    return Launch(steps_module(tuning), kernel, tasks, buffers, argument_record(kernel, **fields))


def one_team_each(
    tuning: Tuning,
    kernel: str,
    shape: tuple[int, int],
    buffers: Sequence[Memory | None],
    /,
    is_dense: bool = True,
    **fields: object,
) -> Launch:
    """The same where a team shares each row of `shape`. The fewer the rows, the larger a team."""
    rows, length = shape
    bits = team_bits(tuning, rows, length, coalescing=32 if is_dense else 1)
    teams = record("Teams", length=length, team_bits=bits)
    launch = one_item_each(tuning, kernel, rows, buffers, teams=teams, **fields)
    return launch._replace(work=launch.work * length, items_each=1 << bits)


def sum_along(
    tuning: Tuning,
    source: Memory,
    target: Memory,
    dtype: DType,
    shape: Sequence[int],
    multiplier: int = 1,
    offset: int = 0,
) -> Launch:
    """8-bit [outer, length, inner] → int32 [outer, inner]."""
    outer, length, inner = shape
    return one_team_each(
        tuning,
        "reduce",
        (outer * inner, length),
        [source, target],
        is_dense=inner == 1,
        inner=divisor(inner),
        type=TYPE_CODES[dtype],
        multiplier=multiplier,
        offset=offset,
    )


def strided_copy(
    tuning: Tuning,
    source: Memory,
    target: Memory,
    dtype: DType,
    shape: Sequence[int],
    strides: Sequence[int],
    start: int = 0,
) -> Launch:
    return one_item_each(
        tuning,
        "copy",
        math.prod(shape),
        [source, target],
        start=start,
        type=TYPE_CODES[dtype],
        rank=len(shape),
        lengths=tuple(divisor(length) for length in reversed(shape)),
        strides=tuple(reversed(strides)),
    )


class WeightLayout(NamedTuple):
    """Weights that arrive as [matrices, columns, taps, length], and how they are packed."""

    dtype: DType
    matrices: int
    columns: int
    taps: int
    length: int
    depth_outermost: bool = False  # a matrix arrives as [length, columns], with one tap
    line: int = _LINE  # how many chunks of a column stay together

    @property
    def chunks_per_tap(self) -> int:
        return ceil_div(self.length * self.dtype.itemsize, CHUNK)

    @property
    def depth(self) -> int:
        return ceil_div(self.taps * self.chunks_per_tap, self.line) * self.line

    @property
    def nbytes(self) -> int:
        return self.matrices * self.columns * self.depth * CHUNK


def pack_weights(tuning: Tuning, source: Memory, target: Memory, layout: WeightLayout) -> Launch:
    return one_item_each(
        tuning,
        "pack_weights",
        layout.nbytes // CHUNK,
        [source, target],
        columns=divisor(layout.columns),
        depth=divisor(layout.depth),
        chunks_per_tap=divisor(layout.chunks_per_tap),
        taps=layout.taps,
        length=layout.length,
        type=TYPE_CODES[layout.dtype],
        column_stride=1 if layout.depth_outermost else layout.taps * layout.length,
        depth_stride=layout.columns if layout.depth_outermost else 1,
        line=layout.line,
    )


def sum_columns(tuning: Tuning, source: Memory, target: Memory, layout: WeightLayout) -> Launch:
    """Of 8-bit weights, as int8."""
    shape = (layout.matrices * layout.columns, layout.taps * layout.length, 1)
    if layout.depth_outermost:
        shape = (layout.matrices, layout.length, layout.columns)
    offset = -128 * shape[1] * (layout.dtype == UINT8)
    return sum_along(tuning, source, target, layout.dtype, shape, offset=offset)
