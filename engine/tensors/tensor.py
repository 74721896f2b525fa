"""Tensors and their descriptions. Everywhere, `real = scale × (q − zero_point)`."""

from __future__ import annotations

import math
import os
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from gemmserve.engine.errors import GemmserveError, invalid
from gemmserve.engine.tensors.dtypes import convert, is_symmetric_name, nearest_dtype, parse_dtype
from gemmserve.engine.tensors.pytorch import is_torch_tensor, torch_data
from gemmserve.kernels.buffers import FLOAT32, INT32, Array, DType, Shape
from gemmserve.kernels.stage import type_range

MAX_RANK = 8
_FLOAT32 = np.finfo(np.float32)

Scale = np.float32 | Array | None
ZeroPoint = int | Array


class TensorInfo:
    """A tensor without its data: shape, element type and quantization. It never changes.

    `scale` and `zero_point` are each one number, or an array with an entry for every index of
    `axis`. Integers without a scale are raw.
    """

    __slots__ = ("axis", "dtype", "scale", "shape", "zero_point")

    def __init__(
        self,
        shape: Sequence[int],
        dtype: DTypeLike = "float32",
        scale: ArrayLike | None = None,
        zero_point: ArrayLike | None = 0,
        axis: int | None = None,
    ) -> None:
        self.shape: Shape = parse_shape(shape)
        self.dtype: DType = parse_dtype(dtype)
        self.scale: Scale = _parse_scale(scale, self.dtype)
        self.zero_point: ZeroPoint = _parse_zero_point(zero_point, self.dtype)
        self.axis: int | None = self._parse_axis(axis)
        if is_symmetric_name(dtype) and np.any(self.zero_point):
            raise invalid("zero_point", "must be 0 for a QSYMM type; name the type int8 or int16")

    def _parse_axis(self, axis: object) -> int | None:
        rank = len(self.shape)
        if axis is not None and not (is_whole(axis) and -rank <= int(axis) < rank):  # type: ignore[call-overload]
            raise invalid("axis", f"must be a whole number that indexes the {rank} dimensions")
        index = None
        for field, values in (("scale", self.scale), ("zero_point", self.zero_point)):
            if not isinstance(values, np.ndarray):
                continue
            if axis is None:
                raise invalid("axis", f"is missing; say which dimension the list of {field}s is on")
            index = range(rank)[axis]  # type: ignore[call-overload]
            if len(values) != self.shape[index]:
                raise invalid(
                    field, f"has {len(values)} entries, but axis {axis} has {self.shape[index]}"
                )
        return index

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TensorInfo) and identity(self) == identity(other)

    def __hash__(self) -> int:
        return hash(identity(self))

    def __repr__(self) -> str:
        return f"TensorInfo({self.shape}, '{self.dtype}'{_format_quantization(self)})"


class Tensor:
    """An array with its quantization. The array is shared, not copied, if it is fit for use."""

    __slots__ = ("data", "info")

    def __init__(
        self,
        data: ArrayLike,
        scale: ArrayLike | None = None,
        zero_point: ArrayLike | None = 0,
        axis: int | None = None,
        *,
        dtype: DTypeLike | None = None,
    ) -> None:
        array = as_array(data)
        if dtype is None:
            dtype = FLOAT32 if is_literal(data) else nearest_dtype(array.dtype)
        self.info = TensorInfo(array.shape, dtype, scale, zero_point, axis)
        self.data: Array = convert(array, self.info.dtype)

    @property
    def shape(self) -> Shape:
        return self.info.shape

    @property
    def dtype(self) -> DType:
        return self.info.dtype

    @property
    def scale(self) -> Scale:
        return self.info.scale

    @property
    def zero_point(self) -> ZeroPoint:
        return self.info.zero_point

    @property
    def axis(self) -> int | None:
        return self.info.axis

    def dequantize(self) -> Array:
        """The real values, as float32. Floats are returned as they are."""
        if self.dtype == FLOAT32:
            return self.data
        if self.scale is None:
            raise invalid("scale", "is missing; raw integers are in .data", "missing_field")
        scale, zero = (along_axis(self.info, part) for part in (self.scale, self.zero_point))
        steps = np.clip(self.data.astype(np.int64) - zero, *type_range(INT32))
        return np.asarray(steps.astype(FLOAT32) * scale)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        return np.array(self.data, dtype, copy=copy)

    def __repr__(self) -> str:
        return f"Tensor({self.data!r}{_format_quantization(self.info)})"


