"""The steps of transformer_steps.py, but for attention."""

from collections.abc import Iterator

import numpy as np

from gemmserve.kernels import transformer_steps as steps
from gemmserve.kernels.backend import NotFiniteError
from gemmserve.kernels.buffers import Array, Buffer
from gemmserve.kernels.reference.fixed_point import nearest
from gemmserve.kernels.reference.floats import canonical, f32, fma, short_gelu
from gemmserve.kernels.reference.operands import Load
from gemmserve.kernels.reference.tensors import PARTIAL_SUMS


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


def layer_norm(
    x: Array, epsilon: float, gain: Buffer | None, bias: Buffer | None, load: Load
) -> Array:
    count = f32(x.shape[1])
    x = x - row_dot(x, np.ones_like(x)) / count
    x = x * (f32(1) / np.sqrt(row_dot(x, x) / count + f32(epsilon)))
    if gain is not None:
        x = x * load(gain)
    if bias is not None:
        x = x + load(bias)
    return canonical(x)


def normalize(step: steps.Normalize, load: Load) -> Array:
    return layer_norm(load(step.input), step.epsilon, step.scale, step.bias, load)


def hadamard(x: Array, block: int) -> Array:
    """Multiplies each block of the last axis by Sylvester's matrix, from neighbours outward."""
    for power in range(block.bit_length() - 1):
        pairs = x.reshape(-1, 2, 2**power)
        first, second = pairs[:, 0], pairs[:, 1]
        x = np.stack([first + second, first - second], axis=1).reshape(x.shape)
    return x


def levels_and_scales(x: Array, step: steps.Rotation, load: Load) -> tuple[Array, Array]:
    x = hadamard(x * load(step.balance), step.block)
    if not np.isfinite(x).all():
        raise NotFiniteError(step.label)
    scale = np.abs(x).max(axis=1, keepdims=True) / f32(127)
    scale[scale < np.finfo(f32).smallest_normal] = 1
    return nearest(x * (f32(1) / scale)) + 128, scale


def quantize_rotated(step: steps.QuantizeRotated, load: Load) -> tuple[Array, Array]:
    x = load(step.input).astype(f32)
    if step.gelu:
        x = short_gelu(x) if step.gate is None else short_gelu(x) * load(step.gate)
    return levels_and_scales(x, step, load)


def quantize_normalized(step: steps.QuantizeNormalized, load: Load) -> tuple[Array, ...]:
    x = layer_norm(load(step.input), step.epsilon, step.gain, step.bias, load)
    return *levels_and_scales(x, step, load), x


def rotary(step: steps.Rotary, load: Load) -> Array:
    x = load(step.input)
    cos, sin = np.split(load(step.angles)[:, None], 2, axis=2)
    first, second = np.split(x[:, : step.turned], 2, axis=2)
    turned = np.concatenate([first * cos - second * sin, second * cos + first * sin], axis=2)
    return np.concatenate([canonical(turned).astype(x.dtype), x[:, step.turned :]], axis=1)


def sequences(x: Array, ends: Array) -> Iterator[Array]:
    assert ends[-1] == len(x)
    yield from np.split(x, ends[:-1])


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
