"""Gives the tuned steps the layer norms, GELUs and attention that exporters spell out.

Those steps round in their own ways, so these passes do change the last bits of results.
"""

from __future__ import annotations

import math

from gemmserve.engine.graph.graph import Graph
from gemmserve.engine.graph.operations.conversions.casts import Convert
from gemmserve.engine.graph.operations.elementwise.activations import Activate
from gemmserve.engine.graph.operations.elementwise.arithmetic import Add, Divide, Multiply, Subtract
from gemmserve.engine.graph.operations.elementwise.formulas import Formula
from gemmserve.engine.graph.operations.elementwise.masks import Select
from gemmserve.engine.graph.operations.layers.norms import AxesNorm
from gemmserve.engine.graph.operations.layers.pools import Mean
from gemmserve.engine.graph.operations.layers.products import MatMul
from gemmserve.engine.graph.operations.layers.softmax import Softmax
from gemmserve.engine.graph.operations.transformers.attention import Attend
from gemmserve.engine.graph.passes.patterns import Finder, Found, Of, Pattern, Rewritten
from gemmserve.kernels.buffers import FLOAT32
from gemmserve.kernels.steps import Curve

_POWER = Formula("power")


def recognize(graph: Graph) -> None:
    finder = Finder(graph)
    _layer_norms(finder)
    finder.rewrite(_GELU, lambda found: (Activate(Curve.GELU), [found["x"]]))
    # Other networks make these two of plain sums and products, whose bytes they keep.
    if any(isinstance(node.operation, AxesNorm) for node in graph.nodes):
        finder.rewrite(_GELU_TANH, lambda found: (Activate(Curve.GELU_TANH), [found["x"]]))
        _attention(finder)


def _half_x_times(curve: Pattern) -> Pattern:
    """x·(1 + curve)/2, in any order."""
    rising = Of(Add, curve, 1.0)
    orders = (("x", rising, 0.5), (rising, 0.5, "x"), ("x", 0.5, rising))
    return [Of(Multiply, Of(Multiply, a, b), c) for a, b, c in orders]


_SCALED_X: Pattern = [Of(Divide, "x", math.sqrt(2)), Of(Multiply, "x", math.sqrt(0.5))]
_GELU = _half_x_times(Of(Formula("erf"), _SCALED_X))
_CUBE: Pattern = [Of(_POWER, "x", 3.0), Of(Multiply, Of(Multiply, "x", "x"), "x")]
_CUBIC = Of(Multiply, Of(Add, "x", Of(Multiply, _CUBE, 0.044715)), math.sqrt(2 / math.pi))
_GELU_TANH = _half_x_times(Of(Activate(Curve.TANH), _CUBIC))


def _layer_norms(finder: Finder) -> None:
    centred = Of(Subtract, "x", Of(Mean(), "x", "axes"))
    squares: Pattern = [Of(_POWER, centred, 2.0), Of(Multiply, centred, centred)]
    deviation = Of(Formula("sqrt"), Of(Add, Of(Mean(), squares, "other axes"), "epsilon"))
    normed = Of(Divide, centred, deviation)
    scaled = Of(Multiply, normed, "gain")

    def rule(found: Found) -> Rewritten | None:
        parameters = [found.get(name, "") for name in ("gain", "bias")]
        given = [finder.graph.constants.get(name) for name in parameters if name]
        # A gain of 1 dimension cannot widen x, unless x's last axis is 1 long, which no norm's is.
        if not all(one and len(one.shape) == 1 for one in given):
            return None
        if any(finder.numbers(found[name]) != (-1,) for name in ("axes", "other axes")):
            return None
        if not 0 <= (epsilon := finder.number(found["epsilon"])) < 1:
            return None
        return AxesNorm(-1, epsilon), [found["x"], *parameters]

    for pattern in (Of(Add, scaled, "bias"), scaled, normed):
        finder.rewrite(pattern, rule)


def _attention(finder: Finder) -> None:
    def or_cast(pattern: Pattern) -> Pattern:
        return [Of(Convert(FLOAT32), pattern), pattern]

    product = Of(
        MatMul, [Of(Multiply, "q", "q's factor"), "q"], [Of(Multiply, "k", "k's factor"), "k"]
    )
    scores: Pattern = [Of(Multiply, product, "factor"), Of(Divide, product, "divisor"), product]
    softmax = Of(Softmax, or_cast([Of(Add, scores, "mask"), scores]), name="softmax")
    guarded = Of(Select, Of(Formula("is_nan"), "softmax"), 0.0, softmax, name="guarded")
    factors, data = ("q's factor", "k's factor", "factor", "divisor"), finder.graph.data_tensors()

    def rule(found: Found) -> Rewritten | None:
        inputs = [found.get(name, "") for name in ("q", "k", "v", "mask", *factors)]
        operation = finder.writers[found["softmax"]].operation
        assert isinstance(operation, Softmax)
        attend = Attend(operation, zeroes_unseeing="guarded" in found)
        return (attend, inputs) if data.isdisjoint(inputs[4:]) else None

    finder.rewrite(Of(MatMul, or_cast([guarded, softmax]), "v"), rule)
