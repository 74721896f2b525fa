"""Reads a caller's numbers as a NumPy array, or says why they are none."""

from __future__ import annotations

import os
from typing import Any

import numpy as np

from gemmserve.engine.errors import GemmserveError, invalid
from gemmserve.engine.tensors.pytorch import is_torch_tensor, torch_data
from gemmserve.kernels.buffers import Array

_NUMPY_MAX_RANK = 64
_EXACT_IN_FLOAT32 = 2**24


def is_literal(data: object) -> bool:
    """Whether this is numbers as typed, which have no element type of their own."""
    if isinstance(data, list | tuple):
        return not data or is_literal(data[0])
    return type(data) in (int, float) or isinstance(data, LiteralArray)


class LiteralArray(np.ndarray[Any, np.dtype[Any]]):
    """Numbers that a decoder read from text, which count as a nested list.

    They are int64 if all were written as integers, and else float64.
    """


def as_array(data: object, field: str = "data") -> Array:
    """Plain numbers. A quantized tensor is refused, since its integers are not its values."""
    if type(data) is not np.ndarray and _holds_quantized(data):
        if isinstance(data, list | tuple):
            cure = "join them with concat, or pass the .dequantize() of each"
            raise invalid(field, f"is a list of quantized tensors; {cure}")
        raise invalid(field, "is a quantized tensor; pass its .dequantize()")
    try:
        array = np.asarray(torch_data(data, field) if is_torch_tensor(data) else data)
    except GemmserveError:
        raise
    except (ValueError, TypeError, RuntimeError) as error:
        if isinstance(data, list | tuple) and any(map(is_torch_tensor, data)):
            raise invalid(field, "is a list of PyTorch tensors; use torch.stack") from None
        if isinstance(data, list | tuple) and isinstance(error, ValueError):
            raise invalid(field, "is ragged; every row must have the same length") from None
        raise invalid(field, f"cannot be read as an array: {error}") from None
    if array.dtype.kind == "V" and array.dtype.name == "bfloat16":  # as ml_dtypes defines it
        return array.astype(np.float32)
    if array.dtype.kind not in "fiub":
        raise invalid(field, f"must hold numbers only{_cure_for(data, array)}")
    return array


def is_quantized(value: object) -> bool:
    """Whether this is a tensor, ours or PyTorch's, with a scale or a zero point."""
    return getattr(value, "is_quantized", False) is True


def _holds_quantized(data: object, depth: int = 0) -> bool:
    if not isinstance(data, list | tuple):
        return is_quantized(data)
    if depth > _NUMPY_MAX_RANK or set(map(type, data)) <= {int, float}:
        return False
    return any(_holds_quantized(item, depth + 1) for item in data)


def check_whole_numbers_survive(array: Array, field: str) -> None:
    """Refuses integers that float32 would round, where nobody has asked for that type."""
    if array.dtype.kind not in "iu" or not array.size:
        return
    if max(int(array.max()), -int(array.min())) <= _EXACT_IN_FLOAT32:
        return
    with np.errstate(invalid="ignore"):  # the largest may round up out of their type's range
        restored = array.astype(np.float32).astype(array.dtype)
    if not np.array_equal(restored, array):
        complaint = "holds whole numbers that float32 would round"
        raise invalid(field, f"{complaint}; state the dtype, int32 or float32")


def _cure_for(data: object, array: Array) -> str:
    if isinstance(data, os.PathLike):
        return "; load the file first, as with numpy.load"
    if hasattr(data, "state_dict"):
        return "; pass the module's state_dict(), or one of its tensors"
    return "; write them without quotes" if array.dtype.kind == "U" else ""
