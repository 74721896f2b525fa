"""The steps of transformer_steps.py."""

from collections.abc import Iterator

import numpy as np

from gemmserve.kernels import transformer_steps as steps
from gemmserve.kernels.backend import NotFiniteError
from gemmserve.kernels.buffers import Array
from gemmserve.kernels.reference.fixed_point import nearest
from gemmserve.kernels.reference.floats import canonical, dot, exp2, f32, fma
from gemmserve.kernels.reference.operands import Load

PARTIAL_SUMS = 32
LEAST_EXPONENT = -64  # of an attention weight, which keeps its products from being subnormal


def gather(step: steps.Gather, load: Load) -> Array:
    return load(step.table).take(load(step.indices), axis=0, mode="clip")


def cumulative_sum(step: steps.CumulativeSum, load: Load) -> Array:
    return np.cumsum(load(step.input))


def row_dot(a: Array, b: Array) -> Array:
    """Term i joins partial sum i mod 32. Then the upper half of those is added to the lower."""
    padding = [(0, 0), (0, -a.shape[1] % PARTIAL_SUMS)]
    a, b = (np.pad(x, padding).reshape(len(x), -1, PARTIAL_SUMS) for x in (a, b))
    sums = np.zeros((len(a), PARTIAL_SUMS), f32)
    for index in range(a.shape[1]):
        sums = fma(a[:, index], b[:, index], sums)
    while sums.shape[1] > 1:
        lower, upper = np.split(sums, 2, axis=1)
        sums = lower + upper
    return sums


def normalize(step: steps.Normalize, load: Load) -> Array:
    x, count = load(step.input), f32(step.input.shape[1])
    x = x - row_dot(x, np.ones_like(x)) / count
    x = x * (f32(1) / np.sqrt(row_dot(x, x) / count + f32(step.epsilon)))
    if step.scale is not None:
        x = x * load(step.scale)
    if step.bias is not None:
        x = x + load(step.bias)
    return canonical(x)


def hadamard(x: Array, block: int) -> Array:
    """Multiplies each block of the last axis by Sylvester's matrix, from neighbours outward."""
    for power in range(block.bit_length() - 1):
        pairs = x.reshape(-1, 2, 2**power)
        first, second = pairs[:, 0], pairs[:, 1]
        x = np.stack([first + second, first - second], axis=1).reshape(x.shape)
    return x


def quantize_rotated(step: steps.QuantizeRotated, load: Load) -> tuple[Array, Array]:
    x = hadamard(load(step.input) * load(step.balance), step.block)
    if not np.isfinite(x).all():
        raise NotFiniteError(step.label)
    scale = np.abs(x).max(axis=1, keepdims=True) / f32(127)
    scale[scale < np.finfo(f32).smallest_normal] = 1
    return nearest(x * (f32(1) / scale)) + 128, scale


def rotary(step: steps.Rotary, load: Load) -> Array:
    x = load(step.input)
    cos, sin = np.split(load(step.angles)[:, None], 2, axis=2)
    first, second = np.split(x[:, : step.turned], 2, axis=2)
    turned = np.concatenate([first * cos - second * sin, second * cos + first * sin], axis=2)
    return np.concatenate([canonical(turned), x[:, step.turned :]], axis=1)


def sequences(x: Array, ends: Array) -> Iterator[Array]:
    assert ends[-1] == len(x)
    yield from np.split(x, ends[:-1])


def attend(step: steps.Attention, rows: Array, load: Load) -> Array:
    queries, keys, values = rows.transpose(1, 2, 0, 3)  # each [heads, length, D]
    distance = np.arange(len(rows)) - np.arange(len(rows))[:, None]
    scores = dot(queries, keys.swapaxes(1, 2)) * f32(step.scale)
    if step.bias is not None:
        bias = load(step.bias)
        scores = scores + bias.take(distance + bias.shape[1] // 2, axis=1, mode="clip")
    seen = np.abs(distance) <= (len(rows) if step.reach is None else step.reach)
    largest = np.where(seen, scores, f32(-np.inf)).max(axis=2, keepdims=True)
    weights = np.where(seen, exp2(np.maximum(scores - largest, f32(LEAST_EXPONENT))), f32(0))
    total = dot(weights, np.ones((len(rows), 1), f32))
    return np.swapaxes(dot(weights, values) * (f32(1) / total), 0, 1)


def attention(step: steps.Attention, load: Load) -> Array:
    parts = sequences(load(step.input), load(step.ends))
    result = np.concatenate([attend(step, rows, load) for rows in parts])
    if not np.isfinite(result).all():
        raise NotFiniteError(step.label)
    return result


def pool(rows: Array, pooling: steps.Pooling) -> Array:
    if pooling in (steps.Pooling.FIRST, steps.Pooling.LAST):
        return np.asarray(rows[0 if pooling == steps.Pooling.FIRST else -1])
    if pooling == steps.Pooling.MAX:
        best = np.full(rows.shape[1], -np.inf, f32)
        for row in rows:
            best = np.where(row > best, row, best)
        return best
    total, count = sum(rows, np.zeros((), f32)), f32(len(rows))
    return canonical(total / (count if pooling == steps.Pooling.MEAN else np.sqrt(count)))


def pool_sequences(step: steps.PoolSequences, load: Load) -> Array:
    ends = load(step.ends)
    skipped = np.zeros_like(ends) if step.skipped is None else load(step.skipped)
    parts = zip(sequences(load(step.input), ends), skipped, strict=True)
    return np.stack([pool(rows[skip:], step.pooling) for rows, skip in parts])