def tensor_of(data: Array, info: TensorInfo) -> Tensor:
    """Pairs an array with a description that it is known to match, checking nothing."""
    tensor = Tensor.__new__(Tensor)
    tensor.data = data
    tensor.info = info
    return tensor


def reshaped(info: TensorInfo, shape: Sequence[int], axis: int | None = None) -> TensorInfo:
    """The same type and quantization for a new shape, in which any lists lie along `axis`."""
    return TensorInfo(shape, info.dtype, info.scale, info.zero_point, axis)


def transposed(info: TensorInfo, order: Sequence[int]) -> TensorInfo:
    axis = None if info.axis is None else list(order).index(info.axis)
    return reshaped(info, [info.shape[index] for index in order], axis)


def along_axis(info: TensorInfo, values: Scale | ZeroPoint) -> Array:
    """A tensor's scales or zero points, shaped to broadcast against it."""
    return np.reshape(
        np.asarray(values), [-1 if axis == info.axis else 1 for axis in range(len(info.shape))]
    )


def identity(info: TensorInfo) -> Hashable:
    scale, zero = info.scale, info.zero_point
    return (
        info.shape,
        info.dtype.char,
        None if scale is None else scale.tobytes(),
        zero if isinstance(zero, int) else zero.tobytes(),
        info.axis,
    )


def quantization_of(info: TensorInfo) -> dict[str, Any]:
    """The fields of a tensor object that state its quantization."""
    fields: dict[str, Any] = {}
    if info.scale is not None:
        fields["scale"] = info.scale
    if fields or isinstance(info.zero_point, np.ndarray) or info.zero_point:
        fields["zero_point"] = info.zero_point
    if info.axis is not None:
        fields["axis"] = info.axis
    return fields


def description_of(info: TensorInfo) -> dict[str, Any]:
    """A tensor object without its `data`."""
    return {"dtype": info.dtype.name, "shape": info.shape, **quantization_of(info)}


def is_whole(value: object) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool)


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


def parse_shape(shape: object) -> Shape:
    if not isinstance(shape, list | tuple) or not all(is_whole(length) for length in shape):
        raise invalid("shape", "must be a list of whole numbers")
    if len(shape) > MAX_RANK:
        raise invalid("shape", f"has {len(shape)} dimensions; at most {MAX_RANK} are supported")
    if not all(0 < length < 2**31 for length in shape):
        raise invalid("shape", "must have dimensions of at least 1, and under 2^31")
    return tuple(int(length) for length in shape)


def is_normal(values: Array | np.float32) -> bool:
    """Whether all are positive, finite and not subnormal in float32."""
    return bool(np.all((values >= _FLOAT32.smallest_normal) & (values <= _FLOAT32.max)))


def _number_or_list(values: object, field: str) -> Array:
    array = as_array(values, field)
    # Frameworks keep per-channel values as [C, 1, 1, 1] and the like.
    if array.size == 0 or array.size != max(array.shape, default=1):
        raise invalid(field, "must be a number or a flat list of numbers")
    return array.reshape(-1)


def _parse_scale(scale: object, dtype: DType) -> Scale:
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


def _parse_zero_point(zero_point: object, dtype: DType) -> ZeroPoint:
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


def _format_quantization(info: TensorInfo) -> str:
    with np.printoptions(threshold=8):
        return "".join(f", {name}={value!s}" for name, value in quantization_of(info).items())
