"""Gemm, Conv and their output stages. `load` gives the contents of a buffer."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import ArrayLike

from gemmserve.kernels.buffers import Array, Shape
from gemmserve.kernels.reference.fixed_point import nearest, rescale, sat, wide
from gemmserve.kernels.reference.floats import canonical, clamp, dot, f32, fma
from gemmserve.kernels.reference.operands import Load
from gemmserve.kernels.stage import FloatStage, IntegerStage, QuantizedSum
from gemmserve.kernels.steps import Conv, Gemm, Product, Window


def taps(image: Array, window: Window, output_shape: Shape, padding: ArrayLike) -> Iterator[Array]:
    """What each position of the window reads from an NHWC image, in row order."""
    for offset in np.ndindex(window.size):
        rows, columns = (
            np.arange(output_shape[1 + axis]) * window.strides[axis]
            + (offset[axis] * window.dilations[axis] - window.padding[axis])
            for axis in (0, 1)
        )
        rows_inside = (rows >= 0) & (rows < image.shape[1])
        columns_inside = (columns >= 0) & (columns < image.shape[2])
        pixels = image.take(rows, axis=1, mode="clip").take(columns, axis=2, mode="clip")
        yield np.where(np.outer(rows_inside, columns_inside)[:, :, None], pixels, padding)


def centred_operands(step: Product, load: Load) -> tuple[Array, Array]:
    """Both operands less their zero points, in float64, where integer sums are exact."""
    input_zero = wide(step.input_zero_point)
    weight_zero = np.zeros(1) if step.weight_zero_point is None else step.weight_zero_point
    if not isinstance(step, Gemm):
        weight_zero = weight_zero.reshape(-1, 1, 1, 1)
    else:
        if step.transposed:
            weight_zero = weight_zero.reshape(-1, 1)
        if step.row_zero_point is not None:
            input_zero = load(step.row_zero_point).reshape(*step.input.shape[:2], 1)
    x, weights = load(step.input).astype(np.float64), load(step.weights).astype(np.float64)
    return x - input_zero, weights - weight_zero


def sums_of_products(step: Product, x: Array, weights: Array) -> Array:
    multiply = dot if step.input.dtype == f32 else np.matmul
    if isinstance(step, Gemm):
        weights = weights.swapaxes(1, 2) if step.transposed else weights
        return multiply(x, weights[np.arange(len(x)) % len(weights)])
    assert isinstance(step, Conv)
    groups, (filters, _, _, depth) = step.groups, weights.shape
    pixels = taps(x, step.window, step.output.shape, 0)
    patches = np.concatenate([tap.reshape(-1, groups, depth) for tap in pixels], axis=2)
    by_group = weights.reshape(groups, filters // groups, -1).swapaxes(1, 2)
    return multiply(patches.swapaxes(0, 1), by_group).swapaxes(0, 1).reshape(step.output.shape)


def quantized_sum(a: Array, b: Array, by: QuantizedSum) -> Array:
    total = fma(a, by.a_ratio, fma(b, by.b_ratio, by.offset))
    return np.clip(nearest(total), by.low, by.high)


def look_up(table: Array, values: Array) -> Array:
    """Indexes by bit pattern."""
    return table.take(wide(values) % len(table))


def integer_stage(sums: Array, stage: IntegerStage, load: Load) -> Array:
    x = wide(sums)
    if stage.bias is not None:
        x = sat(x + load(stage.bias), 32)
    if stage.rescale is not None:
        x = rescale(x, stage.rescale)
    x = np.clip(x + stage.zero_point, stage.low, stage.high)
    if residual := stage.residual:
        addend = load(residual.addend).reshape(x.shape)
        a, b = (addend, x) if residual.addend_is_a else (x, addend)
        x = quantized_sum(a, b, residual.sum)
    return x if stage.table is None else look_up(stage.table, x)


def float_stage(sums: Array, stage: FloatStage, load: Load) -> Array:
    if stage.sum_bias is not None:
        sums = sat(wide(sums) + load(stage.sum_bias), 32)
    factor = np.ones(1, f32) if stage.scale is None else stage.scale
    if stage.row_scale is not None:
        factor = load(stage.row_scale).reshape(*sums.shape[:-1], 1) * factor
    x = sums.astype(f32) * factor
    if stage.addend is not None:
        x = x + f32(stage.beta) * load(stage.addend).reshape(x.shape)
    if stage.bias is not None:
        x = x + load(stage.bias)
    return canonical(clamp(x, stage.low, stage.high))


def product(step: Product, load: Load) -> Array:
    sums = sums_of_products(step, *centred_operands(step, load))
    if step.input.dtype != f32:
        sums = wide(sums)
        assert np.array_equal(sums, sat(sums, 32)), "a sum of products must fit int32"
    if isinstance(step.stage, IntegerStage):
        return integer_stage(sums, step.stage, load)
    return float_stage(sums, step.stage, load).astype(step.output.dtype)
