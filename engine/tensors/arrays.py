"""Reads a caller's numbers as a NumPy array, or says why they are none."""

from __future__ import annotations

import os
from typing import Any

import numpy as np

from gemmserve.engine.errors import GemmserveError, invalid
from gemmserve.engine.tensors.pytorch import is_torch_tensor, torch_data
from gemmserve.kernels.buffers import Array


def is_literal(data: object) -> bool:
    """Whether this is numbers as typed, which have no element type of their own."""
    if isinstance(data, list | tuple):
        return not data or is_literal(data[0])
    return type(data) in (int, float) or isinstance(data, Literal)


class Literal(np.ndarray[Any, np.dtype[np.float64]]):
    """Numbers that a decoder read from text: they count as a nested list, not as float64."""


def as_array(data: object, field: str = "data") -> Array:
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
    if array.dtype.kind not in "fiu":
        raise invalid(field, f"must hold numbers only{_cure_for(data, array)}")
    return array


def _cure_for(data: object, array: Array) -> str:
    if isinstance(data, os.PathLike):
        return "; load the file first, as with numpy.load"
    if hasattr(data, "state_dict"):
        return "; pass the module's state_dict(), or one of its tensors"
    return "; write them without quotes" if array.dtype.kind == "U" else ""
