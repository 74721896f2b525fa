"""What the operators should give, written from docs/arithmetic.md with no steps or plans."""

from contextlib import contextmanager

import numpy as np
import pytest

from gemmserve import GemmserveError, Tensor
from gemmserve.kernels.reference.fixed_point import derive_rescale, nearest, rescale, sat

ROUNDINGS = ["double_f32", "double", "single", "float"]
f32 = np.float32


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def random_tensor(rng, shape, dtype=None, axis=None):
    limits = np.iinfo(dtype := dtype or pick(rng, np.uint8, np.int8))
    count = None if axis is None else shape[axis]
    zero_point = rng.integers(max(limits.min, -128), min(limits.max, 255) + 1, count)
    data = rng.integers(limits.min, limits.max + 1, shape, dtype)
    return Tensor(data, rng.uniform(0.005, 0.05, count), zero_point * pick(rng, 0, 1), axis)


def spread(tensor, values):
    """A tensor's scales or zero points, one for each element."""
    shape = [-1 if axis == tensor.axis else 1 for axis in range(len(tensor.shape))]
    return np.broadcast_to(np.reshape(values, shape), tensor.shape)


def centred(tensor):
    return tensor.data.astype(np.int64) - spread(tensor, tensor.zero_point)


def convolve(x, w, strides, dilations, pads, groups):
    """NCHW and OIHW."""
    x = np.pad(x, [(0, 0), (0, 0), pads[0::2], pads[1::2]])
    spans = [d * (k - 1) + 1 for d, k in zip(dilations, w.shape[2:], strict=True)]
    windows = np.lib.stride_tricks.sliding_window_view(x, spans, (2, 3))
    windows = windows[:, :, :: strides[0], :: strides[1], :: dilations[0], :: dilations[1]]
    parts = zip(np.split(windows, groups, 1), np.split(w, groups), strict=True)
    return np.concatenate([np.einsum("ncyxij,ocij->noyx", *part) for part in parts], axis=1)


def clamp_levels(values, dtype, scale, zero_point, bounds):
    limits = np.iinfo(dtype)
    low, high = (
        np.clip(nearest(f32(bound) / scale, ties_away=True) + zero_point, limits.min, limits.max)
        for bound in bounds
    )
    return np.clip(values + zero_point, low, high).astype(dtype)


def output_stage(sums, a_scale, b_scale, result, rounding, bounds):
    """`result` is the tensor that came back; only its description is read."""
    sums = sat(sums, 32)
    a_scale, b_scale = (np.broadcast_to(f32(scale), sums.shape) for scale in (a_scale, b_scale))
    if result.dtype == f32:
        return np.clip(sums.astype(f32) * (a_scale * b_scale), *map(f32, bounds))
    scale, zero_point = spread(result, result.scale), spread(result, result.zero_point)
    by = derive_rescale(rounding, a_scale.ravel(), b_scale.ravel(), scale.ravel())
    levels = rescale(sums.ravel(), by).reshape(sums.shape)
    return clamp_levels(levels, result.dtype, scale, zero_point, bounds)


def random_activation(rng):
    """The request's field, and its real bounds."""
    return pick(
        rng,
        (None, (-np.inf, np.inf)),
        ("relu", (0, np.inf)),
        ("relu6", (0, 6)),
        ({"min": -1.5, "max": None}, (-1.5, np.inf)),
        ({"min": -0.7, "max": 2.3}, (-0.7, 2.3)),
    )


def random_output(rng, shape):
    dtype = pick(rng, "uint8", "int8", "int16", "int32", "float32")
    if dtype == "float32":
        return {"dtype": dtype}
    axis = pick(rng, None, None, None, int(rng.integers(len(shape))))
    count = None if axis is None else shape[axis]
    # The second range makes multipliers above 1.
    scale = pick(rng, 1, 1e-4) * rng.uniform(0.05, 0.5, count)
    return {"dtype": dtype, "scale": scale, "zero_point": rng.integers(0, 100, count), "axis": axis}


@contextmanager
def refused(field, cure="", code=None):
    with pytest.raises(GemmserveError, match=cure or None) as refusal:
        yield
    assert refusal.value.field == field
    assert code in (None, refusal.value.code)
