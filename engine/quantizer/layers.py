"""A layer is a product of data with constant float32 weights. This makes its weights int8."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from gemmserve.engine.fidelity.difference import pairwise_sum
from gemmserve.engine.graph.graph import Graph, Node, held, lazy
from gemmserve.engine.graph.operations.elementwise.arithmetic import Add
from gemmserve.engine.graph.operations.layers.conv_transpose import ConvTranspose
from gemmserve.engine.graph.operations.layers.convolutions import Conv
from gemmserve.engine.graph.operations.layers.products import Dense, MatMul
from gemmserve.engine.graph.refusals import malformed, quoted
from gemmserve.engine.quantizer.ranges import LEAST_SCALE, TOP_LEVEL
from gemmserve.kernels.buffers import FLOAT32, INT8, INT32, Array, Constant, Shape

_LARGEST_WEIGHT = 127
_LARGEST_BIAS = 2.0**29
_DEEPEST = (2**31 - 1) // (TOP_LEVEL * 128)  # a longer sum could overflow int32


class IntegerWeights(NamedTuple):
    levels: Constant  # int8, in the shape of the floats
    scales: Array  # for each output channel
    bias: Array  # int32, in the units of the sums


@dataclass(frozen=True)
class Layer:
    node: Node
    weights: Constant
    bias: Constant | None
    outputs_axis: int  # of the weights
    channels_axis: int  # of the input, and of the result
    groups: int = 1
    phases: int = 1  # of a transposed convolution: each result meets one in so many weights

    @property
    def channels(self) -> int:
        return self.weights.shape[self.outputs_axis]

    @property
    def input_channels(self) -> int:
        axis = 0 if self.outputs_axis else self.channels_axis
        return self.weights.shape[axis] * self.groups

    def multiplications(self, results: int) -> int:
        return results * self.weights.size // (self.channels * self.phases)

    def along_channels(self, count: int) -> Shape:
        """The shape of a number for each channel, to broadcast against its input or its result."""
        return count, *[1] * (len(self.weights.shape) - 2 if self.channels_axis == 1 else 0)

    def rescaled(self, above: Array | None, below: Array | None) -> list[Constant]:
        """Its weights and bias, once its input's channels and its own are divided by these."""
        inputs = np.ones(self.input_channels, FLOAT32) if above is None else above.ravel()
        outputs = np.ones(self.channels, FLOAT32) if below is None else below.ravel()

        def weights() -> Array:
            rows = self._rows()
            rows = rows * self._under_weights(inputs) / outputs.reshape(self.groups, -1, 1)
            return self._shaped(rows)

        bias = [held(self.bias.load().ravel() / outputs)] if self.bias else []
        return [lazy(FLOAT32, self.weights.shape, weights), *bias]

    @np.errstate(all="ignore")
    def quantized(self, input_scale: np.float32, input_means: Array) -> IntegerWeights:
        """Given the mean of each channel of the input, the bias makes up for the mean error."""
        rows = self._rows().reshape(self.channels, -1).astype(np.float64)
        bias = self.bias.load().ravel().astype(np.float64) if self.bias else np.zeros(len(rows))
        largest = np.abs(rows).max(axis=1)
        if not (np.isfinite(largest).all() and np.isfinite(bias).all()):
            raise malformed(f"the weights of {quoted(self.node.output)} are not all finite")
        # Training leaves dead channels, whose bias would overflow in the units of their weights.
        least = np.maximum(np.abs(bias) / (float(input_scale) * _LARGEST_BIAS), LEAST_SCALE)
        scales = np.maximum(largest / _LARGEST_WEIGHT, least).astype(FLOAT32)
        levels = self._rounded(rows / scales[:, None])
        errors = (levels * scales[:, None] - rows).reshape(self.groups, -1, rows.shape[1])
        drift = pairwise_sum(errors * self._under_weights(input_means)).ravel() / self.phases
        units = scales.astype(np.float64) * float(input_scale)
        whole_bias = np.rint((bias - drift) / units).astype(INT32)
        return IntegerWeights(held(self._shaped(levels.astype(INT8))), scales, whole_bias)

    def _rounded(self, steps: Array) -> Array:
        """Neighbouring pixels are alike, so the errors in each window should cancel."""
        inputs = self.input_channels // self.groups
        if steps.shape[1] == inputs or self.phases > 1:
            return np.rint(steps)
        if self.channels_axis == 1:
            return _with_exact_sums(steps.reshape(self.channels, inputs, -1)).reshape(steps.shape)
        windows = steps.reshape(self.channels, -1, inputs).swapaxes(1, 2)
        return _with_exact_sums(windows).swapaxes(1, 2).reshape(steps.shape)

    def _rows(self) -> Array:
        """The weights as [groups, channels, depth]."""
        weights = np.moveaxis(self.weights.load(), self.outputs_axis, 0)
        return weights.reshape(self.groups, self.channels // self.groups, -1)

    def _shaped(self, rows: Array) -> Array:
        first, second, *window = self.weights.shape
        if not self.outputs_axis:
            return rows.reshape(self.weights.shape)
        return rows.reshape(second, first, *window).swapaxes(0, 1)

    def _under_weights(self, numbers: Array) -> Array:
        """[groups, 1, depth], from a number for each channel of the input."""
        numbers = numbers.reshape(self.groups, 1, -1)
        taps = self.weights.size // self.channels // numbers.shape[-1]
        return numbers.repeat(taps, -1) if self.channels_axis == 1 else np.tile(numbers, taps)


def _with_exact_sums(steps: Array) -> Array:
    """Rounds the other way those nearest to a tie, until each last axis has its sum to a half."""
    exact = steps.reshape(-1, steps.shape[-1])
    levels = np.rint(exact)
    missing = np.rint(pairwise_sum(exact - levels))
    while len(rows := np.flatnonzero(missing)):
        signs = np.sign(missing[rows])
        moved = levels[rows] + signs[:, None]
        costs = np.where(np.abs(moved) > _LARGEST_WEIGHT, np.inf, np.abs(moved - exact[rows]))
        levels[rows, costs.argmin(axis=1)] += signs
        missing[rows] -= signs
    return levels.reshape(steps.shape)


def find_layers(graph: Graph) -> dict[str, Layer]:
    """By the name of its result."""
    data = graph.data_tensors()
    layers = (_layer(node, graph) for node in graph.nodes if node.input(0) in data)
    return {layer.node.output: layer for layer in layers if layer}


def _layer(node: Node, graph: Graph) -> Layer | None:
    if not (constants := graph.float_constants(node.inputs[1:])):
        return None
    weights, bias = (*constants, None)[:2]
    assert weights is not None
    rank = len(weights.shape)
    match node.operation:
        case Conv(window=window, groups=groups) if rank > 2:
            layer = Layer(node, weights, bias, 0, -1 if window.channels_last else 1, groups)
        case ConvTranspose(window=window, groups=1) if rank > 2:
            axes = (0, -1) if window.channels_last else (1, 1)
            layer = Layer(node, weights, bias, *axes, phases=math.prod(window.strides))
        case Dense(alpha=1, beta=1, transpose_a=False, transpose_b=transposed) if rank == 2:
            layer = Layer(node, weights, bias, 0 if transposed else 1, -1)
        case MatMul() if rank == 2:
            layer = Layer(node, weights, None, 1, -1)
        case _:
            return None
    fits = not bias or bias.shape in ((layer.channels,), (1, layer.channels))
    return layer if fits and 0 < weights.size <= _DEEPEST * layer.channels else None


def fold_biases(graph: Graph) -> None:
    """Gives a layer that has no bias the constant that is added to each of its channels next."""
    layers, read_once = find_layers(graph), graph.read_once()
    for index, add in enumerate(graph.nodes):
        if not isinstance(add.operation, Add) or len(add.inputs) != 2:
            continue
        product, addend = sorted(add.inputs, key=lambda name: name not in layers)
        layer, constants = layers.get(product), graph.float_constants([addend])
        if not layer or layer.bias or product not in read_once or not constants:
            continue
        shape, node = layer.along_channels(layer.channels), layer.node
        if constants[0].shape in (shape, (1,) * (len(layer.weights.shape) - len(shape)) + shape):
            graph.nodes[index] = replace(
                node,
                operation=Dense() if isinstance(node.operation, MatMul) else node.operation,
                inputs=(*node.inputs[:2], graph.constant(constants[0].reshape(-1))),
                outputs=add.outputs,
            )
