"""Rewrites the moves by which exported transformers only seem to mix their rows.

Each takes the batch off the first axis and puts it back. No byte changes.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from gemmserve.engine.graph.graph import Graph, Node, fresh_name
from gemmserve.engine.graph.operations.conversions.quantizing import Dequantize, Quantize
from gemmserve.engine.graph.operations.elementwise.arithmetic import Add, Multiply
from gemmserve.engine.graph.operations.elementwise.formulas import Formula
from gemmserve.engine.graph.operations.movement.export_idioms import EveryToken, TransposeAsMatrices
from gemmserve.engine.graph.operations.movement.gathers import PickSlices
from gemmserve.engine.graph.operations.movement.rearranging import Concat, Transpose
from gemmserve.engine.graph.operations.movement.shapes import (
    Expand,
    Flatten,
    Range,
    Reshape,
    ShapeOf,
    Squeeze,
    Unsqueeze,
)
from gemmserve.engine.graph.operations.movement.slices import Pick, Slice, Split
from gemmserve.engine.graph.passes.patterns import Finder, Found, Of, Pattern, Rewritten

_SHAPE = ShapeOf(0, 2**31)
_LARGEST_SCALE = 2.0**100  # so that no level's value overflows


def keep_apart(graph: Graph) -> None:
    finder = Finder(graph)
    _transposed_keys(finder)
    _gathered_masks(finder)
    graph.nodes = [part for node in graph.nodes for part in _unstacked(finder, node)]


def _transposed_keys(finder: Finder) -> None:
    def rule(found: Found) -> Rewritten | None:
        if "scale" in found and not 0 < finder.number(found["scale"]) < _LARGEST_SCALE:
            return None
        first, second = (finder.writers[found[name]].operation for name in ("stack", "result"))
        assert isinstance(first, Reshape) and isinstance(second, Reshape)
        return TransposeAsMatrices(first, second), [found[name] for name in ("x", "from", "to")]

    def requantized(pattern: Pattern) -> Pattern:
        """To the very levels that x has, which changes nothing."""
        return Of(Dequantize(), Of(Quantize(), pattern, "scale", "zero"), "scale", "zero")

    levels = Of(Dequantize(), "levels", "scale", "zero", name="x")
    plain = Of(Transpose((0, 2, 1)), Of(Reshape, "x", "from", name="stack"))
    quantized = Of(Transpose((0, 2, 1)), requantized(Of(Reshape, levels, "from", name="stack")))
    finder.rewrite(Of(Reshape, [plain, requantized(quantized)], "to", name="result"), rule)


def _gathered_masks(finder: Finder) -> None:
    """`mask[row, column]`, by either exporter, with indices that count along axes 0 and 3."""
    width = Of(Pick, Of(_SHAPE, "x"), "1")
    flat = Of(Add, "column", Of(Multiply, "row", width), name="i")
    picked = Of(Reshape, Of(Pick(), Of(Flatten(2), "x"), flat), "-1")
    traced = Of(Reshape, picked, Of(Concat, Of(_SHAPE, "i")))
    both = Of(_SHAPE, Of(Formula("max"), "row", "column"))
    places = (Of(Unsqueeze, Of(Expand, name, both), f"{name}'s end") for name in ("row", "column"))
    pattern: Pattern = [traced, Of(PickSlices(), "x", Of(Concat(-1), *places))]
    numbers = {"1": (1,), "-1": (-1,), "row's end": (-1,), "column's end": (-1,)}

    def rule(found: Found) -> Rewritten | None:
        if any(finder.numbers(found[name]) != numbers[name] for name in found.keys() & numbers):
            return None
        counts = _count(finder, found["row"], 0), _count(finder, found["column"], 3)
        return (EveryToken(), [found["x"], *counts]) if all(counts) else None

    finder.rewrite(pattern, rule)


def _count(finder: Finder, name: str, axis: int) -> str:
    """The n of a tensor that counts from 0 to n along this one of four axes, or else ""."""
    axes = [0, 1, 2, 3]
    while (node := finder.writers.get(name)) and isinstance(node.operation, Unsqueeze):
        added = finder.numbers(node.input(1))
        kept = [one for at, one in enumerate(axes) if not {at, at - len(axes)} & set(added)]
        if not added or len(kept) + len(added) != len(axes):
            return ""
        axes, name = kept, node.inputs[0]
    if axes != [axis] or not node or not isinstance(node.operation, Range):
        return ""
    start, count, step = node.inputs
    return count if (finder.numbers(start), finder.numbers(step)) == ((0,), (1,)) else ""


def _unstacked(finder: Finder, node: Node) -> list[Node]:
    """One of the queries, keys and values of one product is picked before they are transposed."""
    name, index = _first_axis_pick(finder, node) or ("", 0)
    stack = finder.writers.get(name)
    if not stack or not isinstance(stack.operation, Transpose):
        return [node]
    first, *rest = order = stack.operation.order or (0,)
    if not first or sorted(order) != list(range(len(order))):
        return [node]
    inputs = stack.inputs[0], finder.graph.constant(np.array(index, np.int64))
    picked = replace(node, operation=Pick(first), inputs=inputs, outputs=(fresh_name(),))
    turn = Transpose(tuple(axis - (axis > first) for axis in rest))
    return [picked, replace(node, operation=turn, inputs=picked.outputs)]


def _first_axis_pick(finder: Finder, node: Node) -> tuple[str, int] | None:
    """The x and i, if the node gives x[i]."""
    given = finder.numbers(node.input(1))
    if node.operation == Pick() and given and not finder.graph.constants[node.inputs[1]].shape:
        return node.inputs[0], given[0]
    part = finder.writers.get(node.input(0))
    if not (isinstance(node.operation, Squeeze) and given == (0,) and part):
        return None
    numbers = list(map(finder.numbers, part.inputs[1:]))
    match part.operation, numbers:
        case Split(axis=0, parts=parts), [lengths] if lengths == (1,) * parts:
            return part.inputs[0], part.outputs.index(node.inputs[0])
        case Slice(), [(start,), (end,), (0,), step] if 0 <= start == end - 1:
            return (part.inputs[0], start) if step == (1,) or not part.inputs[4] else None
    return None
