"""The steps of tensor_steps.py."""

from collections.abc import Callable
from functools import reduce

import numpy as np

from gemmserve.kernels import tensor_steps as steps
from gemmserve.kernels.backend import BadValueError
from gemmserve.kernels.buffers import FLOAT32, INT32, Array
from gemmserve.kernels.reference import floats
from gemmserve.kernels.reference.fixed_point import away, mul32, nearest, sat, wide
from gemmserve.kernels.reference.floats import canonical, f32, fma
from gemmserve.kernels.reference.operands import Load
from gemmserve.kernels.tensor_steps import Op, Reducer

PARTIAL_SUMS = 32
_FAR = 2**24

_OF_FLOATS: dict[Op, Callable[[Array, Array, Array], Array]] = {
    Op.ADD: lambda a, b, c: a + b,
    Op.SUBTRACT: lambda a, b, c: a - b,
    Op.MULTIPLY: lambda a, b, c: a * b,
    Op.DIVIDE: lambda a, b, c: a / b,
    Op.FMA: fma,
    Op.SQRT: lambda a, b, c: np.sqrt(a),
    Op.MIN: lambda a, b, c: np.where((a < b) | np.isnan(a), a, b),
    Op.MAX: lambda a, b, c: np.where((a > b) | np.isnan(a), a, b),
    Op.ROUND: lambda a, b, c: np.rint(a),
    Op.LESS: lambda a, b, c: a < b,
    Op.EQUAL: lambda a, b, c: a == b,
    Op.TO_INT: lambda a, b, c: sat(np.nan_to_num(a).clip(-(2.0**31), 2.0**31), 32),
    Op.TO_LEVEL: lambda a, b, c: nearest(np.where(a > -_FAR, a, -_FAR).clip(max=_FAR)) + _bits(b),
    Op.SIGMOID: lambda a, b, c: floats.sigmoid(a),
    Op.TANH: lambda a, b, c: floats.tanh(a),
    Op.HARD_SWISH: lambda a, b, c: floats.hard_swish(a),
    Op.GELU: lambda a, b, c: floats.gelu(a),
    Op.GELU_TANH: lambda a, b, c: floats.gelu_tanh(a),
}
_OF_INTEGERS: dict[Op, Callable[[Array, Array, Array], Array]] = {
    Op.INT_ADD: lambda a, b, c: a + b,
    Op.INT_SUBTRACT: lambda a, b, c: a - b,
    Op.INT_MULTIPLY: lambda a, b, c: a * b,
    Op.INT_DIVIDE: lambda a, b, c: np.sign(a * b) * (abs(wide(a)) // np.maximum(abs(b), 1)),
    Op.INT_MIN: lambda a, b, c: np.minimum(a, b),
    Op.INT_MAX: lambda a, b, c: np.maximum(a, b),
    Op.INT_CLAMP: lambda a, b, c: np.minimum(np.maximum(a, b), c),
    Op.INT_LESS: lambda a, b, c: a < b,
    Op.INT_EQUAL: lambda a, b, c: a == b,
    Op.TO_FLOAT: lambda a, b, c: a.astype(f32),
    Op.MUL32: lambda a, b, c: mul32(a, b),
    Op.ROUND_SHIFT: lambda a, b, c: away(a, b & 31),
    Op.SHIFT_LEFT: lambda a, b, c: a << (b & 31),
    Op.SHIFT_RIGHT: lambda a, b, c: a >> (b & 31),
    Op.AND: lambda a, b, c: a & b,
    Op.OR: lambda a, b, c: a | b,
    Op.XOR: lambda a, b, c: a ^ b,
    Op.SELECT: lambda a, b, c: np.where(a != 0, b, c),
    Op.REQUIRE: lambda a, b, c: a,
}


def _bits(x: Array) -> Array:
    return x.view(INT32) if x.dtype == FLOAT32 else x.astype(INT32)


def elementwise(step: steps.Elementwise, load: Load) -> Array:
    values = {index: _bits(load(buffer)) for index, buffer in enumerate(step.inputs)}
    values |= {~index: bits for index, bits in enumerate(step.constants[:, None])}
    for op, target, *sources in step.code.tolist():
        a, b, c = (values[source] for source in sources)
        if op == Op.REQUIRE and not b.all():
            raise BadValueError(step.label, step.complaint)
        if op in _OF_FLOATS:
            result = _OF_FLOATS[op](a.view(f32), b.view(f32), c.view(f32))
        else:
            result = _OF_INTEGERS[op](wide(a), wide(b), wide(c))
        values[target] = _bits(canonical(result) if result.dtype == FLOAT32 else result)
    bits = np.broadcast_to(values[step.code[-1, 1]], step.output.shape)
    return bits.view(f32) if step.output.dtype == FLOAT32 else bits


def reduce_axis(step: steps.ReduceAxis, load: Load) -> Array:
    x = load(step.input)
    match step.reducer:
        case Reducer.SUM:
            return _in_partial_results(np.add, 0, x)
        case Reducer.PRODUCT:
            return _in_partial_results(np.multiply, 1, x)
        case Reducer.MAX:
            return _tidy(x.max(axis=1) + 0)
        case Reducer.MIN:
            return _tidy(x.min(axis=1) + 0)
        case Reducer.ARG_MAX:
            return wide(x.argmax(axis=1))
        case Reducer.ARG_MIN:
            return wide(x.argmin(axis=1))


def _in_partial_results(join: np.ufunc, identity: int, x: Array) -> Array:
    x = x if x.dtype == FLOAT32 else x.astype(INT32)
    padding = [(0, 0), (PARTIAL_SUMS, -x.shape[1] % PARTIAL_SUMS), (0, 0)]
    x = np.pad(x, padding, constant_values=identity)
    partial = reduce(join, np.split(x, x.shape[1] // PARTIAL_SUMS, axis=1))
    while partial.shape[1] > 1:
        partial = join(*np.split(partial, 2, axis=1))
    return _tidy(partial)


def _tidy(x: Array) -> Array:
    return canonical(x) if x.dtype == FLOAT32 else x


def cumulative_sum(step: steps.CumulativeSum, load: Load) -> Array:
    x = load(step.input)
    return _tidy(np.cumsum(x + 0, axis=1, dtype=x.dtype))


def gather(step: steps.Gather, load: Load) -> Array:
    table = load(step.table)
    indices = load(step.indices).clip(0, table.shape[1] - 1)
    return np.asarray(table[np.arange(len(table))[:, None], indices])


def resample(step: steps.Resample, load: Load) -> Array:
    x, total = load(step.input), np.zeros((), f32)
    for taps, weights in zip(step.taps.T, step.weights.T, strict=True):
        total = fma(x[:, taps], weights[:, None], total)
    return canonical(total)
