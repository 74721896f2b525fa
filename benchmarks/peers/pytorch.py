"""PyTorch: eager or `mkldnn` in float32, and each quantized engine in 8 bits."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from benchmarks.harness.contender import Contender, UnsupportedError
from benchmarks.harness.problems import INPUT_SCALE, Problem
from benchmarks.harness.shapes import Conv, Gemm
from gemmserve.kernels.buffers import Array

_Call = Callable[[], Any]


def build(problem: Problem, threads: int, *, engine: str | None = None) -> Contender:
    torch.set_num_threads(threads)
    shape = problem.shape
    x, w = torch.from_numpy(problem.input), torch.from_numpy(problem.weights)
    bias = None if problem.bias is None else torch.from_numpy(problem.real_bias)
    if isinstance(shape, Gemm):
        w = w.T.contiguous()
    else:
        x = x.permute(0, 3, 1, 2)  # still channels-last in memory

    if engine == "inductor":
        run = _as_compiled(problem, x, w, bias)
    elif problem.quantized:
        run = _quantized(problem, x, w, bias, engine)
    elif isinstance(shape, Gemm):
        run = _float_gemm(x, w, bias, packed=engine is not None)
    else:
        run = _float_conv(shape, x, w, bias, packed=engine is not None)

    def output() -> Array:
        result = run()
        y = np.asarray(result.int_repr() if result.is_quantized else result)
        return y if isinstance(shape, Gemm) else y.transpose(0, 2, 3, 1)

    return Contender(run, output)


def _quantized(problem: Problem, x: Any, w: Any, bias: Any, engine: str | None) -> _Call:
    shape, offsets, operators = problem.shape, problem.offsets, torch.ops.quantized
    if engine == "onednn" and offsets.weights:
        raise UnsupportedError
    torch.backends.quantized.engine = engine
    x = torch._make_per_tensor_quantized_tensor(x, INPUT_SCALE, offsets.input)
    scales = torch.from_numpy(problem.weight_scale).double()
    w = torch._make_per_channel_quantized_tensor(
        w, scales, torch.full((len(w),), offsets.weights), 0
    )
    if isinstance(shape, Gemm):
        operator, packed = operators.linear.default, operators.linear_prepack(w, bias)
    else:
        window = ([shape.stride] * 2, [shape.pad] * 2, [1, 1], shape.groups)
        operator, packed = operators.conv2d.new, operators.conv2d_prepack(w, bias, *window)
    return partial(operator, x, packed, problem.output_scale, offsets.output)


def _as_compiled(problem: Problem, x: Any, w: Any, bias: Any) -> _Call:
    """The oneDNN operators that torch.compile calls for a quantized model."""
    shape, offsets, operators = problem.shape, problem.offsets, torch.ops.onednn
    if offsets.weights:
        raise UnsupportedError
    scales, zeros = torch.from_numpy(problem.weight_scale), torch.zeros(len(w), dtype=torch.long)
    window: tuple[object, ...] = ()
    if isinstance(shape, Gemm):
        operator, packed = operators.qlinear_pointwise, operators.qlinear_prepack(w, list(x.shape))
    else:
        window = ([shape.stride] * 2, [shape.pad] * 2, [1, 1], shape.groups)
        operator = operators.qconv_pointwise
        packed = operators.qconv_prepack(w, scales, INPUT_SCALE, offsets.input, *window, x.shape)
    operands = (x, INPUT_SCALE, offsets.input, packed, scales, zeros, bias)
    result = (problem.output_scale, offsets.output, None)
    return partial(operator.default, *operands, *window, *result, "none", [], "")


def _float_gemm(x: Any, w: Any, bias: Any, packed: bool) -> _Call:
    if not packed:
        return partial(torch.nn.functional.linear, x, w, bias)
    w = torch.ops.mkldnn._reorder_linear_weight(w, len(x))
    return partial(torch.ops.mkldnn._linear_pointwise.default, x, w, bias, "none", [], "")


def _float_conv(shape: Conv, x: Any, w: Any, bias: Any, packed: bool) -> _Call:
    w = w.contiguous(memory_format=torch.channels_last)
    stride, pad = [shape.stride] * 2, [shape.pad] * 2
    if not packed:
        return partial(torch.conv2d, x, w, bias, stride, pad, [1, 1], shape.groups)
    window = (pad, stride, [1, 1], shape.groups)
    w = torch.ops.mkldnn._reorder_convolution_weight(w, *window, list(x.shape))
    operator = torch.ops.mkldnn._convolution_pointwise.default
    return partial(operator, x, w, bias, *window, "none", [], "")
