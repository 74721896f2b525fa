"""Small models that have every kind of step. Each takes `x`, and names its layers' results."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from gemmserve.engine.api.verify.seeded import Seeded
from gemmserve.engine.graph.graph import DYNAMIC, Graph, Source, TensorSpec
from gemmserve.engine.graph.operation import Operation
from gemmserve.engine.graph.operations.conversions.quantizing import Dequantize, Quantize
from gemmserve.engine.graph.operations.elementwise.activations import Activate, Clamp
from gemmserve.engine.graph.operations.elementwise.arithmetic import Add, Multiply
from gemmserve.engine.graph.operations.elementwise.formulas import Formula
from gemmserve.engine.graph.operations.layers.convolutions import Conv
from gemmserve.engine.graph.operations.layers.norms import GroupNorm
from gemmserve.engine.graph.operations.layers.pools import GlobalAveragePool, MaxPool
from gemmserve.engine.graph.operations.layers.ranking import ArgExtreme
from gemmserve.engine.graph.operations.layers.reductions import Reduce, RunningSum
from gemmserve.engine.graph.operations.layers.softmax import Softmax
from gemmserve.engine.graph.operations.movement.gathers import PickElements
from gemmserve.engine.graph.operations.movement.resizing import Resize
from gemmserve.engine.graph.operations.shared.windows import WindowSpec
from gemmserve.engine.graph.operations.transformers import encoder
from gemmserve.engine.tensors.dtypes import INT64
from gemmserve.kernels.buffers import FLOAT32, INT8, UINT8, Array
from gemmserve.kernels.steps import Curve


def models() -> Iterator[tuple[str, Graph, Array]]:
    """Each one's name, graph and input."""
    for name, make, precision in (
        ("float32 cnn", _cnn, "float32"),
        ("int8 cnn", _cnn, "int8"),
        ("float32 transformer", _transformer, "float32"),
        ("int8 transformer", _transformer, "int8"),
        ("general steps", _general, "float32"),
    ):
        make(network := _Network(precision))
        graph = network.graph
        graph.outputs[graph.nodes[-1].output] = None
        yield name, graph, network.draw.floats(3, *graph.inputs["x"].shape[1:])


class _Network:
    def __init__(self, precision: str) -> None:
        self.graph, self.draw, self.is_int8 = Graph(), Seeded(precision), precision == "int8"

    def input(self, *shape: int) -> str:
        self.graph.inputs["x"] = TensorSpec(FLOAT32, (DYNAMIC, *shape))
        return "x"

    def add(self, name: str, operation: Operation, *inputs: Source) -> str:
        """A result with no name cannot be asked for."""
        return self.graph.add(operation, *inputs, outputs=[name] if name else [])


def _cnn(network: _Network) -> None:
    draw = network.draw

    def layer(name: str, operation: Operation, *inputs: Source) -> str:
        if not network.is_int8:
            return network.add(name, operation, *inputs)
        levels = np.array(0.02, FLOAT32), np.array(128, UINT8)
        quantized = network.add(name, Quantize(), network.add("", operation, *inputs), *levels)
        return network.add("", Dequantize(), quantized, *levels)

    def conv(name: str, x: str, *shape: int, stride: int = 1, groups: int = 1) -> str:
        within = 2 / math.sqrt(math.prod(shape[1:]))
        weights: Source = draw.floats(*shape, within=within)
        if network.is_int8:
            scales = draw.floats(shape[0], within=within / 500, around=within / 127)
            weights = network.add("", Dequantize(axis=0), draw.integers(INT8, *shape), scales)
        window = WindowSpec(strides=(stride, stride), pads=(shape[2] // 2,) * 4)
        return layer(name, Conv(window, groups), x, weights)

    x = layer("image", Clamp(), network.input(3, 60, 52))
    x = layer("relu", Clamp(0), conv("stem", x, 32, 3, 7, 7, stride=2))
    x = layer("max pool", MaxPool(WindowSpec((3, 3), (2, 2))), x)
    x = layer("residual", Add(), conv("3×3", x, 32, 32, 3, 3), x)
    x = conv("depthwise", conv("1×1", x, 72, 32, 1, 1), 72, 1, 3, 3, groups=72)
    x = layer("swish", Multiply(), x, layer("sigmoid", Activate(Curve.SIGMOID), x))
    x = conv("scores", layer("average", GlobalAveragePool(), x), 50, 72, 1, 1)
    network.add("softmax", Softmax(axis=1), x)


def _transformer(network: _Network) -> None:
    draw, width, tokens = network.draw, 128, 37

    def linear(name: str, x: str, *shape: int, residual: Source = None, gelu: bool = False) -> str:
        """In int8, all but the residual stream is float16, which stays inside a model."""
        within, bias = 2 / math.sqrt(shape[1]), draw.floats(shape[0], within=0.2)
        if not network.is_int8:
            x = network.add("gelu", encoder.GatedActivation(Curve.GELU), x) if gelu else x
            weights = draw.floats(*shape, within=within)
            return network.add(name, encoder.Linear(), x, weights, bias, residual)
        scales = draw.floats(shape[0], within=within / 5000, around=within / 1400)
        operands = draw.integers(INT8, *shape), bias, residual, scales, norm_gain(shape[1])
        operation = encoder.Int8Linear(gelu=gelu, half=residual is None)
        return network.add("" if operation.half else name, operation, x, *operands)

    def norm_gain(length: int) -> Array:
        return draw.floats(length, within=0.3, around=1)

    def norm(name: str, x: str) -> str:
        return network.add(name, encoder.LayerNorm(1e-5), x, norm_gain(width))

    x = norm("first norm", network.input(tokens, width))
    attention = encoder.SelfAttention(heads=4, longest=tokens)
    mixed = linear("projections", x, 3 * width, width)
    mixed = network.add("" if network.is_int8 else "attention", attention, mixed)
    x = norm("second norm", linear("attended", mixed, width, width, residual=x))
    wide = linear("widened", x, 3 * width, width)
    norm("last norm", linear("narrowed", wide, width, 3 * width, residual=x, gelu=True))


def _general(network: _Network) -> None:
    add, x = network.add, network.input(5, 9, 11)
    x = add("resize", Resize("cubic"), x, None, np.array([1, 1, 2, 1.5], FLOAT32))
    x = add("group norm", GroupNorm(), x, *network.draw.floats(2, 5, around=1))
    y = add("power", Formula("power"), add("exp", Formula("exp"), x), add("erf", Formula("erf"), x))
    y = add("divide", Formula("divide"), y, add("sum", Reduce("sum"), y, np.array([2, 3], INT64)))
    y = add("cumulative sum", RunningSum(), y, np.array(3, INT64))
    add("gather", PickElements(axis=1), y, add("arg max", ArgExtreme(axis=1), x))
