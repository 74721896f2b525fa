"""The five element types, the names that users give them, and conversions that never wrap."""

from __future__ import annotations

from typing import TypeGuard

import numpy as np

from gemmserve.engine.errors import invalid, shorten
from gemmserve.engine.tensors.pytorch import torch_type_name
from gemmserve.kernels.buffers import FLOAT16, FLOAT32, INT8, INT16, INT32, UINT8, Array, DType
from gemmserve.kernels.stage import type_range

DTYPES = (FLOAT32, UINT8, INT8, INT16, INT32)
# Models may have these at their edges. Devices, stores and operators hold the narrower types.
INT64: DType = np.dtype(np.int64)
BOOL: DType = np.dtype(np.bool_)
UINT16: DType = np.dtype(np.uint16)
HELD_AS = {INT64: INT32, BOOL: UINT8, UINT16: INT32}
# Float16 is only at the edges: within a model, it is float32 in all respects.
EDGE_TYPES = {dtype: dtype for dtype in DTYPES} | HELD_AS | {FLOAT16: FLOAT32}

_LEAST_FLOAT32 = 2.0**-149
_SPELLINGS = {
    FLOAT32: "float32 f32 fp32 float float64 f64 fp64 double float16 f16 fp16 half bfloat16 bf16",
    UINT8: "uint8 u8 qasymm8 quint8 bool",
    INT8: "int8 i8 s8 qasymm8_signed qsymm8 qsymm8_per_channel qint8",
    INT16: "int16 i16 s16 qsymm16",
    INT32: "int32 i32 s32 qint32 int64 i64 s64 uint16 u16",
}
_BY_NAME = {name: dtype for dtype, names in _SPELLINGS.items() for name in names.split()}


def type_name(value: object) -> str | None:
    """The name of a type of NumPy or PyTorch, and None for anything else."""
    return np.dtype(value).name if isinstance(value, np.dtype | type) else torch_type_name(value)


def parse_dtype(name: object) -> DType:
    """The type for one of its names, or for a type of NumPy or PyTorch."""
    if isinstance(name, np.dtype) and name in DTYPES:  # NumPy is slow to tell a type's name
        return DTYPES[DTYPES.index(name)]
    name = type_name(name) or name
    if isinstance(name, str) and (dtype := _BY_NAME.get(name.strip().lower())) is not None:
        return dtype
    given = f"is {shorten(name, 24)!r}" if isinstance(name, str) else "is not a name"
    raise invalid("dtype", f"{given}; use float32, uint8, int8, int16 or int32")


def is_symmetric_name(name: object) -> bool:
    return isinstance(name, str) and name.strip().lower().startswith("qsymm")


def is_8_bit(dtype: DType) -> bool:
    return dtype.itemsize == 1


def nearest_dtype(dtype: DType) -> DType:
    """What an array of any NumPy number type becomes."""
    if dtype == BOOL:
        return UINT8
    if dtype.kind not in "fiu":
        raise invalid("data", f"holds {shorten(dtype.name, 24)} values; send numbers")
    native = dtype.newbyteorder("=")
    if native in DTYPES:
        return DTYPES[DTYPES.index(native)]
    return FLOAT32 if dtype.kind == "f" else INT32


def is_ready(value: object) -> TypeGuard[Array]:
    """Whether this is an array that needs no conversion, and has no empty dimension."""
    if type(value) is not np.ndarray:
        return False
    return value.dtype in DTYPES and value.flags.c_contiguous and 0 < value.size < 2**31


def convert(array: Array, dtype: DType, field: str = "data") -> Array:
    """`array` as a dense, aligned array of `dtype`, copied only if it must be."""
    if array.dtype == dtype and array.flags.c_contiguous and array.flags.aligned:
        return array
    nearest_dtype(array.dtype)
    if dtype == FLOAT32:
        with np.errstate(over="raise", invalid="ignore", under="ignore"):
            try:
                return _to_float32(array)
            except FloatingPointError:
                raise invalid(field, "holds a number too large for float32") from None
    if array.size and not np.can_cast(array.dtype, dtype):
        _check_fits(array, dtype, field)
    return array.astype(dtype, order="C")


def _to_float32(array: Array) -> Array:
    """Keeps subnormals even in a thread that flushes them, as PyTorch's set_flush_denormal asks.

    The kernels can switch that off, but a client does not load them.
    """
    result = array.astype(FLOAT32, order="C")
    if array.dtype == np.float64 and not np.float32(_LEAST_FLOAT32):
        tiny = np.abs(array) < 2.0**-126
        steps = np.rint(np.abs(array[tiny]) / _LEAST_FLOAT32)
        result.view(np.uint32)[tiny] |= steps.astype(np.uint32)
    return result


def _check_fits(array: Array, dtype: DType, field: str) -> None:
    with np.errstate(invalid="ignore"):
        if array.dtype.kind == "f" and not np.array_equal(array, np.rint(array)):
            raise invalid(field, f"holds a value that is not whole, which {dtype} cannot hold")
    low, high = (0, 1) if dtype == BOOL else type_range(dtype)
    if array.min().item() < low or array.max().item() > high:
        raise invalid(field, f"holds a value outside {dtype}'s range of {low} to {high}")
