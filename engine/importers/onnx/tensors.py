"""ONNX's names, element types and tensors."""

from __future__ import annotations

import math

import numpy as np
import onnx

from gemmserve.engine.graph.refusals import malformed, quoted, unsupported
from gemmserve.engine.tensors.tensor import MAX_RANK
from gemmserve.kernels.buffers import FLOAT32, Array, DType

_HALVES = (onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16)


def read_name(name: object, optional: bool = False) -> str:
    if not (isinstance(name, str) and len(name) <= 1024 and name.isprintable()):
        raise malformed("the model has a name that is not printable text of up to 1024 characters")
    if not name and not optional:
        raise malformed("the model has an input, an output or an initializer with no name")
    return name


def element_type(code: int) -> DType:
    """The NumPy type for one of ONNX's numbers. Floats of 16 bits are taken for float32."""
    try:
        return FLOAT32 if code in _HALVES else onnx.helper.tensor_dtype_to_np_dtype(code)
    except KeyError:
        raise malformed(f"{code} is not an element type") from None


def is_external(tensor: onnx.TensorProto) -> bool:
    return bool(tensor.data_location == onnx.TensorProto.EXTERNAL)


def read_array(tensor: onnx.TensorProto, raw: memoryview | None = None) -> Array:
    """`raw` stands for its `raw_data`. The array is a view of that, where the type allows."""
    array = _as_stored(tensor, raw)
    with np.errstate(invalid="ignore"):
        return array.astype(FLOAT32) if tensor.data_type in _HALVES else array


def _as_stored(tensor: onnx.TensorProto, raw: memoryview | None) -> Array:
    subject = f"the model's tensor {quoted(read_name(tensor.name, optional=True))}"
    if is_external(tensor):
        raise unsupported(
            f"{subject} keeps its data in another file, and no such file is opened here; upload "
            "with gemmserve push, or give models.put a path, which bring external data along"
        )
    try:
        if len(tensor.dims) > MAX_RANK or min(tensor.dims, default=0) < 0:
            raise ValueError
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
        if raw and dtype.kind in "biuf" and not tensor.HasField("segment"):
            return np.frombuffer(raw, dtype).reshape(tensor.dims)
        if raw is not None:
            tensor.raw_data = bytes(raw)
        # No type packs more than four elements in a byte. Check before anything is allocated.
        if math.prod(tensor.dims) > 4 * tensor.ByteSize():
            raise ValueError
        array: Array = onnx.numpy_helper.to_array(tensor)
    except (ValueError, TypeError, KeyError, OverflowError):
        raise malformed(f"{subject} has data that does not fit its type and shape") from None
    return array
