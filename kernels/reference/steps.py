"""What each step writes. `load` gives the contents of a buffer."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gemmserve.kernels import steps, tensor_steps, transformer_steps
from gemmserve.kernels.backend import NotFiniteError
from gemmserve.kernels.buffers import Array
from gemmserve.kernels.reference import attention, floats, tensors, transformers
from gemmserve.kernels.reference.fixed_point import apply_rule, nearest, sat, wide
from gemmserve.kernels.reference.floats import f32
from gemmserve.kernels.reference.lstm import lstm
from gemmserve.kernels.reference.operands import Load
from gemmserve.kernels.reference.products import look_up, product, quantized_sum, taps


def copy(step: steps.Copy, load: Load) -> Array:
    indices = np.indices(step.output.shape, sparse=True)
    offsets = sum(index * stride for index, stride in zip(indices, step.strides, strict=True))
    return load(step.input).ravel()[step.start + offsets]


def concat(step: steps.Concat, load: Load) -> Array:
    parts = [
        load(part) if table is None else look_up(table, load(part))
        for part, table in zip(step.inputs, step.tables, strict=True)
    ]
    return np.concatenate(parts, axis=1)


def lookup(step: steps.Lookup, load: Load) -> Array:
    return look_up(step.table, load(step.input))


def to_levels(x: Array, levels: steps.Levels) -> Array:
    return wide(np.clip(x + levels.zero_point[:, None], levels.low[:, None], levels.high[:, None]))


def quantize(step: steps.Quantize, load: Load) -> Array:
    x = load(step.input)
    if step.label and np.isnan(x).any():
        raise NotFiniteError(step.label)
    x = np.where(np.isnan(x), -np.inf, x)
    return to_levels(nearest(x / step.scale[:, None], step.ties_away), step.levels)


def quantize_rows(step: steps.QuantizeRows, load: Load) -> tuple[Array, Array]:
    x = load(step.input)
    if not np.isfinite(x).all():
        raise NotFiniteError(step.label)
    scale = np.abs(x).max(axis=1, keepdims=True) / f32(127)
    scale[scale < np.finfo(f32).smallest_normal] = 1
    return nearest(x / scale), scale


def from_integers(step: steps.FromIntegers, load: Load) -> Array:
    x = wide(load(step.input)) - step.input_zero_point[:, None]
    return sat(x if step.bias is None else x + np.resize(load(step.bias), x.shape), 32)


def dequantize(step: steps.Dequantize, load: Load) -> Array:
    return from_integers(step, load).astype(f32) * step.scale[:, None]


def requantize(step: steps.Requantize, load: Load) -> Array:
    x = from_integers(step, load)
    if by := step.rescale:
        x = apply_rule(by.rule, x, by.multiplier[:, None], by.exponent[:, None])
    return to_levels(x, step.levels)


def pointwise(step: steps.Pointwise, load: Load) -> Array:
    x = load(step.input)
    if step.scale is not None:
        x = x * load(step.scale)
    for term in (step.addend, step.bias):
        if term is not None:
            x = x + load(term)
    curves: dict[steps.Curve, Callable[[Array], Array]] = {
        steps.Curve.IDENTITY: lambda x: x,
        steps.Curve.SIGMOID: floats.sigmoid,
        steps.Curve.TANH: floats.tanh,
        steps.Curve.HARD_SWISH: floats.hard_swish,
        steps.Curve.GELU: floats.gelu,
        steps.Curve.GELU_TANH: floats.gelu_tanh,
        steps.Curve.LEAKY_RELU: lambda x: floats.leaky_relu(x, step.slope),
    }
    x = curves[step.curve](floats.clamp(x, step.low, step.high))
    return floats.canonical(x if step.gate is None else x * load(step.gate))


def add(step: steps.Add, load: Load) -> Array:
    return quantized_sum(load(step.a), load(step.b), step.sum)


def reduce(step: steps.Reduce, load: Load) -> Array:
    return wide(wide(load(step.input)).sum(axis=1) * step.multiplier)


def top_k(step: steps.TopK, load: Load) -> tuple[Array, Array]:
    x = load(step.input)
    indices = np.argsort(-np.float64(x), axis=1, kind="stable")[:, : step.output.shape[1]]
    return np.take_along_axis(x, indices, axis=1), indices


def softmax(step: steps.Softmax, load: Load) -> Array:
    return floats.softmax(load(step.input))


def max_pool(step: steps.MaxPool, load: Load) -> Array:
    x = load(step.input)
    best = least = np.array(-np.inf if x.dtype == f32 else np.iinfo(x.dtype).min, x.dtype)
    for pixels in taps(x, step.window, step.output.shape, least):
        best = np.where(pixels > best, pixels, best)
    return best


def average_pool(step: steps.AveragePool, load: Load) -> Array:
    x, factor = load(step.input), step.factor[:, :, None]
    if x.dtype == f32:
        total = sum(taps(x, step.window, step.output.shape, f32(0)), np.zeros((), f32))
        return floats.canonical(total * factor)
    total = wide(sum(taps(wide(x) - step.input_zero_point, step.window, step.output.shape, 0)))
    limits = np.iinfo(x.dtype)
    values = nearest(total.astype(f32) * factor) + step.output_zero_point
    return wide(np.clip(values, limits.min, limits.max))


MEANINGS: dict[type[steps.Step], Callable[[Any, Load], Array | tuple[Array, ...]]] = {
    steps.Gemm: product,
    steps.Conv: product,
    steps.Copy: copy,
    steps.Concat: concat,
    steps.Lookup: lookup,
    steps.Quantize: quantize,
    steps.QuantizeRows: quantize_rows,
    steps.Dequantize: dequantize,
    steps.Requantize: requantize,
    steps.Pointwise: pointwise,
    steps.Add: add,
    steps.Reduce: reduce,
    steps.TopK: top_k,
    steps.Softmax: softmax,
    steps.MaxPool: max_pool,
    steps.AveragePool: average_pool,
    steps.Lstm: lstm,
    tensor_steps.Elementwise: tensors.elementwise,
    tensor_steps.ReduceAxis: tensors.reduce_axis,
    tensor_steps.CumulativeSum: tensors.cumulative_sum,
    tensor_steps.Gather: tensors.gather,
    tensor_steps.Resample: tensors.resample,
    transformer_steps.Normalize: transformers.normalize,
    transformer_steps.QuantizeRotated: transformers.quantize_rotated,
    transformer_steps.QuantizeNormalized: transformers.quantize_normalized,
    transformer_steps.Rotary: transformers.rotary,
    transformer_steps.FloatAttention: attention.in_floats,
    transformer_steps.IntegerAttention: attention.in_integers,
    transformer_steps.PoolSequences: transformers.pool_sequences,
}
