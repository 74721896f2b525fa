"""PyTorch reads no ONNX, so this runs a QOperator ResNet through its quantized operators."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
import torch

from benchmarks.harness.contender import UnsupportedError
from gemmserve.kernels.buffers import Array

_Layer = Callable[..., Any]
_RESULT_SCALE = {"QuantizeLinear": 1, "QLinearConv": 6, "QLinearAdd": 6, "QGemm": 7}  # which input


def build(model: onnx.ModelProto, x: Array, threads: int, engine: str) -> Callable[[], Array]:
    torch.set_num_threads(threads)
    torch.backends.quantized.engine = engine
    graph = model.graph
    constants = {one.name: onnx.numpy_helper.to_array(one).copy() for one in graph.initializer}

    layers = [_layer(node, [constants.get(name) for name in node.input]) for node in graph.node]
    reads = [[name for name in node.input if name not in constants] for node in graph.node]
    writes, output = [node.output[0] for node in graph.node], graph.output[0].name
    last_reader = {name: names for names in reads for name in names}
    inputs = {graph.input[0].name: torch.from_numpy(x)}

    def run() -> Array:
        live = dict(inputs)
        for layer, names, written in zip(layers, reads, writes, strict=True):
            operands = [live.pop(n) if last_reader[n] is names else live[n] for n in names]
            live[written] = layer(*operands)
        return np.asarray(live[output])

    return run


def _layer(node: onnx.NodeProto, given: list[Any]) -> _Layer:
    """`given` has the node's constant inputs, and None for the others."""
    options = {one.name: onnx.helper.get_attribute_value(one) for one in node.attribute}
    strides, pads = options.get("strides", [1, 1]), options.get("pads", [0, 0])[:2]
    operators = torch.ops.quantized

    at = _RESULT_SCALE.get(node.op_type)
    result = (given[at].item(), given[at + 1].item()) if at and given[0] is None else ()

    match node.op_type:
        case "QuantizeLinear" if given[0] is None and given[2].dtype == np.uint8:
            return lambda x: _channels_last(torch.quantize_per_tensor(x, *result, torch.quint8))
        case "DequantizeLinear" if given[0] is None:
            return torch.dequantize  # type: ignore[no-any-return]
        case "QLinearConv":
            window = strides, pads, options.get("dilations", [1, 1]), options.get("group", 1)
            packed = operators.conv2d_prepack(*_weights(given, 8), *window)
            return lambda x: operators.conv2d.new(x, packed, *result)
        case "QGemm" if options.get("transB"):
            packed = operators.linear_prepack(*_weights(given, 6))
            return lambda x: operators.linear(x, packed, *result)
        case "QLinearAdd":
            return lambda a, b: operators.add(a, b, *result)
        case "MaxPool":
            return lambda x: torch.max_pool2d(x, options["kernel_shape"], strides, pads)
        case "ReduceMean":
            return lambda x: x.mean((2, 3), keepdim=True)
        case "Flatten" | "Reshape":
            return lambda x: x.flatten(1)
    raise UnsupportedError


def _channels_last(x: Any) -> Any:
    return x.contiguous(memory_format=torch.channels_last) if x.dim() == 4 else x


def _weights(given: list[Any], bias_index: int) -> tuple[Any, Any]:
    levels = torch.from_numpy(given[3])
    scales = torch.from_numpy(given[4]).expand(len(levels))
    zeros = torch.zeros(len(levels), dtype=torch.long)
    weights = torch._make_per_channel_quantized_tensor(levels, scales.double(), zeros, 0)
    if len(given) <= bias_index:
        return weights, None
    return weights, torch.from_numpy(given[bias_index]) * (scales * given[1].item())
