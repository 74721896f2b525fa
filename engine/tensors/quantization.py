"""Reads and checks scales and zero points: each is one number, or a list along an axis."""

from __future__ import annotations

import numpy as np

from gemmserve.engine.errors import GemmserveError, invalid
from gemmserve.engine.tensors.arrays import as_array
from gemmserve.engine.tensors.dtypes import BOOL, convert
from gemmserve.kernels.buffers import FLOAT32, INT32, Array, DType
from gemmserve.kernels.stage import type_range

_FLOAT32 = np.finfo(np.float32)

Scale = np.float32 | Array | None
ZeroPoint = int | Array


def is_normal(values: Array | np.float32) -> bool:
    """Whether all are positive, finite and not subnormal in float32."""
    return bool(np.all((values >= _FLOAT32.smallest_normal) & (values <= _FLOAT32.max)))


def _number_or_list(values: object, field: str) -> Array:
    array = as_array(values, field)
    # Frameworks keep per-channel values as [C, 1, 1, 1] and the like.
    if array.dtype == BOOL or array.size == 0 or array.size != max(array.shape, default=1):
        raise invalid(field, "must be a number or a flat list of numbers")
    return array.reshape(-1)


def parse_scale(scale: object, dtype: DType) -> Scale:
    if scale is None:
        return None
    if dtype == FLOAT32:
        cure = "state an integer dtype, or to store floats as int8, use quantize in its place"
        raise invalid("scale", f"is for integers, but the dtype is float32; {cure}")
    if type(scale) in (float, np.float32) and 1e-37 < scale < 1e38:  # type: ignore[operator]
        return np.float32(scale)  # type: ignore[arg-type]
    scales = convert(_number_or_list(scale, "scale"), FLOAT32, "scale").copy()
    if not is_normal(scales):
        raise invalid("scale", "must be positive, finite and at least 1.2e-38")
    scales.flags.writeable = False
    return scales if len(scales) > 1 else np.float32(scales[0])


def parse_zero_point(zero_point: object, dtype: DType) -> ZeroPoint:
    if zero_point is None or (type(zero_point) is int and zero_point == 0):
        return 0
    if dtype == FLOAT32:
        raise invalid("zero_point", "is for integers, but the dtype is float32; state the dtype")
    low, high = type_range(dtype)
    if type(zero_point) is int and low <= zero_point <= high:
        return zero_point
    given = _number_or_list(zero_point, "zero_point")
    try:
        zeros = convert(given, dtype).astype(INT32)
    except GemmserveError:
        hint = "; it is subtracted, so negate a gemmlowp offset" if given.min() < low else ""
        complaint = f"must be whole and within {dtype}'s {low} to {high}{hint}"
        raise invalid("zero_point", complaint) from None
    zeros.flags.writeable = False
    return zeros if len(zeros) > 1 else int(zeros[0])
