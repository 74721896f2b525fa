"""Each LiteRT operator, declared once: its inputs, its types, and what it means."""

from gemmserve.engine.importers.manual import Section
from gemmserve.engine.importers.tflite.nodes import ANY, Declarations
from gemmserve.engine.importers.tflite.operators import (
    elementwise,
    layers,
    lstm,
    movement,
    products,
)

_KINDS = {
    "Layers": products.OPERATORS | layers.OPERATORS | lstm.OPERATORS,
    "Elementwise": elementwise.OPERATORS,
    "Movement": movement.OPERATORS,
}
OPERATORS = Declarations(pair for declarations in _KINDS.values() for pair in declarations.items())
SECTIONS = {
    name: Section(kind, "Any type" if one.types == ANY else f"In {', '.join(one.types)}")
    for kind, declarations in _KINDS.items()
    for name, one in declarations.items()
}
