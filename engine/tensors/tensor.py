"""Tensors and their descriptions. Everywhere, `real = scale × (q − zero_point)`."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from gemmserve.engine.errors import invalid
from gemmserve.engine.tensors.arrays import (
    as_array,
    check_whole_numbers_survive,
    is_literal,
    is_quantized,
)
from gemmserve.engine.tensors.dtypes import (
    convert,
    is_symmetric_name,
    nearest_dtype,
    parse_dtype,
)
from gemmserve.engine.tensors.pytorch import is_torch_tensor, torch_quantization
from gemmserve.engine.tensors.quantization import Scale, ZeroPoint, parse_scale, parse_zero_point
from gemmserve.kernels.buffers import FLOAT32, INT32, Array, DType, Shape
from gemmserve.kernels.stage import type_range

MAX_RANK = 8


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
        self.scale: Scale = parse_scale(scale, self.dtype)
        self.zero_point: ZeroPoint = parse_zero_point(zero_point, self.dtype)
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
    """An array with its quantization. The array is shared, not copied, if it is fit for use.

    `data` that is already quantized keeps its real values, in any `dtype`.
    """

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
        if source := quantized(data):
            if scale is not None or axis is not None or np.any(zero_point):
                cure = "pass it alone, or change its scale with requantize"
                raise invalid("data", f"is already quantized; {cure}")
            if dtype is not None and parse_dtype(dtype) == FLOAT32:
                data = source.dequantize()
            else:
                data, scale = source.data, source.scale
                zero_point, axis = source.zero_point, source.axis
        array = as_array(data)
        if dtype is None and is_literal(data):
            check_whole_numbers_survive(array, "data")
            dtype = FLOAT32
        elif dtype is None:
            dtype = nearest_dtype(array.dtype)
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

    @property
    def is_quantized(self) -> bool:
        return bool(quantization_of(self.info))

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


def quantized(value: Any) -> Tensor | None:
    """A quantized tensor, ours or PyTorch's, as ours. None for anything else."""
    if not is_quantized(value):
        return None
    if is_torch_tensor(value):
        return Tensor(value.int_repr(), **torch_quantization(value))
    return value if isinstance(value, Tensor) else None


def widened(info: TensorInfo, dtype: DType) -> TensorInfo:
    """Describes a model's tensor of one of EDGE_TYPES that no request's operand can have."""
    wide = TensorInfo(info.shape, dtype)
    wide.dtype = dtype
    return wide


def reshaped(info: TensorInfo, shape: Sequence[int], axis: int | None = None) -> TensorInfo:
    """The same type and quantization for a new shape, in which any lists lie along `axis`."""
    result = TensorInfo(shape, info.dtype, info.scale, info.zero_point, axis)
    result.dtype = info.dtype  # it may have been widened
    return result


def transposed(info: TensorInfo, order: Sequence[int]) -> TensorInfo:
    axis = None if info.axis is None else list(order).index(info.axis)
    return reshaped(info, [info.shape[index] for index in order], axis)


def sliced(info: TensorInfo, axis: int, span: range) -> TensorInfo:
    """The part at these indices of one axis."""
    scale, zero_point = (
        part[span] if axis == info.axis and isinstance(part, np.ndarray) else part
        for part in (info.scale, info.zero_point)
    )
    shape = (*info.shape[:axis], len(span), *info.shape[axis + 1 :])
    return TensorInfo(shape, info.dtype, scale, zero_point, info.axis)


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


def parse_shape(shape: object) -> Shape:
    if not isinstance(shape, list | tuple) or not all(is_whole(length) for length in shape):
        raise invalid("shape", "must be a list of whole numbers")
    if len(shape) > MAX_RANK:
        raise invalid("shape", f"has {len(shape)} dimensions; at most {MAX_RANK} are supported")
    if not all(0 < length < 2**31 for length in shape):
        raise invalid("shape", "must have dimensions of at least 1, and under 2^31")
    return tuple(int(length) for length in shape)


def _format_quantization(info: TensorInfo) -> str:
    with np.printoptions(threshold=8):
        return "".join(f", {name}={value!s}" for name, value in quantization_of(info).items())
