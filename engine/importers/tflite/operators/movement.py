"""Operators that only move or pick elements, and those that give shapes."""

from __future__ import annotations

from itertools import accumulate

import numpy as np

from gemmserve.engine.graph.operations.conversions.casts import Convert
from gemmserve.engine.graph.operations.fixed_point.tables import FixedFunction
from gemmserve.engine.graph.operations.movement.blocks import DepthToSpace, SpaceToDepth
from gemmserve.engine.graph.operations.movement.gathers import PickSlices
from gemmserve.engine.graph.operations.movement.padding import Pad
from gemmserve.engine.graph.operations.movement.rearranging import Concat, Transpose
from gemmserve.engine.graph.operations.movement.shapes import (
    Expand,
    Identity,
    Reshape,
    ShapeOf,
    Squeeze,
    Tile,
    Unsqueeze,
)
from gemmserve.engine.graph.operations.movement.slices import Pick, Slice, Split
from gemmserve.engine.graph.refusals import malformed, unsupported
from gemmserve.engine.importers.tflite.nodes import ANY, MANY, Declarations, FileNode
from gemmserve.kernels.buffers import Array

OPERATORS = Declarations()
declare = OPERATORS.declare

_END = 2**31 - 1  # of any axis
_BATCH_AS_CHANNELS = Transpose((3, 1, 2, 0))


def _list(*numbers: int) -> Array:
    return np.array(numbers, np.int64)


@declare("RESHAPE", types=ANY, options="Reshape", inputs=(1, 2))
def _reshape(node: FileNode) -> None:
    if node.has(1) and len(node.tensor(1).shape) == 1:
        return node.becomes(Reshape())
    lengths = [] if node["NewShape"] == [0] else node["NewShape"]  # as old files give a scalar
    return node.becomes(Reshape(), node.input(0), _list(*lengths))


@declare("SQUEEZE", types=ANY, options="Squeeze")
def _squeeze(node: FileNode) -> None:
    node.becomes(Squeeze(), node.input(0), _list(*dict.fromkeys(node["SqueezeDims"])))


@declare("EXPAND_DIMS", types=ANY, inputs=2)
def _unsqueeze(node: FileNode) -> None:
    node.becomes(Unsqueeze(), node.input(0), _list(node.number(1, "axis")))


@declare("TRANSPOSE", types=ANY, inputs=2)
def _transpose(node: FileNode) -> None:
    node.becomes(Transpose(tuple(node.numbers(1, "order"))), node.input(0))


@declare("TILE", "BROADCAST_TO", types=ANY, inputs=2)
def _repeat(node: FileNode) -> None:
    node.becomes(Tile() if node.kind == "TILE" else Expand(), node.input(0), node.tensor(1).name)


@declare("SHAPE", types=ANY, converts=True)
def _shape(node: FileNode) -> None:
    if node.output.kind not in ("int32", "int64"):
        raise malformed("its result must be int32 or int64")
    node.becomes(Convert(node.output.dtype), node.add(ShapeOf(), node.input(0)))


@declare("FILL", types=ANY, inputs=2, data=(1,))
def _fill(node: FileNode) -> None:
    node.becomes(Expand(), node.input(1), node.tensor(0).name)


@declare("CONCATENATION", types=ANY, options="Concatenation", inputs=(1, MANY), data=range(MANY))
def _concatenate(node: FileNode) -> None:
    if node["FusedActivationFunction"]:
        raise unsupported("it has a fused activation, which LiteRT does not apply")
    parts, result = [], node.output
    for part in filter(None, node.operator.inputs):
        if not (result.is_quantized and part.quantization != result.quantization):
            parts.append(part.name)
        elif result.kind == "uint8":
            table = FixedFunction("join", part.quantization, result.quantization)
            parts.append(node.add(table, part.name))
        else:
            raise malformed(f"in {result.kind}, its inputs must be quantized as its result is")
    node.becomes(Concat(node["Axis"]), *parts)


@declare("PACK", types=ANY, options="Pack", inputs=(1, MANY), data=range(MANY))
def _pack(node: FileNode) -> None:
    axis, parts = node["Axis"], filter(None, node.operator.inputs)
    node.becomes(Concat(axis), *(node.add(Unsqueeze(), part.name, _list(axis)) for part in parts))


@declare("UNPACK", types=ANY, options="Unpack", outputs=MANY)
def _unpack(node: FileNode) -> None:
    for index in range(len(node.operator.outputs)):
        node.with_output(index).becomes(Pick(node["Axis"]), node.input(0), np.array(index))


@declare("SPLIT", types=ANY, inputs=2, outputs=MANY, data=(1,))
def _split_evenly(node: FileNode) -> None:
    node.becomes(Split(node.number(0, "axis"), len(node.operator.outputs)), node.input(1))


@declare("SPLIT_V", types=ANY, inputs=3, outputs=MANY)
def _split(node: FileNode) -> None:
    """One length may be -1, for what is left. The parts after it are found from the end."""
    lengths, axis = node.numbers(1, "lengths", most=MANY), node.number(2, "axis")
    if -1 not in lengths:
        return node.becomes(Split(axis, len(node.operator.outputs)), node.input(0), _list(*lengths))
    rest = lengths.index(-1)
    before, after = lengths[:rest], lengths[rest + 1 :]
    if len(lengths) != len(node.operator.outputs) or min(before + after, default=1) < 1:
        raise malformed("it needs a length above 0 for each of its results but one")
    cuts = [0, *accumulate(before), *(-sum(after[i:]) for i in range(len(after))), _END]
    for index in range(len(lengths)):
        bounds = map(_list, (cuts[index], cuts[index + 1], axis))
        node.with_output(index).becomes(Slice(), node.input(0), *bounds)
    return None


