"""OpenVINO's CPU plug-in."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
import openvino
import openvino.opset13 as op

from benchmarks.harness.contender import Contender
from benchmarks.harness.problems import INPUT_SCALE, Problem
from benchmarks.harness.shapes import Conv
from benchmarks.peers.onnx_model import onnx_model
from benchmarks.peers.runtimes import compile_openvino
from gemmserve.kernels.buffers import Array


def build(problem: Problem, threads: int) -> Contender:
    core = openvino.Core()
    model = _quantized_model(problem) if problem.quantized else core.read_model(onnx_model(problem))
    compiled = compile_openvino(model, threads)
    request = compiled.create_infer_request()
    request.get_input_tensor().data[...] = problem.input
    run = partial(request.infer, share_outputs=True)
    return Contender(run, lambda: run()[0].copy(), _kernel(compiled))


def _kernel(compiled: Any) -> str:
    layers = [node.get_rt_info() for node in compiled.get_runtime_model().get_ordered_ops()]
    return " ".join(
        layer["primitiveType"].astype(str)
        for layer in layers
        if layer["layerType"].astype(str) in ("FullyConnected", "MatMul", "Convolution")
    )


def _quantized_model(problem: Problem) -> Any:
    """Given ONNX's QDQ form, OpenVINO may compute in float32: it wants FakeQuantize."""
    shape, offsets, raw_range = problem.shape, problem.offsets, (np.float32(0), np.float32(255))
    is_image = isinstance(shape, Conv)

    def real_range(scale: float, zero_point: int) -> list[np.float32]:
        return [np.float32((level - zero_point) * scale) for level in (0, 255)]

    source = op.parameter(list(shape.input), np.uint8)
    x = op.convert(source, np.float32)
    x = op.transpose(x, [0, 3, 1, 2]) if is_image else x
    x = op.fake_quantize(x, *raw_range, *real_range(INPUT_SCALE, offsets.input), 256)
    y = _product(problem, x)
    if (bias := problem.real_bias) is not None:
        y = op.add(y, bias.reshape(1, -1, 1, 1) if is_image else bias[None])
    y = op.fake_quantize(y, *real_range(problem.output_scale, offsets.output), *raw_range, 256)
    y = op.convert(y, np.uint8)
    return openvino.Model([op.transpose(y, [0, 2, 3, 1]) if is_image else y], [source])


def _product(problem: Problem, x: Any) -> Any:
    def dequantize(weights: Array) -> Any:
        w = op.convert(op.constant(np.ascontiguousarray(weights)), np.float32)
        if zero_point := problem.offsets.weights:
            w = op.subtract(w, op.convert(op.constant(np.int8(zero_point)), np.float32))
        return op.multiply(w, problem.weight_scale.reshape(-1, *[1] * (weights.ndim - 1)))

    shape = problem.shape
    if not isinstance(shape, Conv):
        return op.matmul(x, dequantize(problem.weights.T), False, True)
    window = ([shape.stride] * 2, [shape.pad] * 2, [shape.pad] * 2, [1, 1])
    if shape.depthwise:
        return op.group_convolution(x, dequantize(problem.weights[:, None]), *window)
    return op.convolution(x, dequantize(problem.weights), *window)
