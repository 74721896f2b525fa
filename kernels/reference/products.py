"""Gemm, Conv and their output stages. `load` gives the contents of a buffer."""

import numpy as np

from gemmserve.kernels.reference.fixed_point import nearest, rescale, sat, wide
from gemmserve.kernels.reference.floats import clamp, f32, fma
from gemmserve.kernels.stage import IntegerStage
from gemmserve.kernels.steps import Gemm, Window


def taps(image, window, output_shape, padding):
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


def centred_operands(step, load):
    """Both operands less their zero points, in float64, where integer sums are exact."""
    input_zero = step.input_zero_point
    weight_zero = np.zeros(1) if step.weight_zero_point is None else step.weight_zero_point
    if not isinstance(step, Gemm):
        weight_zero = weight_zero.reshape(-1, 1, 1, 1)
    else:
        if step.transposed:
            weight_zero = weight_zero.reshape(-1, 1)
        if step.row_zero_point is not None:
            input_zero = load(step.row_zero_point).reshape(*step.input.shape[:2], 1)
    return np.float64(load(step.input)) - input_zero, np.float64(load(step.weights)) - weight_zero


def sums_of_products(step, x, weights):
    if isinstance(step, Gemm):
        weights = weights.swapaxes(1, 2) if step.transposed else weights
        return np.stack([matrix @ weights[g % len(weights)] for g, matrix in enumerate(x)])
    filters, _, _, depth = weights.shape
    by_tap = weights.reshape(step.groups, filters // step.groups, -1, depth).transpose(2, 0, 3, 1)
    total = 0
    for pixels, tap in zip(taps(x, step.window, step.output.shape, 0), by_tap, strict=True):
        total = total + pixels.reshape(-1, step.groups, depth).swapaxes(0, 1) @ tap
    return total.swapaxes(0, 1).reshape(step.output.shape)


def quantized_sum(a, b, by):
    total = fma(a, by.a_ratio, fma(b, by.b_ratio, by.offset))
    return np.clip(nearest(total), by.low, by.high)


def look_up(table, values):
    """Indexes by bit pattern."""
    return table[wide(values) % len(table)]


def integer_stage(sums, stage, load):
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


def float_factor(stage, shape, load):
    factor = f32(1) if stage.scale is None else stage.scale
    if stage.row_scale is not None:
        factor = load(stage.row_scale).reshape(*shape[:-1], 1) * factor
    return factor


def float_terms(stage, shape, load):
    """What a float stage adds after scaling, in order."""
    if stage.addend is not None:
        yield f32(stage.beta) * load(stage.addend).reshape(shape)
    if stage.bias is not None:
        yield load(stage.bias)


def float_stage(sums, stage, load):
    if stage.sum_bias is not None:
        sums = sat(wide(sums) + load(stage.sum_bias), 32)
    x = sums.astype(f32) * float_factor(stage, sums.shape, load)
    for term in float_terms(stage, sums.shape, load):
        x = x + term
    return clamp(x, stage.low, stage.high)


def product(step, load):
    sums = sums_of_products(step, *centred_operands(step, load))
    if step.input.dtype != f32:
        sums = wide(sums)
        assert np.array_equal(sums, sat(sums, 32)), "a sum of products must fit int32"
    stage = integer_stage if isinstance(step.stage, IntegerStage) else float_stage
    return stage(sums, step.stage, load)


def float_error_bound(step, load):
    """How far each result of a float32 product may lie from the reference."""
    x, weights = centred_operands(step, load)
    shape = step.output.shape
    magnitudes = sums_of_products(step, np.abs(x), np.abs(weights))
    magnitudes *= np.abs(float_factor(step.stage, shape, load))
    magnitudes += sum(np.abs(term) for term in float_terms(step.stage, shape, load))
    depth = step.operations // (2 * step.output.size)
    return (depth + 4) * 2.0**-23 * magnitudes


def winograd_error_bound(step, load, tile, gain):
    """The same for Winograd's method, whose error comes from all the input under a tile."""
    x, weights = centred_operands(step, load)
    images, height, width, _ = shape = step.output.shape
    tiles = images, -(-height // tile), -(-width // tile)
    window = Window((tile + 2, tile + 2), (tile, tile), padding=step.window.padding)
    largest = np.max(list(taps(np.abs(x), window, tiles, 0)), axis=0)
    magnitudes = largest @ np.abs(weights).sum(axis=(1, 2)).T
    magnitudes = gain * magnitudes.repeat(tile, axis=1).repeat(tile, axis=2)[:, :height, :width]
    magnitudes *= np.abs(float_factor(step.stage, shape, load))
    magnitudes += sum(np.abs(term) for term in float_terms(step.stage, shape, load))
    return (x.shape[-1] + 16) * 2.0**-23 * magnitudes
