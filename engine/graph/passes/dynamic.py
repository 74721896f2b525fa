"""Moves the scaling of a dynamically quantized product into its output stage. No byte changes."""

from __future__ import annotations

from gemmserve.engine.graph.graph import Graph
from gemmserve.engine.graph.operations.conversions.casts import Convert
from gemmserve.engine.graph.operations.elementwise.arithmetic import Multiply
from gemmserve.engine.graph.operations.layers.dynamic_quantization import ScaledMatMul
from gemmserve.engine.graph.operations.layers.products import IntegerMatMul
from gemmserve.engine.graph.passes.patterns import Finder, Found, Of, Rewritten
from gemmserve.kernels.buffers import FLOAT32

_OPERANDS = ("a", "b", "a's zero point", "b's zero point")
_SCALES = ("a's scale", "b's scale")
_SCALED = Of(Multiply, Of(Convert(FLOAT32), Of(IntegerMatMul, *_OPERANDS)), Of(Multiply, *_SCALES))


def scale_products(graph: Graph) -> None:
    def rule(found: Found) -> Rewritten | None:
        if found["b's scale"] not in graph.constants:
            return None
        return ScaledMatMul(), [found[name] for name in (*_OPERANDS, *_SCALES)]

    Finder(graph).rewrite(_SCALED, rule)
