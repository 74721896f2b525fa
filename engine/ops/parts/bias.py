"""A bias: int32 in the units of the integers that it is added to, or float32 in real units."""

from __future__ import annotations

import numpy as np

from gemmserve.engine.compile.builder import Builder, Value
from gemmserve.engine.errors import invalid
from gemmserve.engine.ops.parts.output import Epilogue
from gemmserve.kernels.buffers import FLOAT32, INT32, Array, Buffer, Constant


def typed_bias(
    builder: Builder, bias: Value | None, of_integers: bool, epilogue: Epilogue
) -> Value | None:
    """Settles its type. It is added to a result `of_integers`, or else to real values."""
    if bias is None:
        return None
    if of_integers and bias.untyped and epilogue.staged.dtype == FLOAT32:
        raise invalid(
            "bias",
            "is a list of integers, which beside a float32 output could be in either unit; state "
            "its dtype: int32 for the units of the integers, or float32 for real ones",
        )
    if of_integers:
        bias = builder.as_type(bias, INT32, "bias")
    if bias.dtype not in ((FLOAT32, INT32) if of_integers else (FLOAT32,)):
        raise invalid("bias.dtype", f"is {bias.dtype}; send float32{' or int32' * of_integers}")
    if of_integers and bias.dtype == FLOAT32 and epilogue.is_raw:
        cure = "send int32 in their units, or ask for a float32 or quantized output"
        raise invalid("bias.dtype", f"is float32, which int32 sums cannot take; {cure}")
    if of_integers and epilogue.staged.dtype != FLOAT32 and _may_have_been_integers(bias):
        raise invalid(
            "bias",
            "is stored as float32 but holds only whole numbers, which could be in either unit; "
            "store it with the dtype int32 for the units of the integers, or if they are real "
            "values, send them in the request as floats",
        )
    if np.any(bias.info.zero_point):
        raise invalid("bias.zero_point", "must be 0")
    return bias


def _may_have_been_integers(bias: Value) -> bool:
    """A plain list such as [100] is stored as float32, though in a request it is int32."""
    if not (bias.is_stored and bias.dtype == FLOAT32 and isinstance(bias.buffer, Constant)):
        return False
    values = bias.buffer.load()
    return bool(values.any() and np.array_equal(values, np.rint(values)))


def bias_buffer(bias: Value | None, channels: int, unit: Array | None) -> Buffer | None:
    """Checks its length, and any scale against `unit`, whose last axis is the channels."""
    if bias is None:
        return None
    if bias.info.size != channels or bias.shape[-1:] not in ((channels,), ()):
        raise invalid("bias", f"has shape {list(bias.shape)}, but must be [{channels}]")
    if bias.info.scale is not None and unit is not None:
        stated = np.asarray(bias.info.scale, np.float64)
        # Every row's unit lies between these two.
        rows = unit.reshape(-1, unit.shape[-1] if unit.ndim else 1)
        if not np.allclose(stated, [rows.min(0), rows.max(0)], rtol=1e-5, atol=0):
            raise invalid("bias.scale", "must be the product of the operands' scales, within 1e-5")
    return bias.buffer.reshape(channels)
