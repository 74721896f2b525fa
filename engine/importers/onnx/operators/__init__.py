"""Each ONNX operator, declared once: its inputs, its attributes, and what it means."""

from gemmserve.engine.importers.onnx.nodes import Declarations
from gemmserve.engine.importers.onnx.operators import (
    elementwise,
    layers,
    movement,
    quantized,
    transformers,
)

OPERATORS = Declarations(
    layers.OPERATORS
    | elementwise.OPERATORS
    | movement.OPERATORS
    | quantized.OPERATORS
    | transformers.OPERATORS
)
