"""The integer LSTM: its Q0.15 activations, its layer norm, and the `Lstm` step."""

from functools import cache

import numpy as np

from gemmserve.kernels.buffers import Array
from gemmserve.kernels.reference.fixed_point import (
    away,
    divide_toward_zero,
    double_rounding,
    mul16,
    mul32,
    rescale,
    sat,
    wide,
)
from gemmserve.kernels.reference.operands import Load
from gemmserve.kernels.stage import Rescale
from gemmserve.kernels.steps import Lstm

FORGET, CELL, OUTPUT, INPUT = range(4)
EXP_OF_MINUS_POWERS_OF_TWO = (25520, 19875, 12055, 4435, 600, 11, 0)  # from 1/4 to 16


def exp(a: Array, integer_bits: int) -> Array:
    """e^a for a up to 0."""
    quarter = 1 << 13 - integer_bits
    low = (a & quarter - 1) - quarter
    quarters = (low - a) // quarter
    t = (low << integer_bits) + 4096
    t2 = mul16(t, t)
    p = away(mul16(away(mul16(t2, t2), 2) + mul16(t2, t), 10923) + t2, 1)
    y = sat(28918 + mul16(28918, t + p), 16)
    for bit, factor in enumerate(EXP_OF_MINUS_POWERS_OF_TWO):
        y = np.where(quarters >> bit & 1, mul16(y, factor), y)
    return np.where(a == 0, 32767, np.where(quarters >= 128, 0, y))


def reciprocal(y: Array) -> Array:
    """2 / (1 + y) in Q2.13."""
    half = (y + 32768) >> 1
    r = 23130 + mul16(half, -15420)
    for _ in range(3):
        r = r + 4 * mul16(r, 8192 - mul16(half, r))
    return r


@cache
def sigmoid_table() -> Array:
    """For every int16 from -32768 upward."""
    z = np.arange(-32768, 32768)
    p = sat(2 * reciprocal(exp(-np.abs(z), 3)), 16)
    return np.select([z > 0, z < 0], [p, 32767 - p], 16384)


@cache
def tanh_table(integer_bits: int) -> Array:
    z = np.arange(-32768, 32768)
    return np.sign(z) * sat(4 * (reciprocal(exp(-np.abs(z), integer_bits + 1)) - 8192), 16)


def sigmoid(z: Array) -> Array:
    return sigmoid_table().take(z + 32768)


def tanh(z: Array, integer_bits: int) -> Array:
    return tanh_table(integer_bits).take(z + 32768)


def inverse_square_root(v: int) -> tuple[int, int]:
    """A multiplier and an exponent."""
    if v <= 1:
        return 2**31 - 1, 0
    exponent = -11
    while v >= 2**29:
        v, exponent = v // 4, exponent - 1
    while v < 2**27:
        v, exponent = v * 4, exponent + 1
    half, r = away(v >> 1, 1), wide(2**28)
    for _ in range(5):
        cube = sat(64 * mul32(mul32(r, r), r), 32)
        r = sat(8 * (mul32(3 * 2**27, r) - mul32(half, cube)), 32)
    return int(mul32(r, 1518500250)) << max(exponent, 0), min(exponent, 0)


def normalize(row: Array, variance_floor: int) -> Array:
    """One row less its mean, over its deviation, with 10 fractional bits."""
    mean = divide_toward_zero(1024 * row.sum(), len(row))
    variance = divide_toward_zero((row * row).sum() * (2**20 // len(row)) - mean * mean, 2**20)
    by = inverse_square_root(int(variance if variance >= 1 else variance_floor))
    return double_rounding(1024 * row - mean, *by)


def rescale_gate(x: Array, by: Rescale, gate: int) -> Array:
    return double_rounding(x, by.multiplier[gate], by.exponent[gate])


def gate_value(
    step: Lstm, load: Load, gate: int, from_input: Array, from_state: Array, cell: Array
) -> Array:
    """What one gate's activation reads."""
    z = sat(from_input[:, gate] + rescale_gate(from_state[:, gate], step.rescale, gate), 16)
    if (peephole := step.peephole) and gate != CELL:
        z = sat(z + rescale_gate(load(peephole.weights)[gate] * cell, peephole.rescale, gate), 16)
    if norm := step.layer_norm:
        u = np.stack([normalize(row, norm.variance_floor[gate]) for row in z])
        weighted = away(u * load(norm.weights)[gate] + load(norm.bias)[gate], 10)
        z = sat(rescale_gate(weighted, norm.rescale, gate), 16)
    return z


def project(step: Lstm, load: Load, hidden: Array) -> Array:
    if not (projection := step.projection):
        return hidden
    sums = (hidden - step.hidden_zero_point) @ wide(load(projection.weights)).T
    if projection.bias is not None:
        sums = sat(sums + load(projection.bias), 32)
    values = rescale(sums, projection.rescale) + step.output_zero_point
    return wide(np.clip(values, projection.low, projection.high))


def advance(
    step: Lstm, load: Load, from_input: Array, state: Array, cell: Array
) -> tuple[Array, Array]:
    """The output state and the cell state one step later."""
    from_state = (state - step.output_zero_point) @ wide(load(step.weights)).T
    shares = from_input, from_state.reshape(from_input.shape)
    forget = sigmoid(gate_value(step, load, FORGET, *shares, cell))
    candidate = tanh(gate_value(step, load, CELL, *shares, cell), 3)
    coupled = from_input.shape[1] == 3
    admit = 32767 - forget if coupled else sigmoid(gate_value(step, load, INPUT, *shares, cell))
    cell = away(forget * cell, 15) + away(admit * candidate, 30 + step.cell_exponent)
    cell = np.clip(cell, step.cell_low, step.cell_high)
    emit = sigmoid(gate_value(step, load, OUTPUT, *shares, cell))
    hidden = rescale(emit * tanh(cell, 15 + step.cell_exponent), step.hidden_rescale)
    hidden = sat(hidden + step.hidden_zero_point, 8)
    return project(step, load, hidden), cell


def lstm(step: Lstm, load: Load) -> tuple[Array, Array, Array]:
    state, cell = wide(load(step.output_state)), wide(load(step.cell_state))
    states = []
    for from_input in wide(load(step.gate_inputs)):
        state, cell = advance(step, load, from_input, state, cell)
        states.append(state)
    return np.stack(states), state, cell
