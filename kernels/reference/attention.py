"""Attention over one sequence at a time, whose parts are each [heads, length, D]."""

from collections.abc import Callable

import numpy as np

from gemmserve.kernels.backend import NotFiniteError
from gemmserve.kernels.buffers import FLOAT16, Array
from gemmserve.kernels.reference.floats import dot, exp2, f32, fma, polynomial
from gemmserve.kernels.reference.operands import Load
from gemmserve.kernels.reference.transformers import sequences
from gemmserve.kernels.transformer_steps import Attention, FloatAttention, IntegerAttention

LEAST_EXPONENT = -64  # of a float weight, which keeps its products from being subnormal
NO_WEIGHT = -17  # an exponent whose integer weight is 0
WEIGHT = (7675.8604, 22494.457, 32000)  # 32000·2^x from -1/2 to 1/2, within 0.2%


def in_floats(step: FloatAttention, load: Load) -> Array:
    masks = iter(sequences(load(step.mask), load(step.ends))) if step.mask else None

    def attend(queries: Array, keys: Array, values: Array) -> Array:
        bias, seen = _positions(step, queries.shape[1], load)
        scores = dot(queries, keys.swapaxes(1, 2)) * f32(step.scale) + bias
        scores = scores + next(masks) if masks else scores
        weights = np.where(seen, exp2(_exponents(scores, seen, LEAST_EXPONENT)), f32(0))
        total = dot(weights, np.ones((len(seen), 1), f32))
        return dot(weights, values) * (f32(1) / total)

    return _finite(_by_sequence(attend, step, load), step)


def in_integers(step: IntegerAttention, load: Load) -> Array:
    def attend(queries: Array, keys: Array, values: Array) -> Array:
        bias, seen = _positions(step, queries.shape[1], load)
        # What all keys have in common adds the same to each of a query's scores, and is left out.
        keys, _, key_steps = _levels_by_channel(keys)
        queries = queries * key_steps
        largest = np.abs(queries).max(axis=2, keepdims=True)
        queries = np.rint(queries * _ratio(127, largest)).astype(np.float64)
        scale = largest * f32(1 / 127) * f32(step.scale)
        scores = fma(queries @ keys.swapaxes(1, 2), scale, bias)

        exponents = _exponents(scores, seen, NO_WEIGHT)
        whole = np.rint(exponents)
        weights = np.rint(np.ldexp(polynomial(WEIGHT, exponents - whole), whole.astype(np.int32)))

        values, lowest, value_steps = _levels_by_channel(values)
        total = weights.sum(axis=2, keepdims=True, dtype=np.float64).astype(f32)
        return fma((weights @ values).astype(f32) * (f32(1) / total), value_steps, lowest)

    _finite(load(step.input), step)
    return _by_sequence(attend, step, load).astype(FLOAT16)


def _levels_by_channel(x: Array) -> tuple[Array, Array, Array]:
    """From 0 to 255 over each channel's range; its lowest value; and its step.

    The levels are float64, in which sums of their products are exact.
    """
    lowest = x.min(axis=1, keepdims=True)
    span = x.max(axis=1, keepdims=True) - lowest
    return np.rint((x - lowest) * _ratio(255, span)).astype(np.float64), lowest, span * f32(1 / 255)


def _ratio(top: int, x: Array) -> Array:
    return np.where(x > 0, f32(top) / x, f32(0))


def _positions(step: Attention, length: int, load: Load) -> tuple[Array, Array]:
    """By query and key: the bias, and whether the key takes part."""
    distance = np.arange(length) - np.arange(length)[:, None]
    bias = np.zeros((1, 1), f32) if step.bias is None else load(step.bias)
    seen = np.abs(distance) <= (length if step.reach is None else step.reach)
    return bias.take(distance + bias.shape[1] // 2, axis=1, mode="clip"), seen


def _exponents(scores: Array, seen: Array, least: int) -> Array:
    scores = np.where(seen, scores, f32(-np.inf))
    return np.asarray(np.maximum(scores - scores.max(axis=2, keepdims=True), f32(least)))


def _by_sequence(attend: Callable[..., Array], step: Attention, load: Load) -> Array:
    parts = sequences(load(step.input).astype(f32), load(step.ends))
    return np.concatenate([attend(*rows.transpose(1, 2, 0, 3)).swapaxes(0, 1) for rows in parts])


def _finite(x: Array, step: Attention) -> Array:
    if not np.isfinite(x).all():
        raise NotFiniteError(step.label)
    return x