@declare("SLICE", types=ANY, inputs=3)
def _slice(node: FileNode) -> None:
    starts, sizes = node.numbers(1, "starts"), node.numbers(2, "sizes")
    if len(starts) != len(sizes) or not all(0 <= n <= _END for n in (*starts, *map(abs, sizes))):
        raise malformed("each of its axes needs a start and a size")
    ends = (start + size if size >= 0 else _END for start, size in zip(starts, sizes, strict=True))
    node.becomes(Slice(), node.input(0), _list(*starts), _list(*ends))


@declare("STRIDED_SLICE", types=ANY, options="StridedSlice", inputs=4)
def _strided_slice(node: FileNode) -> None:
    """Axes after an ellipsis are counted from the end."""
    starts, ends, steps = (node.numbers(index, "bounds") for index in (1, 2, 3))
    if not len(starts) == len(ends) == len(steps) or node["Offset"]:
        raise unsupported("each of its axes needs a start, an end that is no offset, and a step")
    entries = range(len(starts))
    whole, new, dropped, no_start, no_end = (
        [index for index in entries if node[f"{name}Mask"] >> index & 1]
        for name in ("Ellipsis", "NewAxis", "ShrinkAxis", "Begin", "End")
    )
    new = [index for index in new if index not in whole]
    read = [index for index in entries if index not in (*whole, *new)]
    kept = [index for index in entries if index in new or index not in (*whole, *dropped)]

    def axis_of(index: int, among: list[int]) -> int:
        return among.index(index) - len(among) * bool(whole and index > whole[0])

    spans = []
    for index in read:
        step = steps[index]
        start = starts[index] if index not in no_start else 0 if step > 0 else -1
        end = ends[index] if index not in no_end else _END if step > 0 else -_END
        if index in dropped:
            end, step = min(start, _END) + 1 or _END, 1
        spans.append((start, end, axis_of(index, read), step))
    x = node.input(0)
    x = node.add(Slice(), x, *np.array(spans, np.int64).T) if spans else x
    if gone := [axis_of(index, read) for index in read if index in dropped]:
        x = node.add(Squeeze(), x, _list(*gone))
    node.becomes(Unsqueeze(), x, _list(*(axis_of(index, kept) for index in new)))


@declare("REVERSE_V2", types=ANY, inputs=2)
def _reverse(node: FileNode) -> None:
    axes = _list(*node.numbers(1, "axes"))
    back = np.full_like(axes, -1)
    node.becomes(Slice(), node.input(0), back, back * _END, axes, back)


@declare("GATHER", types=ANY, options="Gather", inputs=2)
def _gather(node: FileNode) -> None:
    if node["BatchDims"]:
        raise unsupported("it has batch dimensions")
    node.becomes(Pick(node["Axis"]), node.input(0), node.tensor(1).name)


@declare("GATHER_ND", types=ANY, inputs=2)
def _gather_slices(node: FileNode) -> None:
    node.becomes(PickSlices(), node.input(0), node.tensor(1).name)


def _pads(node: FileNode, index: int) -> Array:
    """The file has a pair for each axis."""
    pads = node.numbers(index, "pads")
    if not all(0 <= pad <= _END for pad in pads):
        raise malformed("its pads cannot be negative")
    return _list(*pads[0::2], *pads[1::2])


def _zero(node: FileNode) -> Array:
    return np.array(node.output.quantization.zero_point if node.output.is_quantized else 0)


@declare("PAD", "PADV2", types=ANY, inputs=(2, 3), data=(0, 2))
def _pad(node: FileNode) -> None:
    node.becomes(Pad(), node.input(0), _pads(node, 1), node.input(2) or _zero(node))


@declare("MIRROR_PAD", types=ANY, options="MirrorPad", inputs=2)
def _mirror(node: FileNode) -> None:
    node.becomes(Pad("symmetric" if node["Mode"] else "reflect"), node.input(0), _pads(node, 1))


@declare("DEPTH_TO_SPACE", types=ANY, options="DepthToSpace")
@declare("SPACE_TO_DEPTH", types=ANY, options="SpaceToDepth")
def _blocks(node: FileNode) -> None:
    kind = DepthToSpace if node.kind == "DEPTH_TO_SPACE" else SpaceToDepth
    node.becomes(kind(node["BlockSize"], channels_last=True))


@declare("SPACE_TO_BATCH_ND", "BATCH_TO_SPACE_ND", types=ANY, inputs=3)
def _batch_blocks(node: FileNode) -> None:
    """Converters put these around a convolution to dilate it."""
    block, pads, plane = node.numbers(1, "block"), _pads(node, 2), _list(1, 2)
    if len(block) != 2 or block[0] != block[1]:
        raise unsupported("its block must be a square")
    x, to_batch = node.input(0), node.kind == "SPACE_TO_BATCH_ND"
    x = node.add(Pad(), x, pads, _zero(node), plane) if to_batch else x
    blocks = (SpaceToDepth if to_batch else DepthToSpace)(block[0], channels_last=True)
    x = node.add(_BATCH_AS_CHANNELS, node.add(blocks, node.add(_BATCH_AS_CHANNELS, x)))
    if to_batch:
        return node.becomes(Identity(), x)
    return node.becomes(Pad(), x, -pads, None, plane)
